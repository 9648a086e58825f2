"""Decides where work runs: small calls on the event loop, and the rest on threads."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import numpy as np

from shardbag.base.context import CallContext
from shardbag.base.errors import DeadlineExceeded
from shardbag.transport.frames import raw_bytes
from shardbag.transport.outbox import ReplyBody, reply_in_frames, runs_of
from shardbag_shards.kernels.interface import Job
from shardbag_shards.server import chunks as cutting
from shardbag_shards.server.cores import usable_cores
from shardbag_shards.server.keys import FoundKeys
from shardbag_shards.server.validation import CheckedJob
from shardbag_shards.versions.loaded_version import LoadedVersion

T = TypeVar("T")

# Up to here, pooling takes a few milliseconds, and cutting it up for threads would add a tenth.
INLINE_BYTES = 8 * 2**20


class Workers:
    """Pools checked jobs. The reply's bytes are the same wherever they run, and however cut."""

    def __init__(self, threads: int | None, on_kernel_time: Callable[[float], None]) -> None:
        # With two at least, one chunk's copies to and from a GPU overlap with another's kernel.
        self._threads = threads or max(2, usable_cores())
        self._executor = ThreadPoolExecutor(self._threads, "pool")
        self._on_kernel_time = on_kernel_time

    def is_small(self, loaded: LoadedVersion, work: Sequence[CheckedJob], lookups: int) -> bool:
        """Whether to `pool_now`, on the event loop. That must never wait for a GPU."""
        # Lookups batched into one call would have held the loop this long if sent separately.
        limit, pooler = INLINE_BYTES * (2 if lookups > 1 else 1), loaded.pooler
        is_quick = not pooler.uses_gpu and pooler.kernel == "fbgemm"
        return is_quick and sum([item.work_bytes for item in work]) <= limit

    def pool_now(
        self,
        loaded: LoadedVersion,
        work: Sequence[CheckedJob],
        deadline: float,
        reply: memoryview | None = None,
    ) -> list[memoryview]:
        """The blocks of the reply, in order. Given the `reply`'s memory, it puts them there."""
        assert not loaded.pooler.uses_gpu  # Its rows would not have been checked yet.
        jobs = [item.job for item in work]
        if reply is None:
            return self._run(loaded, jobs, deadline)
        ends = accumulate([item.result_bytes for item in work], initial=0)
        return self._run(loaded, jobs, deadline, [reply[a:b] for a, b in pairwise(ends)])

    def run(self, work: Callable[..., T], *arguments: Any) -> Awaitable[T]:
        """Work that would hold up the event loop."""
        return asyncio.get_running_loop().run_in_executor(self._executor, work, *arguments)

    async def pool(
        self, loaded: LoadedVersion, found: FoundKeys, context: CallContext, call_id: int
    ) -> ReplyBody:
        """From the threads. A GPU copies its blocks straight into the frames that are sent."""
        chunks = [chunk for item in found.work for chunk in cutting.cut(item, loaded)]
        reply = ReplyBody(found.response)
        if (allocate := loaded.pooler.allocate) is not None:
            sizes = [chunk.block_bytes(loaded) for chunk in chunks]
            reply = reply_in_frames(call_id, found.response, sizes, allocate)
        blocks, stages = [memoryview(b"")] * len(chunks), context.stage_seconds

        def run(turn: slice) -> None:
            waited = time.monotonic() - context.started - stages.get("validate", 0)
            stages.setdefault("queue", waited)
            jobs = [chunk.job(loaded) for chunk in chunks[turn]]
            blocks[turn] = self._run(loaded, jobs, context.deadline, reply.data[turn])

        await self._spread(run, runs_of([chunk.cost for chunk in chunks], cutting.CHUNK_BYTES))
        return reply._replace(data=blocks)

    async def _spread(self, run: Callable[[slice], None], turns: list[slice]) -> None:
        """Queues one turn for each thread at a time, so that other requests get theirs."""
        waiting = iter(turns)

        async def feed() -> None:
            for turn in waiting:
                await self.run(run, turn)

        count = min(self._threads, len(turns))
        await (feed() if count == 1 else asyncio.gather(*(feed() for _ in range(count))))

    def _run(
        self,
        loaded: LoadedVersion,
        jobs: Sequence[Job],
        deadline: float,
        into: Sequence[memoryview] = (),
    ) -> list[memoryview]:
        started = time.monotonic()
        if started >= deadline:
            raise DeadlineExceeded("the deadline passed before the shard could pool the request")
        blocks = loaded.locator.pool([_without_empty_bags(job) for job in jobs], into)
        self._on_kernel_time(time.monotonic() - started)
        return list(map(raw_bytes, blocks))


def _without_empty_bags(job: Job) -> Job:
    """With one piece, the bags that have an id are the sparse block, and the rest need no sum."""
    bags = job.bags
    if not bags.sparse or len(bags.pieces) > 1 or not len(bags.ids):
        return job
    has_ids = bags.lengths.nonzero()[0]
    offsets = np.append(job.offsets[has_ids], job.offsets[-1])
    return Job(bags._replace(lengths=bags.lengths[has_ids], sparse=False), offsets)
