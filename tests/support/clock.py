"""An event loop on a fake clock, for testing state machines without waiting.

When nothing is ready to run, the clock jumps to the next timer. So `await asyncio.sleep(60)`
returns at once, after everything that was due in that minute has run in order.
"""

import asyncio
import selectors
from contextlib import ExitStack
from unittest import mock


class FakeClock(selectors.SelectSelector):
    """Stands in for the `time` module, and for the selector in which a loop would sleep."""

    def __init__(self):
        super().__init__()
        self.now = 1000.0

    def monotonic(self):
        return self.now

    def select(self, timeout=None):
        assert timeout is not None, "every task is waiting, and no timer is set"
        self.now += timeout
        return []


def run_on_fake_clock(scenario, *modules):
    """Run `scenario(clock)`, a coroutine function, with `time` replaced in these modules."""
    clock = FakeClock()
    loop = asyncio.SelectorEventLoop(clock)
    loop.time = clock.monotonic
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(mock.patch.object(module, "time", clock))
        runner = stack.enter_context(asyncio.Runner(loop_factory=lambda: loop))
        return runner.run(scenario(clock))
