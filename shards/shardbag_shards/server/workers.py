"""Decides where work runs: small calls on the event loop, large ones on every core."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise, zip_longest
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import DeadlineExceeded
from shardbag.base.jagged import offsets_of, take_runs
from shardbag.transport.frames import raw_bytes
from shardbag_shards.kernels.interface import Job
from shardbag_shards.server.cores import usable_cores
from shardbag_shards.server.stored_rows import gather_block
from shardbag_shards.server.validation import CheckedJob
from shardbag_shards.versions.loaded_version import LoadedVersion

T = TypeVar("T")

# Up to here, pooling takes a few milliseconds, and cutting it up for threads would add a tenth.
INLINE_BYTES = 8 * 2**20
CHUNK_BYTES = 4 * 2**20


class _Chunk(NamedTuple):
    """Some samples of one job. Results are sample-major, so those of chunks simply join."""

    job: Job
    start: int
    stop: int


class Workers:
    """Pools checked jobs. The reply's bytes are the same wherever they run, and however cut."""

    def __init__(self, threads: int | None, on_kernel_time: Callable[[float], None]) -> None:
        # With two at least, one batch's copies to and from a GPU overlap with another's kernel.
        self._threads = threads or max(2, usable_cores())
        self._executor = ThreadPoolExecutor(self._threads, "pool")
        self._on_kernel_time = on_kernel_time

    def is_small(self, loaded: LoadedVersion, work: Sequence[CheckedJob], lookups: int) -> bool:
        """Whether to `pool_now`, on the event loop."""
        # Lookups batched into one call would have held the loop this long if sent separately.
        limit = INLINE_BYTES * (2 if lookups > 1 else 1)
        return _is_cpu_fbgemm(loaded) and sum([item.work_bytes for item in work]) <= limit

    def pool_now(
        self,
        loaded: LoadedVersion,
        work: Sequence[CheckedJob],
        deadline: float,
        reply: memoryview | None = None,
    ) -> list[memoryview]:
        """The blocks of the reply, in order. Given the `reply`'s memory, it puts them there."""
        jobs = [item.job for item in work]
        if reply is None:
            return self._run(loaded, jobs, deadline)
        ends = accumulate([item.result_bytes for item in work], initial=0)
        places = [reply[start:stop] for start, stop in pairwise(ends)]
        for job, block, place in zip(
            jobs, self._run(loaded, jobs, deadline, places), places, strict=True
        ):
            if not job.bags.stored:  # FBGEMM allocates its own result.
                place[:] = block
        return places

    async def run(self, work: Callable[..., T], *arguments: Any) -> T:
        """Other work that would hold up the event loop."""
        return await asyncio.get_running_loop().run_in_executor(self._executor, work, *arguments)

    async def pool(
        self, loaded: LoadedVersion, work: Sequence[CheckedJob], deadline: float
    ) -> list[memoryview]:
        """The blocks of the reply, in order, from the threads."""
        if _is_cpu_fbgemm(loaded):
            return await self._spread(loaded, [c for item in work for c in _cut(item)], deadline)
        return await self.run(self._run, loaded, [item.job for item in work], deadline)

    async def _spread(
        self, loaded: LoadedVersion, chunks: list[_Chunk], deadline: float
    ) -> list[memoryview]:
        """Queues one chunk for each thread at a time, so that other requests get their turn."""
        loop, waiting = asyncio.get_running_loop(), enumerate(chunks)
        blocks = [memoryview(b"")] * len(chunks)

        def run(chunk: _Chunk) -> memoryview:
            return self._run(loaded, [_samples_of(chunk)], deadline)[0]

        async def feed() -> None:
            for position, chunk in waiting:
                blocks[position] = await loop.run_in_executor(self._executor, run, chunk)

        await asyncio.gather(*(feed() for _ in range(min(self._threads, len(chunks)))))
        return blocks

    def _run(
        self,
        loaded: LoadedVersion,
        jobs: Sequence[Job],
        deadline: float,
        into: Sequence[memoryview] = (),
    ) -> list[memoryview]:
        """The one way to the rows: they become places, and what is there is summed or gathered."""
        started = time.monotonic()
        if started >= deadline:
            raise DeadlineExceeded("the deadline passed before the shard could pool the request")
        jobs = loaded.locator.places_of([_without_empty_bags(job) for job in jobs])
        sums = iter(loaded.pooler.pool([job for job in jobs if not job.bags.stored]))
        blocks = [
            gather_block(loaded, job, place)
            if job.bags.stored
            else raw_bytes(_block(job, next(sums)))
            for job, place in zip_longest(jobs, into)
        ]
        self._on_kernel_time(time.monotonic() - started)
        return blocks


def _is_cpu_fbgemm(loaded: LoadedVersion) -> bool:
    """Only this pooler is quick enough for the event loop, and gains from more cores."""
    return loaded.pooler.device == "cpu" and loaded.pooler.kernel == "fbgemm"


def _without_empty_bags(job: Job) -> Job:
    """With one piece, the bags that have an id are the sparse block, and the rest need no sum."""
    bags = job.bags
    if not bags.sparse or len(bags.pieces) > 1 or not len(bags.ids):
        return job
    has_ids = bags.lengths.nonzero()[0]
    offsets = np.append(job.offsets[has_ids], job.offsets[-1])
    return Job(bags._replace(lengths=bags.lengths[has_ids], sparse=False), offsets)


def _block(job: Job, sums: NDArray[Any]) -> NDArray[Any]:
    """A job's part of the reply: all of its sums, or if sparse those of bags with an id."""
    if not job.bags.sparse:
        return sums
    lengths = job.bags.lengths
    has_ids = lengths.reshape(len(job.bags.pieces), -1).T.ravel().nonzero()[0]
    return sums.reshape(len(lengths), -1).take(has_ids, axis=0)


def _cut(item: CheckedJob) -> list[_Chunk]:
    """Chunks of about CHUNK_BYTES of work each, and of one sample at least."""
    size = item.job.bags.batch_size
    count = min(size, -(-item.work_bytes // CHUNK_BYTES))
    cuts = [size * part // count for part in range(count + 1)]
    return [_Chunk(item.job, start, stop) for start, stop in pairwise(cuts)]


def _samples_of(chunk: _Chunk) -> Job:
    (bags, offsets), start, stop = chunk
    size = bags.batch_size
    if stop - start == size:
        return chunk.job
    first_bags = np.arange(len(bags.pieces)) * size
    starts = offsets[first_bags + start]
    counts = offsets[first_bags + stop] - starts
    lengths = bags.lengths.reshape(-1, size)[:, start:stop].ravel()
    part = bags._replace(
        lengths=lengths,
        ids=take_runs(bags.ids, starts, counts),
        weights=None if bags.weights is None else take_runs(bags.weights, starts, counts),
    )
    return Job(part, offsets_of(lengths).astype(np.int32))
