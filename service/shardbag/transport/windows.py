"""Keeps one model's backlog out of the queues that all models pass through."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

# Enough to keep the next stage busy. Any other model's call waits behind no more than this.
_LEAST_CALLS, _MOST_CALLS, _MOST_BYTES = 2, 8, 32 * 2**20
# A lookup takes about fifteen turns of the event loop, and each may carry a backlog's work.
# Leaving most of them empty costs microseconds, and lets other models' lookups through.
_TURNS_BETWEEN = 16


class Window:
    """Lets a few of one model's calls be under way at once. The rest wait here, in order."""

    def __init__(self) -> None:
        self._calls = self._bytes = 0
        self._waiting: deque[tuple[asyncio.Future[None], int]] = deque()
        self._is_scheduled = False

    @asynccontextmanager
    async def holding(self, size: int) -> AsyncIterator[None]:
        await self.enter(size)
        try:
            yield
        finally:
            self.leave(size)

    async def enter(self, size: int) -> None:
        """Whoever gets in must `leave`."""
        if not self._waiting and self._has_room(size):
            self._take(size)
            return
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append((turn, size))
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():  # Its turn had come already.
                self.leave(size)
            self._schedule()
            raise

    def leave(self, size: int) -> None:
        self._calls, self._bytes = self._calls - 1, self._bytes - size
        self._schedule()

    def _schedule(self) -> None:
        if self._waiting and not self._is_scheduled:
            self._is_scheduled = True
            asyncio.get_running_loop().call_soon(self._let_one_in)

    def _let_one_in(self, turns_left: int = _TURNS_BETWEEN) -> None:
        if turns_left:
            asyncio.get_running_loop().call_soon(self._let_one_in, turns_left - 1)
            return
        self._is_scheduled = False
        while self._waiting and self._waiting[0][0].cancelled():
            self._waiting.popleft()
        if self._waiting and self._has_room(size := self._waiting[0][1]):
            self._take(size)
            self._waiting.popleft()[0].set_result(None)
            self._schedule()

    def _has_room(self, size: int) -> bool:
        fits = self._calls < _MOST_CALLS and self._bytes + size <= _MOST_BYTES
        return fits or self._calls < _LEAST_CALLS

    def _take(self, size: int) -> None:
        self._calls, self._bytes = self._calls + 1, self._bytes + size
