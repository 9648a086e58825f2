"""Pooling on the CPU, straight from the mapped file and the request's own arrays."""

import warnings
from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardbag.transport.frames import raw_bytes
from shardbag_shards.kernels.interface import Job, Places, Pooler
from shardbag_shards.kernels.jobs import StoredRows, bags_with_ids
from shardbag_shards.kernels.kernel import PREPARED_LIMIT, Kernel
from shardbag_shards.kernels.row_access import as_windows, read_rows, write_rows


def view_rows(buffer: NDArray[np.uint8]) -> torch.Tensor:
    """The buffer as a tensor, without a copy."""
    # torch warns about read-only arrays once in a process. No kernel writes to its inputs, so
    # the warning is spent here, and `pool` does not pay for a filter.
    read_only = buffer.view()
    read_only.flags.writeable = False
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(read_only)


class HostPooler(Pooler):
    """A Pooler for rows in host memory. The kernel runs on the calling thread."""

    device = "cpu"

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.pieces = kernel.name, kernel.pieces
        self._kernel = kernel
        self._prepare = lru_cache(PREPARED_LIMIT)(kernel.prepare)
        self._stored_rows = lru_cache(PREPARED_LIMIT)(partial(StoredRows.of, kernel.pieces))

    def pool(self, jobs: Sequence[Job], into: Places = ()) -> list[NDArray[Any]]:
        return [
            self._gather(job, place) if job.bags.stored else self._sum(job, place)
            for job, place in zip_longest(jobs, into)
        ]

    def _sum(self, job: Job, place: memoryview | None) -> NDArray[Any]:
        bags = job.bags
        # The kernels ignore strides, and would read a strided array as other ids.
        block: NDArray[Any] = self._prepare(bags.pieces)(
            torch.from_numpy(np.ascontiguousarray(bags.ids)),
            torch.from_numpy(np.ascontiguousarray(job.offsets)),
            None if bags.weights is None else torch.from_numpy(np.ascontiguousarray(bags.weights)),
            bags.half,
        ).numpy()
        if bags.sparse:
            block = block.reshape(len(bags.lengths), -1).take(bags_with_ids(bags), axis=0)
        if place is None:
            return block
        place[:] = raw_bytes(block)  # The kernel allocates its own result.
        return np.ndarray(block.shape, block.dtype, place)

    def _gather(self, job: Job, place: memoryview | None) -> NDArray[np.uint8]:
        stored = self._stored_rows(job.bags.pieces)
        words = stored.first_words(job)
        rows: NDArray[np.uint8] = np.ndarray((len(words), stored.row_bytes), np.uint8, place)
        if len(rows):
            windows, target = as_windows(self._kernel, stored.row_bytes), rows.view(np.int64)
            torch.index_select(windows, 0, torch.from_numpy(words), out=torch.from_numpy(target))
        return rows

    def read(self, piece: int, places: NDArray[np.int64]) -> NDArray[np.uint8]:
        return read_rows(self._kernel, piece, places)

    def write(self, piece: int, places: NDArray[np.int64], rows: NDArray[np.uint8]) -> None:
        write_rows(self._kernel, piece, places, rows)
