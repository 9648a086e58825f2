"""Sends requests in a closed or an open loop, to anything that can be awaited."""

import asyncio
import itertools
import random
from collections.abc import Awaitable, Callable, Iterator
from time import perf_counter
from typing import TypeVar

from shardbag.base.errors import Error
from shardbag.loadgen.tally import Tally

R = TypeVar("R")
Send = Callable[[R], Awaitable[object]]

# A sender that has fallen behind lets replies be read after this many arrivals.
_BURST = 64


async def closed_loop(
    send: Send[R],
    requests: Iterator[R],
    tally: Tally,
    *,
    callers: int,
    seconds: float,
    grace: float = 10.0,
) -> None:
    """Each caller sends its next request when its last one ends. `requests` must not run out."""
    start = perf_counter()
    end = start + seconds

    async def call() -> None:
        while (now := perf_counter()) < end:
            if not await _attempt(send, next(requests), now, tally):
                # A refusal may come without a wait, and would then starve every other task.
                await asyncio.sleep(0)

    async with asyncio.TaskGroup() as group:
        running = {group.create_task(call()) for _ in range(callers)}
        await _finish(running, seconds + grace, tally)
    tally.seconds = perf_counter() - start


async def open_loop(
    send: Send[R],
    requests: Iterator[R],
    tally: Tally,
    *,
    rate: float,
    seconds: float,
    seed: int = 0,
    max_in_flight: int = 10_000,
    grace: float = 10.0,
) -> None:
    """Send at Poisson arrival times, whether or not earlier requests have ended.

    Latency counts from the scheduled time, so a stall is charged to every request that it held
    up. An arrival that cannot be sent is counted as the error `NotSent`.
    """
    rng = random.Random(seed)
    running: set[asyncio.Task[None]] = set()
    full = f"{max_in_flight} requests were already in flight"
    due = start = perf_counter()
    end = start + seconds
    # The last arrivals are sent a little late like any others. That is no reason to drop them.
    give_up_at = end + min(seconds / 10, 1.0)

    async def call(request: R, scheduled: float) -> None:
        tally.send_delay.add(perf_counter() - scheduled)
        await _attempt(send, request, scheduled, tally)

    async with asyncio.TaskGroup() as group:
        for arrival in itertools.count(1):
            due += rng.expovariate(rate)
            if due >= end:
                break
            if arrival % _BURST == 0:
                await asyncio.sleep(0)
                if perf_counter() > give_up_at:
                    missed = 1 + round((end - due) * rate)
                    tally.fail("NotSent", "this process could not keep up with the rate", missed)
                    break
            await _sleep_until(due)
            if len(running) >= max_in_flight:
                tally.fail("NotSent", full)
                continue
            task = group.create_task(call(next(requests), due))
            running.add(task)
            task.add_done_callback(running.discard)
        await _sleep_until(end)
        await _finish(running, max(end + grace - perf_counter(), 0), tally)
    tally.seconds = perf_counter() - start


async def _attempt(send: Send[R], request: R, since: float, tally: Tally) -> bool:
    try:
        await send(request)
    except Error as error:
        tally.fail(type(error).__name__, str(error))
        return False
    tally.latency.add(perf_counter() - since)
    return True


async def _sleep_until(moment: float) -> None:
    # uvloop rounds a delay to milliseconds, so it can wake early.
    while (left := moment - perf_counter()) > 0:
        await asyncio.sleep(left)


async def _finish(running: set[asyncio.Task[None]], timeout: float, tally: Tally) -> None:
    if running:
        _, stuck = await asyncio.wait(running, timeout=timeout)
        tally.fail("Unfinished", "no answer had come when the run ended", len(stuck))
        for task in stuck:
            task.cancel()
