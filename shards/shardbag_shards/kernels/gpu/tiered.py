"""A pooler for `--gpu-memory`: the host can pool every piece, and the GPU has a copy of some."""

import logging
import threading
from collections.abc import Callable, Sequence, Set
from itertools import accumulate, zip_longest
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import InvalidModel, Overloaded
from shardbag.planner.gpu import PieceLoad
from shardbag_shards.kernels.gpu.device import Gpu
from shardbag_shards.kernels.interface import Job, Places, Pooler, StoredPiece, Use
from shardbag_shards.kernels.jobs import bags_with_ids, part_of
from shardbag_shards.kernels.spare_rows import LEAST_GPU_BYTES, SpareRows

log = logging.getLogger(__name__)

_ROWS_AT_ONCE = 2**16


class _GpuCopy(NamedTuple):
    """It is replaced and never changed, so a call that has one needs no lock."""

    pooler: Pooler
    positions: dict[int, int]
    """For each piece that it may pool, that piece's position in it."""

    def renumbered(self, job: Job) -> Job:
        pieces = tuple(self.positions[piece] for piece in job.bags.pieces)
        return Job(job.bags._replace(pieces=pieces), job.offsets)


class TieredPooler(Pooler):
    """A row has the same place on both sides, so pieces may come and go while it serves."""

    def __init__(
        self,
        host: Pooler,
        gpu: Gpu,
        stored: Sequence[StoredPiece],
        spare_rows: SpareRows,
        upload: Callable[[Sequence[StoredPiece]], Pooler],
    ) -> None:
        """`stored` is where the pieces lie in the file, from which `upload` copies some."""
        self.device, self.kernel, self.pieces = str(gpu.device), host.kernel, host.pieces
        self.allocate = gpu.pinned.allocate
        self.use = Use.NEEDED
        self.on_change: Callable[[], None] = lambda: None
        self._host, self._gpu, self._stored = host, gpu, stored
        self._share, self._upload = spare_rows.gpu_share, upload
        self._extra_rows = spare_rows.extra_rows or [0] * len(stored)
        self.loads = [
            PieceLoad((piece.rows + extra) * piece.row_bytes, piece.lookups)
            for piece, extra in zip(stored, self._extra_rows, strict=True)
        ]
        """A keyed piece counts with the keys that are still expected, as it does in a plan."""
        self._copy: _GpuCopy | None = None
        self._spare_used = [0] * len(stored)
        self._writing = threading.Lock()

    def set_use(self, use: Use) -> None:
        if use != self.use:
            self.use = use
            self.on_change()

    def move_to_gpu(self, chosen: Set[int]) -> Pooler:
        """Lookups and updates go on meanwhile. Returns what holds the GPU memory."""
        order = sorted(chosen)
        needed = [max(self._extra_rows[at], self._spare_used[at]) for at in order]
        pieces = [self._stored[at] for at in order]
        # With the usual least room for each, many small models would be far over the bound.
        least = min(LEAST_GPU_BYTES, sum(piece.nbytes for piece in pieces))
        counts = SpareRows(self._share, needed, least).counts_for(pieces, on_gpu=True)
        firsts = [max(self.pieces[at].spare.start, self.pieces[at].rows) for at in order]
        pooler = self._upload(list(map(StoredPiece.with_spare, pieces, firsts, counts)))
        with self._writing:
            copy = _GpuCopy(pooler, {at: position for position, at in enumerate(order)})
            for at, first in zip(order, firsts, strict=True):
                stop = first + self._spare_used[at]
                for start in range(first, stop, _ROWS_AT_ONCE):
                    places = np.arange(start, min(start + _ROWS_AT_ONCE, stop))
                    copy = self._written(copy, at, places, self._host.read(at, places))
            self.kernel = pooler.kernel
            self._set_copy(copy)
        return pooler

    def leave_gpu(self) -> None:
        with self._writing:
            self._set_copy(None)

    def write(self, piece: int, places: NDArray[np.int64], rows: NDArray[np.uint8]) -> None:
        with self._writing:
            self._host.write(piece, places, rows)
            used = int(places.max(initial=-1)) + 1 - self.pieces[piece].spare.start
            self._spare_used[piece] = max(self._spare_used[piece], used)
            if self._copy is not None:
                self._set_copy(self._written(self._copy, piece, places, rows))

    def _set_copy(self, copy: _GpuCopy | None) -> None:
        self._copy, self.on_gpu = copy, frozenset(copy.positions if copy else ())

    def _written(
        self, copy: _GpuCopy, piece: int, places: NDArray[np.int64], rows: NDArray[np.uint8]
    ) -> _GpuCopy:
        """If the GPU cannot take these rows, the result leaves their piece to the host."""
        if (position := copy.positions.get(piece)) is None:
            return copy
        problem = "it has no spare rows left on the GPU; see --update-room"
        if places.max(initial=0) < copy.pooler.pieces[position].spare.stop:
            try:
                copy.pooler.write(position, places, rows)
                return copy
            except (InvalidModel, Overloaded) as error:
                problem = str(error)
        log.warning("table %r is now pooled on the host: %s", self.pieces[piece].table, problem)
        return copy._replace(positions={at: p for at, p in copy.positions.items() if at != piece})

    def read(self, piece: int, places: NDArray[np.int64]) -> NDArray[np.uint8]:
        return self._host.read(piece, places)

    def device_memory(self) -> tuple[int, int] | None:
        return self._gpu.memory

    def pool(self, jobs: Sequence[Job], into: Places = ()) -> list[NDArray[Any]]:
        if (copy := self._copy) is None:
            return self._host.pool(jobs, into)
        return [self._block(copy, job, place) for job, place in zip_longest(jobs, into)]

    def _block(self, copy: _GpuCopy, job: Job, place: memoryview | None) -> NDArray[Any]:
        is_on_gpu = [piece in copy.positions for piece in job.bags.pieces]
        if all(is_on_gpu):
            return copy.pooler.pool([copy.renumbered(job)], [place])[0]
        # Picking stored rows from the host costs less than merging two sets of them.
        if job.bags.stored or not job.bags.batch_size or not any(is_on_gpu):
            return self._host.pool([job], [place])[0]
        return self._mixed_block(copy, job, is_on_gpu, place)

    def _mixed_block(
        self, copy: _GpuCopy, job: Job, is_on_gpu: list[bool], place: memoryview | None
    ) -> NDArray[Any]:
        """Each side sums its own pieces, and their columns are then put in the job's order."""
        bags, allocate = job.bags, self._gpu.pinned.allocate
        dims = [self.pieces[piece].dim for piece in bags.pieces]
        columns, dtype = [0, *accumulate(dims)], np.float16 if bags.half else np.float32
        sums = np.ndarray((bags.batch_size, columns[-1]), dtype, None if bags.sparse else place)
        dense = Job(bags._replace(sparse=False), job.offsets)
        for side in (True, False):
            positions = [at for at, flag in enumerate(is_on_gpu) if flag == side]
            part = part_of(dense, range(bags.batch_size), allocate, positions)
            (own,) = copy.pooler.pool([copy.renumbered(part)]) if side else self._host.pool([part])
            for at, stop in zip(positions, accumulate(dims[at] for at in positions), strict=True):
                sums[:, columns[at] : columns[at + 1]] = own[:, stop - dims[at] : stop]
        if not bags.sparse:
            return sums
        kept = bags_with_ids(bags)
        block = np.ndarray((len(kept), dims[0]), dtype, place)
        return sums.reshape(-1, dims[0]).take(kept, axis=0, out=block)
