"""One call, answered by whichever replica can: load balancing, retries and hedging."""

import asyncio
import time
from collections.abc import Callable, Sequence

from shardbag.base.context import RoundTrip, Span
from shardbag.base.errors import (
    DeadlineExceeded,
    Error,
    InvalidRequest,
    NotFound,
    Overloaded,
    Unavailable,
)
from shardbag.messages.timings import decode_timings
from shardbag.request.request import check_limit
from shardbag.transport.connection import Connection, ConnectionLost, Outgoing, Received
from shardbag.v1.stream_pb2 import METHOD_LOOKUP, METHOD_POOL, Call

_MIN_HEDGE_SECONDS = 0.025
_HEDGE_AFTER_MEANS = 4
_EARNED_PER_CALL, _MAX_SAVED = 0.1, 20.0
# Questions about the model and the cluster are answered even in an overload.
_BOUNDED_METHODS = (METHOD_LOOKUP, METHOD_POOL)


class RetryBudget:
    """Lets hedges, and retries after an overload, add at most a tenth to the load."""

    def __init__(self, on_retry: Callable[[str], None] = lambda reason: None) -> None:
        self.on_retry = on_retry
        self._saved = _MAX_SAVED
        self._mean_seconds = 0.0
        self._mean_bytes = 1.0

    def record(self, seconds: float, request_bytes: int) -> None:
        self._saved = min(self._saved + _EARNED_PER_CALL, _MAX_SAVED)
        self._mean_seconds += (seconds - self._mean_seconds) / 16
        self._mean_bytes += (request_bytes - self._mean_bytes) / 16

    def spend(self) -> bool:
        if self._saved < 1:
            return False
        self._saved -= 1
        return True

    def hedge_delay(self, request_bytes: int) -> float:
        """How long a call of this size may take before it counts as slow."""
        usual = self._mean_seconds * max(1.0, request_bytes / self._mean_bytes)
        return max(_MIN_HEDGE_SECONDS, _HEDGE_AFTER_MEANS * usual)


class HedgedCall:
    """One call, sent to the least busy replica, and to another if that one fails or is slow.

    It tries each replica at most once. Whoever awaits `answer` must `cancel` it afterwards.
    `shard` is the slot that it goes to, for timings and spans.
    """

    _spans: dict[Connection, Span] | None = None
    """Those of the open attempts, if the call is traced."""

    def __init__(
        self,
        replicas: Callable[[], Sequence[Connection]],
        call: Outgoing,
        budget: RetryBudget,
        shard: int | None = None,
    ) -> None:
        self._replicas, self._call, self._budget = replicas, call, budget
        loop = asyncio.get_running_loop()
        self.answer: asyncio.Future[Received] = loop.create_future()
        self.seconds = 0.0
        self._trip = trip = RoundTrip(shard)
        self._tried: dict[Connection, float] = {}
        """And when."""
        self._open: dict[Connection, int] = {}
        self._hedge_timer: asyncio.TimerHandle | None = None
        untried = self._untried()
        if not untried:
            self.answer.set_exception(ConnectionLost("no connection is open"))
            return
        call.context.round_trips.append(trip)
        self._send(untried, "first", trip.started)
        if len(untried) > 1:
            self._hedge_timer = loop.call_later(budget.hedge_delay(len(call.request)), self._hedge)

    def cancel(self) -> None:
        self.answer.cancel()
        self._withdraw()

    def answered(self, connection: Connection, received: Received) -> None:
        timings = connection.timings.get(self._open.pop(connection))
        trip, now = self._trip, time.monotonic()
        trip.address, trip.ended = connection.address, now
        trip.answered_attempt_at, self.seconds = self._tried[connection], now - trip.started
        if timings is not None:
            trip.reported = decode_timings(timings)
        if self._spans:
            self._spans.pop(connection).end()
        self._budget.record(self.seconds, len(self._call.request))
        self._withdraw()
        if not self.answer.done():
            self.answer.set_result(received)

    def failed(self, connection: Connection, error: Error) -> None:
        self._open.pop(connection, None)
        if self._spans and connection in self._spans:
            self._spans.pop(connection).end(error)
        if not isinstance(error, InvalidRequest | NotFound | DeadlineExceeded):
            # Moving away from a lost replica adds no load, so it needs no budget.
            is_lost = isinstance(error, Unavailable)
            if self._has_responsive_attempt() or self._retry(
                "failover" if is_lost else "refused", is_lost
            ):
                return
            if self._open and is_lost:
                return
        self._withdraw()
        if not self.answer.done():
            self.answer.set_exception(type(error)(*error.args))

    def stalled(self) -> None:
        if not self._has_responsive_attempt():
            self._retry("stalled", is_free=True)

    def _hedge(self) -> None:
        if len(self._open) == 1:
            self._retry("hedge", is_free=False)

    def _has_responsive_attempt(self) -> bool:
        return any(not connection.is_stalled for connection in self._open)

    def _retry(self, reason: str, is_free: bool) -> bool:
        untried = self._untried()
        if reason != "failover":
            untried = [connection for connection in untried if not connection.is_stalled]
        if self.answer.done() or not untried or not (is_free or self._budget.spend()):
            return False
        self._budget.on_retry(reason)
        self._send(untried, reason, time.monotonic())
        return True

    def _untried(self) -> list[Connection]:
        return [each for each in self._replicas() if each.ended is None and each not in self._tried]

    def _send(self, choices: list[Connection], reason: str, now: float) -> None:
        connection = choices[0] if len(choices) == 1 else min(choices, key=_preference)
        trip, call = self._trip, self._call
        connection.last_call_at, self._tried[connection] = trip.started, now
        trip.address, trip.attempts = connection.address, len(self._tried)
        if call.context.span is not None or call.context.wants_timings:
            call = self._observed(connection, reason)
        try:
            size, limit = len(call.request), connection.max_request_bytes
            check_limit(size, limit, "bytes", connection.limit_flag)
            if connection.load >= connection.max_load and call.method in _BOUNDED_METHODS:
                raise Overloaded(
                    f"{connection.address} is overloaded: it has yet to answer "
                    f"{connection.load} requests, twice its --max-queued-requests"
                )
        except (InvalidRequest, Overloaded) as error:
            self.failed(connection, error)
        else:
            self._open[connection] = connection.send(call, self)

    def _observed(self, connection: Connection, reason: str) -> Outgoing:
        """The call, with the request for timings and the span of this attempt."""
        context, headers = self._call.context, {}
        if context.span is not None:
            host, port = connection.address.host, connection.address.port
            attributes = {"server.address": host, "server.port": port, "shardbag.attempt": reason}
            if self._trip.shard is not None:
                attributes["shardbag.shard"] = self._trip.shard
            span = context.span.start_call(attributes)
            self._spans, headers = {**(self._spans or {}), connection: span}, span.headers()
        fields = Call(
            traceparent=headers.get("traceparent"),
            tracestate=headers.get("tracestate"),
            wants_timings=context.wants_timings,
        )
        return self._call._replace(more_fields=fields.SerializeToString())

    def _withdraw(self) -> None:
        if not self._trip.ended:
            self._trip.ended = time.monotonic()
        while self._spans:
            trip, deadline = self._trip, self._call.context.deadline
            # A timer may fire a millisecond early.
            is_late = not trip.answered_attempt_at and trip.ended > deadline - 0.002
            late = DeadlineExceeded("no answer came before the deadline")
            self._spans.popitem()[1].end(late if is_late else asyncio.CancelledError())
        if self._hedge_timer is not None:
            self._hedge_timer.cancel()
            self._hedge_timer = None
        while self._open:
            connection, call_id = self._open.popitem()
            connection.cancel(call_id)


def _preference(connection: Connection) -> tuple[bool, int, float]:
    return connection.is_stalled, connection.load, connection.last_call_at


async def call_any(
    replicas: Callable[[], Sequence[Connection]],
    call: Outgoing,
    budget: RetryBudget | None = None,
    shard: int | None = None,
) -> Received:
    attempt = HedgedCall(replicas, call, budget or RetryBudget(), shard)
    try:
        return await attempt.answer
    finally:
        attempt.cancel()
