"""A changing dlrm model: how soon an update shows, what a chain costs, and p99 during a swap."""

import argparse
import asyncio
import contextlib
import functools
import itertools
import os
import random
import shutil
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter

import numpy as np

from benchmarks import harness
from benchmarks.harness import Row
from benchmarks.model import CACHE, Model, dlrm
from benchmarks.processes import BenchmarkError
from benchmarks.rounds import (
    Case,
    alternate,
    at_most,
    check,
    in_pairs,
    latency,
    median,
    require_success,
)
from benchmarks.system import TIMEOUT, System, batch_of, both_modes, open_client, serve
from shardbag import AsyncClient
from shardbag.loadgen.driver import open_loop
from shardbag.loadgen.shapes import DLRM, Shape
from shardbag.loadgen.tally import Tally
from shardbag.loadgen.workload import Arrays
from shardbag.store.arrays.update import publish_update
from shardbag.store.directory import ModelDirectory
from shardbag.store.packing import chunk_ranges, pack_rows

UPDATE_ROWS = 10_000
BATCH_SIZE, CALLERS, RANKING_BATCH_SIZE = 32, 8, 256
VISIBLE_GOAL_SECONDS, CHAIN_GOAL, SWAP_GOAL = 1.0, 1.2, 2.0
POLL_SECONDS, PATIENCE_SECONDS = 0.01, 60.0


@contextlib.contextmanager
def _copy_of(model: Model) -> Iterator[Model]:
    """Versions never change, so links will do. The cached model must get no new version."""
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        yield Model(shutil.copytree(model.path, Path(folder, "model"), copy_function=os.link))


async def _until_served(client: AsyncClient, probe: Arrays, version: int) -> float:
    """The seconds until a lookup is answered from this version."""
    start = perf_counter()
    while (await client.lookup(batch_of(probe))).version < version:
        if perf_counter() - start > PATIENCE_SECONDS:
            raise BenchmarkError(f"version {version} was not served in {PATIENCE_SECONDS:g} s")
        await asyncio.sleep(POLL_SECONDS)
    return perf_counter() - start


def _update(model: Model, rng: np.random.Generator) -> tuple[int, float]:
    """Change rows drawn evenly from the whole model. Returns the version, and the call's time."""
    tables = model.schema.tables
    ends = np.cumsum([table.num_embeddings for table in tables])
    chosen = rng.choice(ends[-1], min(UPDATE_ROWS, ends[-1]), replace=False)
    changes = {}
    for table, end in zip(tables, ends, strict=True):
        ids = chosen - (end - table.num_embeddings)
        if len(ids := ids[(ids >= 0) & (ids < table.num_embeddings)]):
            rows = rng.random((len(ids), table.embedding_dim), np.float32) - np.float32(0.5)
            changes[table.name] = (ids, rows)
            # Only this process sees the write, and from now on it expects these rows.
            model.stored_rows(table)[ids] = pack_rows(rows, table.dtype)
    start = perf_counter()
    return publish_update(model.path, changes), perf_counter() - start


async def _publish_chain(routed: System, model: Model, options: argparse.Namespace) -> list[Row]:
    """Publish every update. Some, evenly spaced and the last among them, are timed."""
    rng, probe = np.random.default_rng(0), model.requests(1)[0]
    timed = {options.updates - i * options.updates // options.rounds for i in range(options.rounds)}
    calls, delays = [], []
    version = 1
    async with open_client(routed.server) as client:
        for number in range(1, options.updates + 1):
            if number in timed:
                await _until_served(client, probe, version)
                await asyncio.sleep(rng.random())  # Out of step with the shards' polling.
            version, seconds = _update(model, rng)
            calls.append(seconds)
            if number in timed:
                delays.append(await _until_served(client, probe, version))
    row = {
        "updates timed": len(delays),
        "publish_update s": statistics.median(calls),
        "then visible, median s": statistics.median(delays),
        "slowest s": max(delays),
    }
    return [row | at_most(max(delays), VISIBLE_GOAL_SECONDS)]


async def chain(options: argparse.Namespace) -> dict[str, list[Row]]:
    """Two servers take turns: one gets the updates while it runs, and the other gets none."""
    before = dlrm(options.max_rows)
    requests = before.requests(BATCH_SIZE)
    with _copy_of(before) as after, serve(before, 2) as still, serve(after, 2) as changing:
        async with both_modes(still) as on_before, both_modes(changing) as on_after:
            visible = await _publish_chain(on_after[0], after, options)
            cases = [
                Case(load, system, model, requests, CALLERS)
                for pair in zip(on_before, on_after, strict=True)
                for load, system, model in zip(
                    ("before", "after"), pair, (before, after), strict=True
                )
            ]
            # A direct client may learn of the last version a moment after the router.
            await asyncio.sleep(2)
            measured = await alternate(cases, options.rounds, options.seconds)
    rows, ratios = in_pairs(cases, measured, "when", CHAIN_GOAL)
    return {
        f"An update of {UPDATE_ROWS:,} rows, on two shards": visible,
        f"Lookups ({BATCH_SIZE} x {CALLERS}) before and after {options.updates} updates": rows,
        "CPU after the updates, over that before": ratios,
    }


async def large_table(options: argparse.Namespace) -> dict[str, list[Row]]:
    """At this size the map of updated rows is far larger than any cache. Only the shard counts."""
    shape = Shape((options.table_rows,), (sum(DLRM.ids_per_bag),), DLRM.dim)
    before = Model.of(shape, CACHE / f"table-{options.table_rows}")
    requests, rng = before.requests(RANKING_BATCH_SIZE), np.random.default_rng(0)
    with _copy_of(before) as after:
        for _ in range(options.updates):
            _update(after, rng)
        with serve(before, 1, local=False) as still, serve(after, 1, local=False) as changed:
            async with (
                both_modes(still, local=False) as old,
                both_modes(changed, local=False) as new,
            ):
                cases = [
                    Case("before", old[1], before, requests, 1),
                    Case("after", new[1], after, requests, 1),
                ]
                measured = await alternate(cases, options.rounds, options.seconds)
    shard_us = [[each.cpu_us["shards"] for each in rounds] for rounds in measured]
    ratio = statistics.median(b / a for a, b in zip(*shard_us, strict=True))
    row = dict(zip(("before, µs", "after, µs"), map(statistics.median, shard_us), strict=True))
    title = f"A shard's CPU for a ranking batch on a table of {options.table_rows:,} rows"
    return {
        f"{title}, and {options.updates} updates": [
            row | {"ratio": ratio} | at_most(ratio, CHAIN_GOAL)
        ]
    }


def _stage_version(staging: Model) -> int:
    """A full version with the same rows in a new file, which shards load like any other."""
    manifest = ModelDirectory(staging.path).publish(
        staging.schema,
        lambda table: (staging.stored_rows(table)[a:b] for a, b in chunk_ranges(table)),
    )
    return manifest.version


def _release(version: int, staging: Model, served: Model) -> None:
    folder = served.path.with_name("arriving")
    shutil.copytree(staging.path / str(version), folder, copy_function=os.link)
    folder.rename(served.path / str(version))


async def swaps(options: argparse.Namespace) -> dict[str, list[Row]]:
    """Versions are written between rounds, since a trainer does not share the servers' cores.

    A swap lasts from the version's arrival until one round after its first answer. A steady spell
    of the same length, with the same arrivals, follows it.
    """
    model = dlrm(options.max_rows)
    requests, probe = model.requests(BATCH_SIZE), model.requests(1)[0]
    during, steady, delays = Tally(), Tally(), []
    with _copy_of(model) as staging, _copy_of(model) as served, serve(served, 2) as server:
        async with both_modes(server) as (routed, _), open_client(server) as client:
            case = Case("medium", routed, model, requests, CALLERS)
            [full] = await alternate([case], options.rounds, options.seconds)
            rate = median(full).requests_per_second / 2
            pool = itertools.cycle(requests)
            for seed in range(options.rounds):
                harness.say(f"Swap {seed + 1} of {options.rounds}")
                load = functools.partial(
                    open_loop, routed.lookup, pool, rate=rate, seed=seed, grace=TIMEOUT
                )
                version = _stage_version(staging)
                await load(Tally(), seconds=options.seconds * random.Random(seed).random())
                start = perf_counter()
                _release(version, staging, served)
                running = asyncio.create_task(load(during, seconds=2 * PATIENCE_SECONDS))
                try:
                    delays.append(await _until_served(client, probe, version))
                    await asyncio.sleep(options.seconds)
                finally:
                    running.cancel()
                    with contextlib.suppress(asyncio.CancelledError):
                        await running
                await load(steady, seconds=perf_counter() - start)
            await check(case)
    tallies = {"steady": steady, "swapping": during}
    for name, tally in tallies.items():
        require_success(tally, name)
    ratio = latency(during)["p99 ms"] / latency(steady)["p99 ms"]
    summary = {"swaps": len(delays), "served after, median s": statistics.median(delays)}
    return {
        f"Routed requests of {BATCH_SIZE} samples at half load, {rate:,.0f} a second": [
            {"state": name, "answered": tally.answered} | latency(tally)
            for name, tally in tallies.items()
        ],
        "p99 during swaps, over the steady p99": [
            summary | {"ratio": ratio} | at_most(ratio, SWAP_GOAL)
        ],
    }


def main() -> None:
    flags = harness.parser(__doc__)
    flags.add_argument("--updates", type=harness.positive(int), default=100, help="in the chain")
    flags.add_argument(
        "--table-rows", type=harness.positive(int), default=40_000_000, help="of the large table"
    )
    parts = {"chain": chain, "large-table": large_table, "swaps": swaps}
    harness.run_parts("updates", flags, parts)


if __name__ == "__main__":
    main()
