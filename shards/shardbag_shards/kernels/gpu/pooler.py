"""Pooling on a GPU: it reads a job's arrays where they are, and writes each block where it goes."""

import logging
import weakref
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardbag.base.errors import Overloaded
from shardbag_shards.kernels.gpu.device import Gpu
from shardbag_shards.kernels.gpu.row_map import RowMap
from shardbag_shards.kernels.gpu.watchdog import PATIENCE_TICKS
from shardbag_shards.kernels.interface import Job, Places, Pooler, RowMoves
from shardbag_shards.kernels.jobs import StoredRows, bags_with_ids
from shardbag_shards.kernels.kernel import PREPARED_LIMIT, Kernel, PoolBags
from shardbag_shards.kernels.row_access import as_windows, read_rows, write_rows

log = logging.getLogger(__name__)

# The self-check may have to wait for Triton's compiler.
_FIRST_PATIENCE_TICKS = 600
# One bag may hold millions of ids, and its rows are read one after another.
_IDS_PER_TICK = 100_000
_DTYPES = {torch.float32: np.float32, torch.float16: np.float16, torch.uint8: np.uint8}


class _Prepared(NamedTuple):
    pool: PoolBags
    first_rows: Tensor
    stored: StoredRows


class GpuPooler(Pooler):
    """A Pooler for rows on a GPU. Its copies overlap other work if their memory is pinned."""

    def __init__(self, kernel: Kernel, gpu: Gpu) -> None:
        self.device, self.kernel, self.pieces = str(gpu.device), kernel.name, kernel.pieces
        self.allocate = gpu.pinned.allocate
        self.on_gpu = frozenset(range(len(self.pieces)))
        self.is_warm = False
        """Set once every variant of the kernel has run."""
        self._kernel, self._gpu = kernel, gpu
        self._row_map, self._is_map_whole = RowMap(self.pieces, gpu.device), True
        self._prepare = lru_cache(PREPARED_LIMIT)(partial(_prepare, kernel, self._row_map))
        weakref.finalize(self, gpu.release_soon)

    def pool(self, jobs: Sequence[Job], into: Places = ()) -> list[NDArray[Any]]:
        ticks = PATIENCE_TICKS + sum([len(job.bags.ids) for job in jobs]) // _IDS_PER_TICK
        with self._gpu.own_stream(ticks if self.is_warm else _FIRST_PATIENCE_TICKS):
            # These lists outlive the GPU's work, even after a failure. So a call that is pushed
            # out of the cache keeps its tensors, and no buffer is lent again while it is filled.
            calls = [self._prepare(job.bags.pieces) for job in jobs]
            blocks = list(map(self._block, calls, jobs))
            places = [
                memoryview(self._gpu.pinned.allocate(block.nbytes)) if place is None else place
                for block, place in zip_longest(blocks, into)
            ]
            return list(map(_copy_out, blocks, places))

    def _block(self, call: _Prepared, job: Job) -> Tensor:
        bags = job.bags
        if bags.stored:
            windows = as_windows(self._kernel, call.stored.row_bytes)
            rows = windows.index_select(0, self._copy_in(call.stored.first_words(job)))
            return rows.view(torch.uint8)
        ids, offsets = self._copy_in(bags.ids), self._copy_in(job.offsets)
        weights = None if bags.weights is None or not len(ids) else self._copy_in(bags.weights)
        if job.needs_row_map and len(ids):
            ids = self._row_map.places(call.first_rows, ids, offsets)
        sums = call.pool(ids, offsets, weights, bags.half)
        if not bags.sparse:
            return sums
        return sums.view(len(bags.lengths), -1).index_select(0, self._copy_in(bags_with_ids(bags)))

    def _copy_in(self, array: NDArray[Any]) -> Tensor:
        # CUDA has read ordinary memory by the time this returns. Pinned memory is the caller's.
        host = torch.from_numpy(np.require(array, requirements=["C", "A", "W"]))
        return host.to(self._gpu.device, non_blocking=True)

    def map_rows(self, moves: Mapping[int, RowMoves]) -> bool:
        was_whole, self._is_map_whole = self._is_map_whole, False
        try:
            if was_whole:
                with self._gpu.own_stream():
                    self._row_map.move(moves)
                self._is_map_whole = True
        except Overloaded:
            log.warning("%s has no room for a map of updated rows; the host's is used", self.device)
        return self._is_map_whole

    def read(self, piece: int, places: NDArray[np.int64]) -> NDArray[np.uint8]:
        with self._gpu.own_stream():
            return read_rows(self._kernel, piece, places)

    def write(self, piece: int, places: NDArray[np.int64], rows: NDArray[np.uint8]) -> None:
        with self._gpu.own_stream():
            write_rows(self._kernel, piece, places, rows)

    def device_memory(self) -> tuple[int, int] | None:
        return self._gpu.memory


def _prepare(kernel: Kernel, row_map: RowMap, pieces: tuple[int, ...]) -> _Prepared:
    stored = StoredRows.of(kernel.pieces, pieces)
    return _Prepared(kernel.prepare(pieces), row_map.first_rows(pieces), stored)


def _copy_out(block: Tensor, place: memoryview) -> NDArray[Any]:
    """The result is valid once the stream is idle."""
    arrived = np.frombuffer(place, np.uint8)
    if len(arrived) != block.nbytes:
        raise ValueError(f"a block of {block.nbytes} bytes has a place of {len(arrived)}")
    if len(arrived):
        torch.from_numpy(arrived).copy_(block.view(-1).view(torch.uint8), non_blocking=True)
    return arrived.view(_DTYPES[block.dtype]).reshape(block.shape)
