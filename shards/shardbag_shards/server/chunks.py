"""Cuts a large call's jobs by sample. Blocks are sample-major, so those of chunks simply join."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardbag import native
from shardbag.base.errors import InvalidRequest
from shardbag_shards.kernels.interface import Job
from shardbag_shards.kernels.jobs import RowOutsidePiece, part_of
from shardbag_shards.server.validation import CheckedJob
from shardbag_shards.versions.loaded_version import LoadedVersion

CHUNK_BYTES = 4 * 2**20


class Chunk(NamedTuple):
    """Some samples of one job."""

    item: CheckedJob
    samples: range
    cost: int
    """About how many bytes the host reads and writes for it, or sends to a GPU and gets back."""

    def job(self, loaded: LoadedVersion) -> Job:
        """For a GPU this is the one pass over the ids: it checks them, into pinned memory."""
        job, allocate, limits = self.item.job, loaded.pooler.allocate, self.item.limits
        if allocate is None and limits is None and len(self.samples) == job.bags.batch_size:
            return job
        try:
            return part_of(job, self.samples, allocate or native.ByteBuffer, limits=limits)
        except RowOutsidePiece:
            bags, locator = job.bags, loaded.locator
            locator.rows_of(bags, locator.select(bags.pieces), job.offsets[:: bags.batch_size])
            raise InvalidRequest("a row is outside its piece") from None  # `rows_of` names it.

    def block_bytes(self, loaded: LoadedVersion) -> int:
        bags, samples = self.item.job.bags, self.samples
        if not (bags.sparse or bags.stored):
            return self.item.result_bytes // bags.batch_size * len(samples)
        piece = loaded.pooler.pieces[bags.pieces[0]]
        lengths = bags.lengths.reshape(len(bags.pieces), -1)[:, samples.start : samples.stop]
        return int(np.count_nonzero(lengths)) * (piece.row_bytes if bags.stored else 4 * piece.dim)


def cut(item: CheckedJob, loaded: LoadedVersion) -> list[Chunk]:
    """Chunks that cost about CHUNK_BYTES each, and have one sample at least."""
    bags, on_gpu = item.job.bags, loaded.pooler.on_gpu
    size, cost = bags.batch_size, item.work_bytes
    if on_gpu.issuperset(bags.pieces):
        cost = item.result_bytes + bags.ids.nbytes
    elif on_gpu:
        on_host = np.diff(item.job.offsets[::size])[[at not in on_gpu for at in bags.pieces]]
        read = (cost - item.result_bytes) * int(on_host.sum()) // max(len(bags.ids), 1)
        cost = item.result_bytes + bags.ids.nbytes + read
    count = min(size, -(-cost // CHUNK_BYTES)) or 1
    cuts = [size * part // count for part in range(count + 1)]
    return [Chunk(item, range(start, stop), cost // count) for start, stop in pairwise(cuts)]
