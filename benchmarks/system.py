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


@contextlib.asynccontextmanager
async def connect(
    server: Server, direct: bool = False, dtype: Literal["fp32", "fp16"] = "fp32"
) -> AsyncIterator[Lookup]:
    async with shardbag.AsyncClient(
        server.address, timeout=TIMEOUT, direct=direct, dtype=dtype
    ) as client:

        async def lookup(request: Arrays) -> NDArray[Any]:
            batch = shardbag.JaggedBatch(
                request.keys, values=request.values, lengths=request.lengths
            )
            return (await client.lookup(batch)).values

        yield lookup
