"""Goodput, which is right answers within their deadline, at three times capacity."""

import asyncio
import itertools
from argparse import Namespace
from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Row
from benchmarks.soak.fleet import Fleet
from benchmarks.soak.traffic import Case, Reference
from shardbag import AsyncClient
from shardbag.loadgen.driver import Send, closed_loop, open_loop
from shardbag.loadgen.tally import Tally

_CALLERS = (4, 16, 64)
# A queue should hold the work of this part of a deadline, so that what it admits ends in time.
_SHARE_OF_DEADLINE = 0.1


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
    # Too large to share a message, so that one lookup takes one place in the router's queue.
    cases = itertools.cycle([reference.case(300, 20) for _ in range(8)])
    seconds, address = options.overload_seconds, fleet.addresses[0]
    async with AsyncClient(address) as client:
        peak = await peak_rate(partial(reference.look_up, client), cases, seconds)

    async def offer(bounds: str, client: AsyncClient) -> Row:
        async with client:
            await client.model()
            send, tally = partial(reference.look_up, client), Tally()
            await open_loop(send, cases, tally, rate=3 * peak, seconds=seconds, seed=options.seed)
        await asyncio.sleep(options.deadline)  # Leftover work must not burden the next case.
        goodput = tally.answered / tally.seconds
        return {
            "bounds": bounds,
            "peak/s": peak,
            "sent/s": tally.send_delay.count / seconds,
            "goodput/s": goodput,
            "% of peak": round(100 * goodput / peak),
            "p99 ms": tally.latency.percentile_ms(99) or 0.0,
            "refused": tally.errors["Overloaded"],
            "too late": tally.errors["DeadlineExceeded"],
        }

    bound = max(8, round(peak * options.deadline * _SHARE_OF_DEADLINE))
    flag = f"--max-queued-requests={bound}"
    with fleet.router("the bounded router", flag) as bounded:
        await fleet.wait_whole(bounded)
        connect = partial(AsyncClient, timeout=options.deadline)
        rows = [
            await offer(f"client max_pending={bound}", connect(address, max_pending=bound)),
            await offer(f"router {flag}", connect(bounded.server.address)),
            await offer("defaults", connect(address)),
        ]
    return {f"Three times capacity, with a deadline of {options.deadline:g} s": rows}
