"""Notices GPU work that never ends. CUDA has no timeout, and cannot cancel a kernel."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from shardbag_shards.kernels.interface import DeviceFault

TICK_SECONDS, PATIENCE_TICKS = 1.0, 20


class Watchdog:
    """Any thread may report to it. It needs no torch, so the event loop may ask it.

    It counts ticks and reads no clock, so a process that was paused does not blame its GPU.
    """

    def __init__(self) -> None:
        self.fault: DeviceFault | None = None
        """Set by a thread that meets one, and has no caller to tell."""
        self._tick = 0
        self._running: dict[object, tuple[int, int]] = {}

    @contextmanager
    def watching(self, ticks: int) -> Iterator[None]:
        self._running[work := object()] = self._tick, ticks
        try:
            yield
        finally:
            del self._running[work]

    async def wait_for_fault(self) -> DeviceFault:
        while self.fault is None:
            await asyncio.sleep(TICK_SECONDS)
            self._tick += 1
            for started, ticks in list(self._running.values()):
                if self._tick - started > ticks:
                    seconds = ticks * TICK_SECONDS
                    return DeviceFault(f"the GPU has not finished its work after {seconds:g} s")
        return self.fault


WATCHDOG = Watchdog()
"""A process has one GPU."""
