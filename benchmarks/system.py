"""The one interface through which everything is measured, and shardbag behind it."""

import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal

from numpy.typing import NDArray

import shardbag
from benchmarks.model import Model
from benchmarks.processes import Server, launch
from shardbag.loadgen.workload import Arrays

# From NumPy ids and lengths to a NumPy [batch, sum of dims] array. All of it is timed.
Lookup = Callable[[Arrays], Awaitable[NDArray[Any]]]

TIMEOUT = 30.0
MODES = ("routed", "direct")


@dataclass(frozen=True)
class System:
    name: str
    server: Server
    lookup: Lookup

    def pids(self) -> dict[str, list[int]]:
        """A peer's front counts as its router, and its workers as its shards."""
        return {
            "caller": [os.getpid()],
            "router": [self.server.process.pid],
            "shards": [worker.pid for worker in self.server.workers()],
        }


def serve(
    model: Model, shards: int, sharding: str = "table_wise"
) -> contextlib.AbstractContextManager[Server]:
    options = ("--shards", shards, "--sharding", sharding, "--device", "cpu")
    return launch("shardbag", "serve", model.path, *options)


def batch_of(request: Arrays) -> shardbag.JaggedBatch:
    return shardbag.JaggedBatch(request.keys, values=request.values, lengths=request.lengths)


def open_client(
    server: Server, direct: bool = False, dtype: Literal["fp32", "fp16"] = "fp32"
) -> shardbag.AsyncClient:
    return shardbag.AsyncClient(server.address, timeout=TIMEOUT, direct=direct, dtype=dtype)


@contextlib.asynccontextmanager
async def connect(
    server: Server, direct: bool = False, dtype: Literal["fp32", "fp16"] = "fp32"
) -> AsyncIterator[Lookup]:
    async with open_client(server, direct, dtype) as client:

        async def lookup(request: Arrays) -> NDArray[Any]:
            return (await client.lookup(batch_of(request))).values

        yield lookup


@contextlib.asynccontextmanager
async def both_modes(server: Server) -> AsyncIterator[list[System]]:
    server.wait_until_ready()
    async with connect(server) as routed, connect(server, direct=True) as direct:
        yield [System("routed", server, routed), System("direct", server, direct)]
