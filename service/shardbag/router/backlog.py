"""Sheds lookups by the time that they would spend in the queue."""

import time

from shardbag.base.errors import Overloaded

# Fewer lookups than this may all be running side by side, with none of them waiting.
_BUSY_FROM, _BUSY_UNTIL = 8, 4
_FEWEST_ANSWERS = 4
_MEMORY_SECONDS = 2.0


class Backlog:
    """One model's lookups in progress, and how quickly they have been answered while it was busy.

    Queues are first in, first out, so in one that is too long every lookup expires. A burst is let
    in whole: nothing is refused until the backlog has lasted.
    """

    __slots__ = ("_answered", "_busy_since", "_counted_since", "count")

    def __init__(self) -> None:
        self.count = 0
        self._busy_since: float | None = None
        self._answered = self._counted_since = 0.0

    @property
    def is_busy(self) -> bool:
        return self._busy_since is not None

    def enter(self, seconds: float) -> None:
        """Refuses a lookup with this much time if the wait would take most of it."""
        if self.count >= _BUSY_FROM:
            now = time.monotonic()
            if self._busy_since is None:
                self._busy_since = self._counted_since = now
                self._answered = 0
            elif self._answered >= _FEWEST_ANSWERS:
                self._check(now, now - self._busy_since, seconds)
        self.count += 1

    def leave(self, is_answered: bool) -> None:
        self.count -= 1
        self._answered += is_answered
        if self.count < _BUSY_UNTIL:
            self._busy_since = None

    def _check(self, now: float, busy_seconds: float, seconds: float) -> None:
        counted = now - self._counted_since
        wait = self.count * counted / self._answered
        if counted > _MEMORY_SECONDS and self._answered >= 2 * _FEWEST_ANSWERS:
            self._counted_since, self._answered = now - counted / 2, self._answered / 2
        # The rest is for the network, and for queues that cannot be seen from here.
        allowed = max(0.4 * seconds, seconds - 1)
        if wait > allowed and busy_seconds > allowed / 4:
            raise Overloaded(
                f"the router is overloaded: a lookup would wait {wait:.2g} s behind {self.count} "
                f"others, and this one has {seconds:.2g} s"
            )
