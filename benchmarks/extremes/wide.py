"""A model with as many tables as Meta's dlrm_datasets: changing keys, small updates, and rest."""

import argparse
import asyncio
import tempfile
import time
from pathlib import Path

import numpy as np

import shardbag
from benchmarks.harness import Row
from benchmarks.model import Model
from benchmarks.processes import BenchmarkError, memory
from benchmarks.rounds import Case, alternate, at_most, in_pairs
from benchmarks.system import both_modes, open_client, serve
from shardbag.loadgen.workload import Arrays

TABLES, ROWS, DIMS = 856, 50, (4, 8, 16, 32)
# As many as a shard keeps of versions that nobody uses.
UPDATES = 64
IDLE_SHARDS, IDLE_SECONDS = 16, 15


class _WideModel(Model):
    def expected(self, request: Arrays) -> np.ndarray:
        """Bags have one id or none."""
        ids, columns = iter(request.values), []
        for key, length in zip(request.keys, request.lengths, strict=True):
            table = self.schema.by_name[key]
            row = self.stored_rows(table).view("<f4")[next(ids) if length else 0]
            columns.append(row * length)
        return np.hstack(columns)[None]


def _write(path: Path, **options: bool) -> _WideModel:
    random = np.random.default_rng(0)
    tables = {f"t{n}": random.random((ROWS, DIMS[n % 4]), np.float32) for n in range(TABLES)}
    shardbag.publish(path, tables, pooling="sum", **options)
    return _WideModel(path)


async def wide_model(options: argparse.Namespace) -> dict[str, list[Row]]:
    with tempfile.TemporaryDirectory() as folder:
        return {
            **await _changing_keys(_write(Path(folder, "keys")), options),
            "A one-row update of the wide model": [
                await _updates(_write(Path(folder, str(short)), short_updates=short), short)
                for short in (False, True)
            ],
            f"A direct client of {IDLE_SHARDS} shards, after {UPDATES} updates": [
                await _at_rest(_write(Path(folder, "idle"), short_updates=True))
            ],
        }


async def _changing_keys(model: Model, options: argparse.Namespace) -> dict[str, list[Row]]:
    random, empty, left_out = np.random.default_rng(1), [], []
    for _ in range(2000):
        is_sent = random.random(TABLES) > 0.1
        ids = random.integers(ROWS, size=is_sent.sum())
        keys = tuple(key for key, sent in zip(model.keys, is_sent, strict=True) if sent)
        empty.append(Arrays(model.keys, ids, is_sent.astype(np.int32), None))
        left_out.append(Arrays(keys, ids, np.ones(len(ids), np.int32), None))
    with serve(model, 2) as server:
        async with both_modes(server) as systems:
            loads = {"sent with empty bags": empty, "left out": left_out}
            cases = [Case(n, each, model, pool, 1) for each in systems for n, pool in loads.items()]
            measured = await alternate(cases, options.rounds, options.seconds)
    rows, ratios = in_pairs(cases, measured, "a tenth of the keys", goal=2)
    return {"One sample of the wide model": rows, "Keys left out, over empty bags": ratios}


async def _update(model: Model, client: shardbag.AsyncClient, count: int) -> int:
    for _ in range(count):
        update = {"t1": ([1], np.ones((1, DIMS[1])))}
        version = await asyncio.to_thread(shardbag.publish_update, model.path, update)
    async with asyncio.timeout(120):
        while (pooled := await client.lookup({"t1": [[1]]})).version < version:
            await asyncio.sleep(0.05)
    if not (pooled.values == 1).all():
        raise BenchmarkError("an update was not applied")
    return version


async def _updates(model: Model, is_short: bool) -> Row:
    with serve(model, 2) as server:
        server.wait_until_ready()
        shard = server.workers()[0].pid
        async with open_client(server) as client:
            await _update(model, client, 1)
            before = memory(shard)["private"]
            version = await _update(model, client, 4 * UPDATES)
            kept = (memory(shard)["private"] - before) / (4 * UPDATES) / 1024
    written = sum(file.stat().st_size for file in (model.path / str(version)).iterdir()) / 1024
    return {"short updates": str(is_short), "KiB written": written, "KiB kept": kept}


async def _at_rest(model: Model) -> Row:
    with serve(model, IDLE_SHARDS) as server:
        server.wait_until_ready()
        async with open_client(server, direct=True) as client:
            await _update(model, client, UPDATES)
            await asyncio.sleep(2)
            before = time.process_time()
            await asyncio.sleep(IDLE_SECONDS)
            used = 1000 * (time.process_time() - before) / IDLE_SECONDS
    return {"CPU ms a second": used} | at_most(used, 5)
