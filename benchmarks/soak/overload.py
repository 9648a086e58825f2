"""Goodput, which is right answers within their deadline, at three times capacity."""

import asyncio
import itertools
from argparse import Namespace
from collections.abc import Iterator
from functools import partial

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


async def overload(
    fleet: Fleet, reference: Reference, options: Namespace, broken: list[str]
) -> dict[str, list[Row]]:
    server, seconds = fleet.routers[0].server, options.overload_seconds
    # With a case's samples and longest bag. Each is too large to share a message.
    callers = {
        "shardbag's client": (lambda timeout: AsyncClient(server.address, timeout), 300, 20),
        "stock gRPC": (partial(GrpcCaller, server), 40, 1000),
        "HTTP": (partial(HttpCaller, server), 8, 1000),
    }
    rows = []
    for name, (connect, *size) in callers.items():
        cases = itertools.cycle([reference.case(*size) for _ in range(8)])
        async with connect(30) as caller:
            peak = await peak_rate(partial(reference.look_up, caller), cases, seconds)
        async with connect(options.deadline) as caller:
            send, tally = partial(reference.look_up, caller), Tally()
            await open_loop(send, cases, tally, rate=3 * peak, seconds=seconds, seed=options.seed)
        await asyncio.sleep(2 * options.deadline)  # Leftover work must not burden the next case.
        goodput = tally.answered / tally.seconds
        rows.append(
            {
                "caller": name,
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
