"""The one interface through which everything is measured, and shardbag behind it."""

import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Literal

import shardbag
from benchmarks.model import Answer, Model
from benchmarks.processes import Server, launch
from shardbag.loadgen.workload import Arrays

# From NumPy ids and lengths to NumPy results. All of it is timed.
Lookup = Callable[[Arrays], Awaitable[Answer]]

TIMEOUT = 30.0
# Local tables arrive in the background, and only under load.
LOCAL_WARMUP = 2.0
MODES = ("routed", "direct")


@dataclass(frozen=True)
class System:
    name: str
    server: Server
    lookup: Lookup
    warmup: float = 0.0
    """The seconds of load after which it is in its steady state."""

    def pids(self) -> dict[str, list[int]]:
        """A peer's front counts as its router, and its workers as its shards."""
        return {
            "caller": [os.getpid()],
            "router": [self.server.process.pid],
            "shards": [worker.pid for worker in self.server.workers()],
        }


@dataclass(frozen=True)
class InProcess:
    """No service: the caller holds the model."""

    name: str
    lookup: Lookup
    warmup: float = 0.0

    def pids(self) -> dict[str, list[int]]:
        return {"caller": [os.getpid()], "router": [], "shards": []}


def serve(
    model: Model, shards: int, sharding: str = "table_wise", *, local: bool = True
) -> contextlib.AbstractContextManager[Server]:
    options = ("--shards", shards, "--sharding", sharding, "--device", "cpu")
    return launch(
        "shardbag", "serve", model.path, *options, *(() if local else ("--local-bytes", 0))
    )


def batch_of(request: Arrays) -> shardbag.JaggedBatch:
    return shardbag.JaggedBatch(request.keys, values=request.values, lengths=request.lengths)


def open_client(
    server: Server,
    direct: bool = False,
    dtype: Literal["fp32", "fp16"] = "fp32",
    *,
    local: bool = True,
) -> shardbag.AsyncClient:
    return shardbag.AsyncClient(
        server.address,
        timeout=TIMEOUT,
        direct=direct,
        dtype=dtype,
        local_bytes=None if local else 0,
    )


@contextlib.asynccontextmanager
async def connect(
    server: Server,
    direct: bool = False,
    dtype: Literal["fp32", "fp16"] = "fp32",
    *,
    local: bool = True,
) -> AsyncIterator[Lookup]:
    async with open_client(server, direct, dtype, local=local) as client:

        async def lookup(request: Arrays) -> Answer:
            result = await client.lookup(batch_of(request))
            if result.sequences:
                return [result.sequences[key].values for key in request.keys]
            return result.values

        yield lookup


@contextlib.asynccontextmanager
async def both_modes(server: Server, *, local: bool = True) -> AsyncIterator[list[System]]:
    server.wait_until_ready()
    warmup = LOCAL_WARMUP if local else 0.0
    async with (
        connect(server, local=local) as routed,
        connect(server, direct=True, local=local) as direct,
    ):
        yield [System("routed", server, routed, warmup), System("direct", server, direct, warmup)]
