"""A lightly used model's lookups, while another model of its root is overloaded or loading."""

import asyncio
import itertools
import multiprocessing
import sys
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import uvloop

from benchmarks.harness import Row
from benchmarks.processes import free_port, run_server
from benchmarks.rounds import latency
from benchmarks.soak.fleet import Fleet
from benchmarks.soak.overload import peak_rate
from benchmarks.soak.traffic import Case, Reference
from shardbag import AsyncClient
from shardbag.loadgen.driver import open_loop
from shardbag.loadgen.random_model import write_random_model
from shardbag.loadgen.shapes import DLRM
from shardbag.loadgen.tally import Tally

_LIGHT_RATE = 50
_LOADED_ROWS = 500_000
# The callers share the cores with the fleet, and must get enough to send three times its peak.
_NICE = "nice", "-n5"


async def neighbours(
    _: Fleet, reference: Reference, options: Namespace, broken: list[str]
) -> dict[str, list[Row]]:
    """On one router and two shards, since more busy processes would only queue for the cores."""
    root, seconds = reference.path.with_name("root"), options.overload_seconds
    light, hot = (Reference(root / name, seed) for seed, name in enumerate(("light", "hot"), 1))
    write_random_model(staged := root / ".large", (schema := DLRM.capped(_LOADED_ROWS).schema()))
    cases = itertools.cycle([light.case(4, 5) for _ in range(8)])

    async def beside(what: str, neighbour: "asyncio.Future[object]") -> Row:
        tally = Tally()
        while not neighbour.done():
            await open_loop(send, cases, tally, rate=_LIGHT_RATE, seconds=1, seed=tally.answered)
        if failed := tally.errors.total():
            broken.append(f"a light model lost lookups beside {what}: {tally.first_messages}")
        row: Row = {"beside": what, "answered": tally.answered, "failed": failed}
        return row | latency(tally) | {"the other model": neighbour.result() or ""}

    async def load_another() -> str:
        staged.rename(root / "large")
        started = (clock := asyncio.get_running_loop().time)()
        while "large" not in await client.models():
            await asyncio.sleep(0.1)
        size = sum(table.nbytes for table in schema.tables)
        return f"{size / 2**20:.0f} MiB in {clock() - started:.1f} s"

    # The hot model's callers get a process of their own, or they would delay ours.
    spawn = multiprocessing.get_context("spawn")
    serve = "-m", "shardbag", "serve", f"--root={root}", "--shards=2", "--device=cpu"
    port, http_port = free_port(), free_port()
    command = [*_NICE, sys.executable, *serve, f"--port={port}", f"--http-port={http_port}"]
    with run_server(command, port, http_port) as server, ProcessPoolExecutor(1, spawn) as pool:
        server.wait_until_ready()

        async def flood(direct: bool) -> str:
            call = pool.submit(_flood, hot, server.address, direct, 3 * peaks[direct], seconds)
            tally, hot.checked, hot.wrong = await asyncio.wrap_future(call)
            return (
                f"peak {peaks[direct]:.0f}/s, sent {tally.send_delay.count / seconds:.0f}/s, "
                f"answered {tally.answered / tally.seconds:.0f}/s"
            )

        peaks = {}
        for direct in (False, True):
            async with AsyncClient(server.address, model="hot", direct=direct) as client:
                peaks[direct] = await peak_rate(
                    partial(hot.look_up, client), _heavy(hot), seconds / 2
                )
        async with AsyncClient(server.address, options.deadline, model="light") as client:
            send = partial(light.look_up, client)
            await client.model()
            rows = [
                await beside(what, asyncio.ensure_future(start()))
                for what, start in {
                    "nothing": partial(asyncio.sleep, seconds),
                    "an overload, routed": partial(flood, False),
                    "an overload, direct": partial(flood, True),
                    "a load": lambda: asyncio.wait_for(load_another(), 120),
                }.items()
            ]
    reference.checked += light.checked + hot.checked
    reference.wrong += light.wrong + hot.wrong
    return {f"A lightly used model, with a deadline of {options.deadline:g} s": rows}


def _heavy(hot: Reference) -> Iterator[Case]:
    """Long bags cost the fleet far more than their caller, who can so outpace it."""
    return itertools.cycle([hot.case(40, 1000) for _ in range(4)])


def _flood(
    hot: Reference, address: str, direct: bool, rate: float, seconds: float
) -> tuple[Tally, int, int]:
    """With a long deadline, since a client that misses deadlines would hold back by itself."""

    async def offer() -> Tally:
        async with AsyncClient(address, 30, model="hot", direct=direct) as client:
            send, tally = partial(hot.look_up, client), Tally()
            await open_loop(send, _heavy(hot), tally, rate=rate, seconds=seconds, grace=30)
        return tally

    return uvloop.run(offer()), hot.checked, hot.wrong
