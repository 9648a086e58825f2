"""A client's bound on pending lookups, which tightens once they start to miss their deadlines."""

import asyncio
import time

from shardbag.base.errors import Overloaded
from shardbag.transport.admission import DEFAULT_MAX_BYTES, AdmissionQueue

_SMALLEST_WINDOW = 16
# The window widens for as long as answers take less than this part of the timeout.
_COMFORTABLE_SHARE = 0.25
# The event loop is checked this often, as a part of the timeout. A check that is late by as much
# again means that the loop was blocked.
_CHECK_SHARE = 0.125


class Throttle:
    """Refuses lookups that would only wait in a queue until they expire.

    Queues are first in, first out, so in one that is too long every lookup expires. Until a lookup
    has expired, only `max_pending` applies, and bursts are let through. Time for which the
    client's own event loop was blocked says nothing about the service, and is not counted.
    """

    def __init__(self, max_pending: int, timeout: float) -> None:
        self._admission = AdmissionQueue("the client", max_pending, DEFAULT_MAX_BYTES)
        self._timeout = timeout
        self._window: int | None = None
        self._last_busy = 0.0
        self._blocked_seconds = 0.0
        self._check_due: float | None = None

    def enter(self, size: int) -> float:
        """Admit a lookup. Returns its start, for `answered` or `expired`."""
        pending = self._admission.requests
        if self._window is not None:
            now = time.monotonic()
            if 2 * pending >= self._window:
                self._last_busy = now
            elif now - self._last_busy > min(self._timeout, 1.0):
                self._window = None
            if self._window is not None and pending >= self._window:
                raise Overloaded(
                    f"the service is overloaded: lookups have missed their deadline of "
                    f"{self._timeout:g} s, and {pending} are still waiting"
                )
        self._admission.enter(size)
        if pending >= _SMALLEST_WINDOW and self._check_due is None:
            self._check_loop()
        return self._unblocked_time()

    def leave(self, size: int) -> None:
        self._admission.leave(size)

    def answered(self, started: float) -> None:
        if self._window is None:
            return
        if self._unblocked_time() - started < _COMFORTABLE_SHARE * self._timeout:
            self._window += 1

    def expired(self, started: float, seconds: float) -> None:
        """A call that was given less time than usual says nothing about the queue."""
        pending = self._admission.requests
        had_its_time = self._unblocked_time() - started >= self._timeout / 2
        if seconds >= self._timeout and had_its_time and pending > _SMALLEST_WINDOW:
            self._window = max(_SMALLEST_WINDOW, min(self._window or pending, pending // 2))
            self._last_busy = time.monotonic()

    def _unblocked_time(self) -> float:
        """A clock that stands still while the event loop is blocked."""
        now = time.monotonic()
        if self._check_due is not None and now - self._check_due > _CHECK_SHARE * self._timeout:
            self._blocked_seconds += now - self._check_due
            self._check_due = now
        return now - self._blocked_seconds

    def _check_loop(self) -> None:
        """Repeats for as long as so many lookups are pending that the window could narrow."""
        self._unblocked_time()
        self._check_due = None
        if self._admission.requests > _SMALLEST_WINDOW:
            pause = _CHECK_SHARE * self._timeout
            self._check_due = time.monotonic() + pause
            asyncio.get_running_loop().call_later(pause, self._check_loop)
