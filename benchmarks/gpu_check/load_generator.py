"""One process of closed-loop callers. It compares every answer, the timed ones too."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from itertools import cycle
from pathlib import Path
from threading import Barrier
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import uvloop

from benchmarks.gpu_check.part import Failed
from benchmarks.gpu_check.reference import require_equal
from shardbag import AsyncClient, JaggedBatch
from shardbag.loadgen.driver import closed_loop
from shardbag.loadgen.tally import Tally
from shardbag.loadgen.workload import Arrays
from shardbag.process.allocator import keep_freed_memory

CALLERS = 2
_TIMEOUT = 30.0


class Load(NamedTuple):
    mode: str
    address: str
    model: Path
    keys: tuple[str, ...]
    requests: Path
    """A folder with values.npy, lengths.npy and expected.npy, which have a row for each."""
    warmup: float
    seconds: float


def generate(load: Load, start: Barrier) -> Tally:
    """The generators are all timed from when the last has warmed up."""
    keep_freed_memory()
    try:
        return uvloop.run(_generate(load, start))
    except BaseException as error:
        start.abort()
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        raise error from None


async def _generate(load: Load, start: Barrier) -> Tally:
    values, lengths = (np.load(load.requests / f"{name}.npy") for name in ("values", "lengths"))
    expected = np.asarray(np.load(load.requests / "expected.npy", mmap_mode="r"))
    turns = cycle(range(len(values)))
    async with _connect(load) as lookup:

        async def send(at: int) -> None:
            answer = await lookup(Arrays(load.keys, values[at], lengths[at], None))
            require_equal(answer, expected[at], f"a {load.mode} answer")

        async def drive(seconds: float) -> Tally:
            tally = Tally()
            await closed_loop(send, turns, tally, callers=CALLERS, seconds=seconds, grace=_TIMEOUT)
            if tally.errors:
                raise Failed(f"{load.mode} lookups failed: {tally.first_messages}")
            return tally

        await drive(load.warmup)
        await asyncio.to_thread(start.wait)
        return await drive(load.seconds)


@asynccontextmanager
async def _connect(load: Load) -> AsyncIterator[Callable[[Arrays], Awaitable[np.ndarray]]]:
    if load.mode == "single":
        # Imported here, since they need psutil.
        from benchmarks.model import Model
        from benchmarks.peers import front

        async with front.connect(SimpleNamespace(address=load.address), Model(load.model)) as call:
            yield call
        return
    direct, local_bytes = load.mode != "routed", None if load.mode == "direct-local" else 0
    async with AsyncClient(
        load.address, _TIMEOUT, direct=direct, local_bytes=local_bytes
    ) as client:

        async def lookup(request: Arrays) -> np.ndarray:
            batch = JaggedBatch(request.keys, values=request.values, lengths=request.lengths)
            return (await client.lookup(batch)).values

        yield lookup
