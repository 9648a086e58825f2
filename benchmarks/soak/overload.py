"""Goodput, which is right answers within their deadline, at three times capacity."""

import asyncio
import itertools
import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import psutil

from benchmarks.harness import Row
from benchmarks.soak.fleet import Fleet
from benchmarks.soak.stock_callers import GrpcCaller, HttpCaller
from benchmarks.soak.traffic import Case, Reference
from shardbag import AsyncClient
from shardbag.loadgen.driver import Send, closed_loop, open_loop
from shardbag.loadgen.tally import Tally

_CALLERS = (4, 16, 64)


async def peak_rate(send: Send[Case], cases: Iterator[Case], seconds: float) -> float:
    peak = 0.0
    await send(next(cases))
    for callers in _CALLERS:
        await closed_loop(send, cases, tally := Tally(), callers=callers, seconds=seconds / 3)
        peak = max(peak, tally.answered / tally.seconds)
    return peak


@contextmanager
def _own_core(fleet: Fleet) -> Iterator[None]:
    """Gives the service one core and the caller the rest, so that sending takes no capacity."""
    cores = os.sched_getaffinity(0)
    own = {max(cores)}
    wanted = {each.process.pid: own for each in (*fleet.routers, *fleet.shards)}
    wanted[os.getpid()] = cores - own or cores

    def pin(by_process: dict[int, set[int]]) -> None:
        for pid, allowed in by_process.items():
            for thread in psutil.Process(pid).threads():
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(thread.id, allowed)

    pin(wanted)
    try:
        yield
    finally:
        pin(dict.fromkeys(wanted, cores))


async def overload(
    fleet: Fleet, reference: Reference, options: Namespace, broken: list[str]
) -> dict[str, list[Row]]:
    server, seconds = fleet.routers[0].server, options.overload_seconds
    ours, stock = partial(AsyncClient, server.address), partial(GrpcCaller, server)
    http = partial(HttpCaller, server)
    # A caller, and its requests' samples and longest bag.
    loads = [
        ("shardbag's client", ours, (300, 20)),
        ("stock gRPC", stock, (300, 20)),
        ("stock gRPC", stock, (40, 1000)),
        ("HTTP", http, (32, 20)),
        ("HTTP", http, (8, 1000)),
    ]
    rows = []
    for name, connect, size in loads:
        cases = itertools.cycle([reference.case(*size) for _ in range(8)])
        with _own_core(fleet):
            async with connect(30) as caller:
                peak = await peak_rate(partial(reference.look_up, caller), cases, seconds)
            async with connect(options.deadline) as caller:
                send, tally, rate = partial(reference.look_up, caller), Tally(), 3 * peak
                await open_loop(send, cases, tally, rate=rate, seconds=seconds, seed=options.seed)
        await asyncio.sleep(2 * options.deadline)  # Leftover work must not burden the next case.
        goodput = tally.answered / tally.seconds
        rows.append(
            {
                "caller": name,
                "samples x longest bag": "{} x {}".format(*size),
                "peak/s": peak,
                "sent/s": tally.send_delay.count / seconds,
                "goodput/s": goodput,
                "% of peak": round(100 * goodput / peak),
                "p99 ms": tally.latency.percentile_ms(99) or 0.0,
                "refused": tally.errors["Overloaded"],
                "too late": tally.errors["DeadlineExceeded"],
            }
        )
    return {f"Three times capacity, with a deadline of {options.deadline:g} s": rows}
