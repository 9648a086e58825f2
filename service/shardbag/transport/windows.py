"""Keeps one model's backlog out of the queues that all models pass through."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

# Enough to keep the next stage busy. Any other model's call waits behind no more than this.
_LEAST_CALLS, _MOST_CALLS, _MOST_BYTES = 2, 8, 32 * 2**20


class Window:
    """Lets a few of one model's calls be under way at once. The rest wait here, in order."""

    def __init__(self) -> None:
        self._calls = self._bytes = 0
        self._waiting: deque[tuple[asyncio.Future[None], int]] = deque()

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
            raise

    def leave(self, size: int) -> None:
        self._calls, self._bytes = self._calls - 1, self._bytes - size
        while self._waiting:
            turn, size = self._waiting[0]
            if not turn.cancelled():
                if not self._has_room(size):
                    return
                self._take(size)
                turn.set_result(None)
            self._waiting.popleft()

    def _has_room(self, size: int) -> bool:
        fits = self._calls < _MOST_CALLS and self._bytes + size <= _MOST_BYTES
        return fits or self._calls < _LEAST_CALLS

    def _take(self, size: int) -> None:
        self._calls, self._bytes = self._calls + 1, self._bytes + size
