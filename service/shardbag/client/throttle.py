"""A client's bound on pending lookups, which tightens once they start to miss their deadlines."""

import time

from shardbag.core.errors import Overloaded
from shardbag.core.gate import DEFAULT_MAX_BYTES, Gate

_SMALLEST_WINDOW = 16
# The window widens for as long as answers take less than this part of the timeout.
_COMFORTABLE_SHARE = 0.25


class Throttle:
    """Queues are first in, first out, so in one that is too long every lookup expires.

    Until a lookup has expired, only `max_pending` applies, and bursts are let through.
    """

    def __init__(self, max_pending: int, timeout: float) -> None:
        self._gate = Gate("the client", max_pending, DEFAULT_MAX_BYTES)
        self._timeout = timeout
        self._window: int | None = None
        self._last_busy = 0.0

    def enter(self, size: int) -> None:
        if self._window is not None:
            now, pending = time.monotonic(), self._gate.requests
            if 2 * pending >= self._window:
                self._last_busy = now
            elif now - self._last_busy > min(self._timeout, 1.0):
                self._window = None
            if self._window is not None and pending >= self._window:
                raise Overloaded(
                    f"the service is overloaded: lookups have missed their deadline of "
                    f"{self._timeout:g} s, and {pending} are still waiting"
                )
        self._gate.enter(size)

    def leave(self, size: int) -> None:
        self._gate.leave(size)

    def answered(self, started: float) -> None:
        if self._window is None:
            return
        if time.monotonic() - started < _COMFORTABLE_SHARE * self._timeout:
            self._window += 1

    def expired(self, seconds: float) -> None:
        """A call that was given less time than usual says nothing about the queue."""
        pending = self._gate.requests
        if seconds >= self._timeout and pending > _SMALLEST_WINDOW:
            self._window = max(_SMALLEST_WINDOW, min(self._window or pending, pending // 2))
            self._last_busy = time.monotonic()
