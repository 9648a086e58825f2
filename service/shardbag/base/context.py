"""What travels with one call through every layer, apart from the request itself."""

import time
from collections.abc import Callable, Sequence
from typing import Any


class CallContext:
    """One call's deadline, request ids and timings. Times are on `time.monotonic`'s clock.

    It is made where the call enters the process, and passed on to each call made for it.
    """

    __slots__ = (
        "allocate_answer",
        "deadline",
        "model",
        "request_ids",
        "seconds",
        "stage_seconds",
        "started",
    )

    def __init__(self, seconds: float, request_ids: Sequence[str] = ()) -> None:
        self.started = time.monotonic()
        self.seconds, self.deadline = seconds, self.started + seconds
        self.request_ids = request_ids
        """One for each lookup in the call, since a batch may join many."""
        self.model = ""
        """For logs and metrics: the served model that it is for, once that is known."""
        self.stage_seconds: dict[str, float] = {}
        self.allocate_answer: Callable[..., Any] | None = None
        """Set by a server that has the sums written straight into its reply."""


def join_contexts(members: list[CallContext]) -> CallContext:
    """The context of a batch, which may go on for as long as any of its members waits."""
    seconds = max([member.deadline for member in members]) - time.monotonic()
    return CallContext(seconds, [name for member in members for name in member.request_ids])
