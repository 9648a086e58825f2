"""How shardbag's cost grows with the work and the shards, and how large requests behave."""

import argparse
import asyncio
import contextlib
import itertools
import sys
import tempfile
from collections import defaultdict
from collections.abc import AsyncIterator
from pathlib import Path

from benchmarks import harness
from benchmarks.extremes.largest import largest_requests
from benchmarks.extremes.wide import wide_model
from benchmarks.harness import Row
from benchmarks.model import Model, dlrm
from benchmarks.processes import BenchmarkError
from benchmarks.rounds import Case, alternate, check, latency, median, require_success, wire_bytes
from benchmarks.system import MODES, TIMEOUT, System, both_modes, serve
from shardbag.loadgen.driver import open_loop
from shardbag.loadgen.shapes import Shape
from shardbag.loadgen.tally import Tally

# About the mean query of MLPerf's DLRM-v2.
QUERY_SAMPLES = 256
TARGET_SAMPLES_PER_SECOND = 100_000
SMALL_REQUESTS_PER_SECOND = 100


async def tenfold(options: argparse.Namespace) -> dict[str, list[Row]]:
    """The base is large enough that the fixed cost of a message does not hide a steep curve."""
    rows = min(20_000, options.max_rows)
    with tempfile.TemporaryDirectory() as folder:
        few, many = (
            Model.of(Shape((rows,) * tables, (10,) * tables, 128), Path(folder, str(tables)))
            for tables in (10, 100)
        )
        with serve(few, 2) as small, serve(many, 2) as large:
            async with both_modes(small) as on_few, both_modes(large) as on_many:
                loads = {
                    "batch 64, 10 ids a bag, 10 tables": (on_few, few, few.requests(64)),
                    "batch 640": (on_few, few, few.requests(640)),
                    "100 ids a bag": (on_few, few, few.requests(64, ids_per_bag=100)),
                    "100 tables": (on_many, many, many.requests(64)),
                }
                # One caller, so that no load gains from batching.
                cases = [
                    Case(load, systems[mode], model, requests, callers=1)
                    for mode in range(len(MODES))
                    for load, (systems, model, requests) in loads.items()
                ]
                measured = await alternate(cases, options.rounds, options.seconds)
    table = []
    base: dict[str, float] = {}
    for case, result in zip(cases, map(median, measured), strict=True):
        growth = result.cost / base.setdefault(case.system.name, result.cost)
        row = {"mode": case.system.name, "load": case.load, "CPU µs": result.cost}
        table.append(row | {"times the base": growth, "p50 ms": result.p50_ms})
    return {"Ten times the work, on two shards": table}


async def shards(options: argparse.Namespace) -> dict[str, list[Row]]:
    model = dlrm(options.max_rows)
    requests = model.requests(QUERY_SAMPLES)
    per_second = TARGET_SAMPLES_PER_SECOND / QUERY_SAMPLES
    costs, traffic = [], []
    for sharding in options.shardings:
        # All are up at once, so that the shard counts take turns too.
        async with contextlib.AsyncExitStack() as stack:
            servers = [stack.enter_context(serve(model, n, sharding)) for n in options.shards]
            cases = [
                Case("dlrm", system, model, requests, callers=4)
                for server in servers
                for system in await stack.enter_async_context(both_modes(server))
            ]
            measured = await alternate(cases, options.rounds, options.seconds)
            received = [await wire_bytes(case, options.seconds / 2) for case in cases]
        labels = itertools.product(options.shards, MODES)
        for (count, mode), result, sizes in zip(
            labels, map(median, measured), received, strict=True
        ):
            row = {"sharding": sharding, "shard count": count, "mode": mode}
            cores = {"cores at 100,000 samples/s": result.cost * per_second / 1e6}
            costs.append(row | {"CPU µs": result.cost} | result.cpu_us | cores)
            total = sum(sizes.values())
            by_role = {f"to {role}": round(size) for role, size in sizes.items()}
            gigabits = {"Gbit/s at 100,000 samples/s": total * 8 * per_second / 1e9}
            traffic.append(row | {"bytes": round(total)} | by_role | gigabits)
    return {
        f"CPU per dlrm request of {QUERY_SAMPLES} samples, 4 callers": costs,
        "TCP payload for the same request": traffic,
    }


async def mixed(options: argparse.Namespace) -> dict[str, list[Row]]:
    """Small requests arrive in an open loop. A closed one would stop sending during a stall."""
    model = dlrm(options.max_rows)
    small = model.requests(1)
    pool, large = itertools.cycle(small), model.requests(options.large)
    tallies: dict[tuple[str, str], Tally] = defaultdict(Tally)
    with serve(model, 2) as server:
        async with both_modes(server) as systems:
            cases = [Case("large", system, model, large, callers=1) for system in systems]
            for case in cases:
                await check(Case("small", case.system, model, small, callers=1))
                await check(case)
            for seed, case in itertools.product(range(options.rounds), cases):
                system, seconds = case.system, options.seconds
                neighbours: dict[str, contextlib.AbstractAsyncContextManager[None]] = {
                    "none": contextlib.nullcontext(),
                    "same client": _from_this_client(case),
                    "another process": _from_another_process(system, options.large, seconds),
                }
                for name, neighbour in neighbours.items():
                    async with neighbour:
                        await open_loop(
                            system.lookup,
                            pool,
                            tallies[system.name, name],
                            rate=SMALL_REQUESTS_PER_SECOND,
                            seconds=seconds,
                            seed=seed,
                            grace=TIMEOUT,
                        )
    table = []
    for (mode, name), tally in tallies.items():
        require_success(tally, mode)
        table.append(
            {"mode": mode, "large requests": name, "small": tally.answered} | latency(tally)
        )
    return {f"Latency of one sample while requests of {options.large:,} run back to back": table}


@contextlib.asynccontextmanager
async def _from_this_client(case: Case) -> AsyncIterator[None]:
    stop = asyncio.Event()

    async def keep_sending() -> None:
        pool = itertools.cycle(case.requests)
        while not stop.is_set():
            await case.system.lookup(next(pool))

    sender = asyncio.create_task(keep_sending())
    try:
        yield
    finally:
        stop.set()
        await sender


@contextlib.asynccontextmanager
async def _from_another_process(system: System, size: int, seconds: float) -> AsyncIterator[None]:
    flags = f"--batch-size {size} --callers 1 --warmup 0 --seconds {seconds + 0.2}"
    flags += f" --timeout {TIMEOUT}" + (" --direct" if system.name == "direct" else "")
    command = [sys.executable, "-m", "shardbag", "bench", system.server.address, *flags.split()]
    bench = await asyncio.create_subprocess_exec(
        *command, stdout=asyncio.subprocess.PIPE, stderr=asyncio.subprocess.STDOUT
    )
    try:
        assert bench.stdout
        first_line = await bench.stdout.readline()  # Its progress begins with its load.
        yield
        output = (first_line + (await bench.communicate())[0]).decode()
    finally:
        if bench.returncode is None:
            bench.kill()
    if output.split()[-2:] != ["errors", "0"]:
        raise BenchmarkError(f"the large requests failed:\n{output}")


async def cores(options: argparse.Namespace) -> dict[str, list[Row]]:
    """Long bags and small replies, so that the caller leaves the cores to the shard."""
    model = dlrm(options.max_rows)
    requests = model.requests(512, ids_per_bag=100)
    with serve(model, 1) as server:
        async with both_modes(server) as (_, direct):
            cases = [Case("long bags", direct, model, requests, callers) for callers in (1, 4)]
            measured = await alternate(cases, options.rounds, options.seconds)
    table = [
        {
            "callers": case.callers,
            "shard's busy cores": result.cpu_us["shards"] * result.requests_per_second / 1e6,
            "caller's busy cores": result.cpu_us["caller"] * result.requests_per_second / 1e6,
            "requests/s": result.requests_per_second,
            "p50 ms": result.p50_ms,
        }
        for case, result in zip(cases, map(median, measured), strict=True)
    ]
    return {"One shard, called directly with 512 samples of 100 ids a bag": table}


PARTS = {"tenfold": tenfold, "shards": shards, "mixed": mixed, "cores": cores}
PARTS |= {"wide": wide_model, "largest": largest_requests}


def main() -> None:
    flags = harness.parser(__doc__)
    count = harness.positive(int)
    shardings = ["table_wise", "row_wise"]
    flags.add_argument("--shards", nargs="+", type=count, default=[1, 2, 4, 8], help="to try")
    flags.add_argument(
        "--shardings", nargs="+", choices=shardings, default=shardings[:1], help="to try"
    )
    flags.add_argument("--large", type=count, default=4096, help="samples in a large request")
    harness.run_parts("scaling", flags, PARTS)


if __name__ == "__main__":
    main()
