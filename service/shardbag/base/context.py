"""What travels with one call through every layer, apart from the request itself."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

Timings = dict[str, Any]
"""Where a call's time went, with the fields of the message of that name."""
Headers = Iterable[tuple[str, Any]]
"""HTTP headers or gRPC metadata, with lower-case names."""


class Span(Protocol):
    """A span of a trace. `shardbag.tracing` makes them, so that no other layer needs a library."""

    def start_call(self, attributes: Mapping[str, Any]) -> "Span":
        """The span of one attempt to call a server."""

    def start_batch(self, members: Sequence["Span"]) -> "Span":
        """The span of a batch that joins `members`, of which this is one."""

    def headers(self) -> dict[str, str]:
        """`traceparent`, and perhaps `tracestate`, for a server to continue the trace."""

    def end(self, error: BaseException | None = None, context: "CallContext | None" = None) -> None:
        """With a `context`, the span also gets its request ids and its stages."""

    @property
    def trace_id(self) -> str:
        """Empty unless the trace is sampled."""


class RoundTrip:
    """One call to a router or a slot, with its retries. It outlives the call's messages."""

    address: object = ""
    """Of the replica that answered, or else of the last one that was tried."""
    attempts = 0
    ended = 0.0
    answered_attempt_at = 0.0
    """When the attempt that was answered was sent. 0 if none was."""
    reported: Timings | None = None
    """What the server said of its own time, if anything."""

    def __init__(self, shard: int | None) -> None:
        self.shard, self.started = shard, time.monotonic()


class CallContext:
    """One call's deadline, request ids, trace and timings. Times are `time.monotonic`'s.

    It is made where the call enters the process, and passed on to each call made for it.
    """

    __slots__ = (
        *("started", "seconds", "deadline", "request_ids", "model", "allocate_answer"),
        *("stage", "stage_started", "stage_seconds", "round_trips", "batch", "wants_timings"),
        *("headers", "span"),
    )

    def __init__(
        self, seconds: float, request_ids: Sequence[str] = (), stage: str = "queue"
    ) -> None:
        self.started = self.stage_started = time.monotonic()
        self.seconds, self.deadline = seconds, self.started + seconds
        self.request_ids = request_ids
        """One for each lookup in the call, since a batch may join many."""
        self.model = ""
        """For logs and metrics: the served model that it is for, once that is known."""
        self.allocate_answer: Callable[..., Any] | None = None
        """Set by a server that has the sums written straight into its reply."""
        self.stage = stage
        self.stage_seconds: dict[str, float] = {}
        """The stages that have ended."""
        self.round_trips: list[RoundTrip] = []
        self.batch: CallContext | None = None
        """The batch that it was joined into, which goes through the further stages for it."""
        self.wants_timings = False
        """Whether its reply, and the replies to the calls made for it, say where the time went."""
        self.headers: Headers = ()
        """The caller's. A server that traces looks here for a `traceparent`."""
        self.span: Span | None = None

    def enter(self, stage: str) -> None:
        """End the present stage. One that is entered again adds to its time."""
        now, ended, seconds = time.monotonic(), self.stage, self.stage_seconds
        seconds[ended] = seconds.get(ended, 0.0) + now - self.stage_started
        self.stage, self.stage_started = stage, now


def join_contexts(members: list[CallContext]) -> CallContext:
    """The context of a batch, which may go on for as long as any of its members waits.

    Whoever runs the batch must end its span, if it has one.
    """
    request_ids: list[str] = []
    batch, spans = CallContext(0.0, request_ids), []
    for member in members:
        member.batch = batch
        request_ids += member.request_ids
        if member.deadline > batch.deadline:
            batch.deadline = member.deadline
        if member.wants_timings:
            batch.wants_timings = True
        if member.span is not None:
            spans.append(member.span)
    batch.seconds = batch.deadline - batch.started
    if spans:
        batch.span = spans[0].start_batch(spans)
    return batch
