"""One large table from Parquet: importing it, holding it, and inserting into it."""

import argparse
import asyncio
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import shardbag
from benchmarks.harness import Row, say
from benchmarks.import_memory import memory as peak_memory
from benchmarks.keyed.model import keys_of
from benchmarks.model import Model
from benchmarks.processes import BenchmarkError, memory
from benchmarks.rounds import at_most
from benchmarks.system import open_client, serve
from shardbag.store.directory import ModelDirectory

DIM, ROWS_IN_GROUP = 16, 1_000_000
INSERTS, UPDATES = 10_000, 9
MIB = 2**20


def rows_of(ids: np.ndarray) -> np.ndarray:
    return (ids[:, None] % 1021 + np.arange(DIM)).astype(np.float32)


def write_parquet(path: Path, count: int) -> None:
    schema = pa.schema({"id": pa.int64(), "vector": pa.list_(pa.float32())})
    with pq.ParquetWriter(path, schema) as writer:
        for start in range(0, count, ROWS_IN_GROUP):
            ids = np.arange(start, min(start + ROWS_IN_GROUP, count))
            vectors = pa.FixedSizeListArray.from_arrays(rows_of(ids).ravel(), DIM)
            writer.write_table(pa.table([keys_of(ids), vectors], schema.names).cast(schema))


def measure_import(source: Path, model: Path) -> Row:
    command = [sys.executable, "-m", "shardbag", "import", source, model, "--pooling=sum"]
    started, peak = time.perf_counter(), 0
    with subprocess.Popen([*command, "--unknown=zeros"], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, peak_memory(process.pid, "VmHWM"))
            time.sleep(0.02)
    if process.returncode:
        raise BenchmarkError(f"the import failed with status {process.returncode}")
    return {"import s": time.perf_counter() - started, "import's peak MiB": peak / MIB}


async def measure_serving(path: Path, count: int) -> tuple[Row, list[float]]:
    """Every key is looked up first, so that the shards have touched all that they will."""
    with serve(Model(path), 2, "auto", local=False) as server:
        server.wait_until_ready()
        async with open_client(server, local=False) as client:

            async def has(ids: np.ndarray) -> bool:
                batch = shardbag.JaggedBatch(["item"], keys_of(ids), np.ones(len(ids), np.int32))
                pooled = await client.lookup(batch)
                if not pooled.unknown and not np.array_equal(pooled.values, rows_of(ids)):
                    raise BenchmarkError("a key has another's row")
                return not pooled.unknown

            for start in range(0, count, INSERTS):
                if not await has(np.arange(start, min(start + INSERTS, count))):
                    raise BenchmarkError("a key was lost")
            private = max(memory(worker.pid)["private"] for worker in server.workers())
            delays = []
            for update in range(UPDATES):
                await asyncio.sleep(update / UPDATES)  # At any point between two polls.
                ids = count + INSERTS * update + np.arange(INSERTS)
                started = time.perf_counter()
                shardbag.publish_update(path, {"item": (keys_of(ids), rows_of(ids))})
                while not await has(ids):
                    if time.perf_counter() - started > 30:
                        raise BenchmarkError("the inserts were never served")
                    await asyncio.sleep(0.01)
                delays.append(time.perf_counter() - started)
    return {"a shard's private MiB": private / MIB}, delays


async def size(options: argparse.Namespace) -> dict[str, list[Row]]:
    rows = []
    for count in (options.keys // 10, options.keys):
        say(f"Writing, importing and serving {count:,} keys")
        with tempfile.TemporaryDirectory() as folder:
            write_parquet(source := Path(folder, "item.parquet"), count)
            row = {"keys": count} | measure_import(source, model := Path(folder, "model"))
            manifest = ModelDirectory(model).newest()
            row["bytes beside a row"] = manifest.data.size / count - 4 * DIM
            held, delays = await measure_serving(model, count)
            row |= held | {"inserts, median s": statistics.median(delays), "slowest s": max(delays)}
            rows.append(row)
    small, large = rows
    private = "a shard's private MiB"
    goals = [
        ("bytes of a key, beside its row", large["bytes beside a row"], 12),
        (f"{private}, large over small", large[private] / small[private], 1.05),
        ("import's peak MiB", large["import's peak MiB"], 1024),
        ("import time, large over small", large["import s"] / small["import s"], 12),
        (f"seconds until {INSERTS:,} inserts are served, slowest", large["slowest s"], 1),
    ]
    return {
        f"One fp32 table of dim {DIM}, from Parquet, on two shards": rows,
        "Goals": [{"figure": name, "value": v} | at_most(v, goal) for name, v, goal in goals],
    }
