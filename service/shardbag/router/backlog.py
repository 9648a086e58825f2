"""Sheds lookups by the time that they spend in queues."""

import time
from pathlib import Path

from shardbag.base.errors import Overloaded

# Fewer lookups than this may all be running side by side, with none of them waiting.
_BUSY_FROM, _BUSY_UNTIL = 8, 4
_FEWEST_ANSWERS, _FEWEST_EXPIRED = 4, 3
_MEMORY_SECONDS = 2.0
_USUAL_TIMES_NEEDED = 3
_MARGIN_SECONDS = 0.2
_BUSY_LOOP_SHARE = 0.4
_SCHEDULER_STATS = Path("/proc/thread-self/schedstat")


class Backlog:
    """One model's lookups in progress, and how quickly they have lately been answered.

    Queues are first in, first out, so in one that is too long every lookup expires. A lookup is
    refused if it would wait too long here, or has already waited too long on its way here.
    """

    def __init__(self) -> None:
        self._count = 0
        self._busy_since: float | None = None
        self._answered = self._counted_since = 0.0
        self._usual_seconds = 0.0
        self._expired, self._expired_at = 0, 0.0
        self._longest_seconds = 0.0
        self._loop = _LoopUse()

    @property
    def is_busy(self) -> bool:
        return self._busy_since is not None

    def check(self, seconds: float) -> None:
        """`seconds` is the time that a lookup has left."""
        if self._count >= _BUSY_FROM:
            self._check_wait(seconds)
        if self._expired >= _FEWEST_EXPIRED:
            self._check_time_left(seconds)

    def enter(self, seconds: float) -> None:
        self.check(seconds)
        self._count += 1
        self._longest_seconds = max(seconds, 0.999 * self._longest_seconds)

    def answered(self, seconds: float) -> None:
        self._answered += 1
        self._usual_seconds += (seconds - self._usual_seconds) / 16
        self.failed(has_expired=False)

    def failed(self, has_expired: bool) -> None:
        self._count -= 1
        if self._count < _BUSY_UNTIL:
            self._busy_since = None
        if has_expired:
            now = time.monotonic()
            self._expired = self._expired * (now - self._expired_at < _MEMORY_SECONDS) + 1
            self._expired_at = now

    def _check_wait(self, seconds: float) -> None:
        """A burst is let in whole: nothing is refused until the backlog has lasted."""
        now = time.monotonic()
        if self._busy_since is None:
            self._busy_since = self._counted_since = now
            self._answered = 0
        if self._answered < _FEWEST_ANSWERS:
            return
        counted = now - self._counted_since
        wait = self._count * counted / self._answered
        if counted > _MEMORY_SECONDS and self._answered >= 2 * _FEWEST_ANSWERS:
            self._counted_since, self._answered = now - counted / 2, self._answered / 2
        # The rest is for the network, and for queues that cannot be seen from here.
        allowed = max(0.4 * seconds, seconds - 1)
        if wait > allowed and now - self._busy_since > allowed / 4:
            raise Overloaded(
                f"the router is overloaded: a lookup would wait {wait:.2g} s behind {self._count} "
                f"others, and this one has {seconds:.2g} s"
            )

    def _check_time_left(self, seconds: float) -> None:
        """gRPC queues calls out of our sight, and hands them over when their time is nearly up.

        Refusing all of those is the quickest way through that queue, to calls that can be served.
        """
        now = time.monotonic()
        if now - self._expired_at > _MEMORY_SECONDS:
            self._expired = 0
            return
        margin = min(self._longest_seconds / 2, _MARGIN_SECONDS)
        if seconds < max(margin, _USUAL_TIMES_NEEDED * self._usual_seconds) and self._loop.is_busy(
            now
        ):
            self._expired_at = now
            raise Overloaded(
                f"the router is overloaded: calls wait to be read, and this one has only "
                f"{seconds:.2g} s left"
            )


class _LoopUse:
    """Whether the event loop has lately had little rest. Otherwise no call waits to be read."""

    def __init__(self) -> None:
        self._at, self._seconds, self._is_busy = 0.0, 0.0, False

    def is_busy(self, now: float) -> bool:
        if now - self._at > 0.1:
            used = time.thread_time() + _seconds_waited_for_a_core() - self._seconds
            self._is_busy = used > _BUSY_LOOP_SHARE * (now - self._at)
            self._at, self._seconds = now, self._seconds + used
        return self._is_busy


def _seconds_waited_for_a_core() -> float:
    """A loop that shares its core gets little CPU time, and still has no rest."""
    try:
        return int(_SCHEDULER_STATS.read_text().split()[1]) / 1e9
    except OSError:  # Only Linux keeps this count.
        return 0.0
