"""Requests at and past the limits: what they take of a router, and what small lookups notice."""

import argparse
import asyncio
import itertools
import re
import tempfile
import urllib.error
import urllib.request
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import shardbag
from benchmarks.harness import Row
from benchmarks.processes import HOST, BenchmarkError, Server, cpu_seconds, launch, memory
from benchmarks.rounds import latency, require_success
from benchmarks.system import TIMEOUT, open_client
from shardbag.loadgen.driver import open_loop
from shardbag.loadgen.tally import Tally

ROWS, IDS = 100_000, 16_000_000
DIMS = {"sequence": 4, "pooled": 16}


def _rows(name: str) -> np.ndarray:
    return np.random.default_rng(0).integers(99, size=(ROWS, DIMS[name])).astype(np.float32)


def _send_ids(address: str, name: str) -> None:
    ids = np.random.default_rng(1).integers(ROWS, size=IDS, dtype=np.int32)
    batch = shardbag.JaggedBatch([name], ids, [IDS] if name == "sequence" else [250] * (IDS // 250))
    with shardbag.Client(address, TIMEOUT, local_bytes=0) as client:
        pooled = client.lookup(batch)
    last = _rows(name)[ids[-250:]]
    served = pooled.sequences[name].values[-250:].sum(0) if pooled.sequences else pooled.values[-1]
    if not np.array_equal(served, last.sum(axis=0)):
        raise BenchmarkError(f"the {name} request got a wrong answer")


def _send_json(port: int) -> None:
    body = b'{"features":{"pooled":[' + b"[1]," * (2**22 - 8) + b"[1]]}}"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        opener.open(f"http://{HOST}:{port}/v1/lookup", body, TIMEOUT)
    except urllib.error.HTTPError as error:
        if b"--max-batch-size" in error.read():
            return
    raise BenchmarkError("a batch past the limit was not refused")


async def largest_requests(_: argparse.Namespace) -> dict[str, list[Row]]:
    table = []
    with (
        tempfile.TemporaryDirectory() as path,
        ProcessPoolExecutor(1, get_context("spawn")) as pool,
    ):
        pooling = {"sequence": "none", "pooled": "sum"}
        shardbag.publish(path, {name: _rows(name) for name in DIMS}, pooling=pooling)
        await asyncio.wrap_future(pool.submit(_rows, "pooled"))  # Its start is not to be measured.
        for name in (*DIMS, "JSON"):
            with launch("shardbag", "serve", path, "--shards=2", "--sharding=row_wise") as server:
                server.wait_until_ready()
                call = (_send_ids, server.address, name)
                call = (_send_json, server.http_port) if name == "JSON" else call
                table.append({"request": name} | await _beside(server, pool, call))
    return {"16 million ids on two row-wise shards, and 16 MiB of JSON past a limit": table}


async def _beside(server: Server, pool: ProcessPoolExecutor, call: tuple) -> Row:
    pid, tally, counted = server.process.pid, Tally(), 0.0
    async with open_client(server, local=False) as client:
        await client.lookup(small := {"pooled": [[1]]})
        resident, cpu = memory(pid)["resident"], cpu_seconds([pid])
        large = pool.submit(*call)
        while not large.done():
            await open_loop(client.lookup, itertools.repeat(small), tally, rate=100, seconds=0.2)
            counted = max(counted, await asyncio.to_thread(server.metric, "shardbag_queued_bytes"))
        large.result()
    require_success(tally, "a small lookup")
    peak = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    assert peak
    return {
        "router's CPU s": cpu_seconds([pid]) - cpu,
        "it grew, MiB": (1024 * int(peak[1]) - resident) / 2**20,
        "it counted, MiB": counted / 2**20,
    } | {f"small {name}": value for name, value in latency(tally).items()}
