"""One timed run against a server, and its summary."""

import asyncio
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from shardbag import AsyncClient, JaggedBatch
from shardbag.loadgen.driver import closed_loop, open_loop
from shardbag.loadgen.tally import Tally
from shardbag.loadgen.workload import RequestArrays

PERCENTILES = {"p50": 50, "p99": 99, "p99.9": 99.9, "max": 100}


@dataclass(frozen=True)
class Pace:
    """How fast and for how long a run sends.

    With a `rate`, requests leave on a schedule (an open loop). Without, each of the `callers`
    waits for its answer before it sends again (a closed loop).
    """

    callers: int
    rate: float | None
    max_in_flight: int
    seconds: float
    warmup: float
    timeout: float
    seed: int


async def send_one(client: AsyncClient, request: RequestArrays) -> None:
    await client.lookup([JaggedBatch(**part._asdict()) for part in request])


async def run(
    client: AsyncClient,
    requests: Sequence[RequestArrays],
    pace: Pace,
    progress: Callable[[int, Tally], None],
) -> Tally:
    """Warm up, then measure. `progress` is called every second, with the seconds gone."""
    pool = itertools.cycle(requests)
    # The client's own deadline should end a request. The driver's is for when it does not.
    grace = pace.timeout + 1
    send = partial(send_one, client)

    if pace.rate is None:
        drive = partial(closed_loop, callers=pace.callers)
    else:
        drive = partial(open_loop, rate=pace.rate, seed=pace.seed, max_in_flight=pace.max_in_flight)

    async def watch(tally: Tally) -> None:
        for second in itertools.count():
            progress(second, tally)
            await asyncio.sleep(1)

    # A workload that the server refuses gets one message instead of a run full of errors.
    await send(requests[0])
    await drive(send, pool, Tally(), seconds=pace.warmup, grace=grace)
    tally = Tally()
    watcher = asyncio.create_task(watch(tally))
    try:
        await drive(send, pool, tally, seconds=pace.seconds, grace=grace)
    finally:
        watcher.cancel()
    return tally


def summarize(tally: Tally, pace: Pace, batch_size: int) -> dict[str, Any]:
    """The figures of a finished run, as `--json` prints them."""
    rate = tally.answered / tally.seconds
    return {
        "batch_size": batch_size,
        "callers": pace.callers if pace.rate is None else None,
        "rate": pace.rate,
        "seed": pace.seed,
        "seconds": tally.seconds,
        "answered": tally.answered,
        "requests_per_second": rate,
        "samples_per_second": rate * batch_size,
        "latency_ms": {name: tally.latency.percentile_ms(p) for name, p in PERCENTILES.items()},
        "send_delay_ms": {
            name: tally.send_delay.percentile_ms(p) for name, p in PERCENTILES.items()
        },
        "errors": dict(tally.errors),
        "first_error_messages": tally.first_messages,
    }


def describe(summary: dict[str, Any]) -> list[str]:
    """The same figures as lines of text."""
    rate, callers = summary["rate"], summary["callers"]
    pace = f"open loop, {rate:g} requests/s" if rate else f"closed loop, {callers} at a time"
    lines = [
        f"load        batch {summary['batch_size']}, {pace}",
        f"answered    {summary['answered']:,} requests in {summary['seconds']:.1f} s",
        f"throughput  {summary['requests_per_second']:,.1f} requests/s, "
        f"{summary['samples_per_second']:,.0f} samples/s",
    ]
    for label, key in (("latency", "latency_ms"), ("send delay", "send_delay_ms")):
        if summary[key]["max"] is not None:
            figures = ", ".join(f"{name} {ms:.2f} ms" for name, ms in summary[key].items())
            lines.append(f"{label:<12}{figures}")
    lines.append(f"errors      {sum(summary['errors'].values()):,}")
    for kind, count in summary["errors"].items():
        lines.append(f"  {count:,} {kind}, the first: {summary['first_error_messages'][kind]}")
    return lines
