"""Pooling on the CPU, straight from the mapped file and the request's own arrays."""

import warnings
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardbag_shards.kernels.interface import Job
from shardbag_shards.kernels.kernel import PREPARED_LIMIT, Kernel
from shardbag_shards.kernels.row_access import gather_rows, read_rows, write_rows


def view_rows(buffer: NDArray[np.uint8]) -> torch.Tensor:
    """The buffer as a tensor, without a copy."""
    # torch warns about read-only arrays once in a process. No kernel writes to its inputs, so
    # the warning is spent here, and `pool` does not pay for a filter.
    read_only = buffer.view()
    read_only.flags.writeable = False
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(read_only)


class HostPooler:
    """A Pooler for rows in host memory. The kernel runs on the calling thread."""

    device = "cpu"

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.pieces = kernel.name, kernel.pieces
        self._kernel = kernel
        self._prepare = lru_cache(PREPARED_LIMIT)(kernel.prepare)

    def pool(self, jobs: Sequence[Job]) -> list[NDArray[Any]]:
        # The kernels ignore strides, and would read a strided array as other ids.
        return [
            self._prepare(bags.pieces)(
                torch.from_numpy(np.ascontiguousarray(bags.ids)),
                torch.from_numpy(np.ascontiguousarray(offsets)),
                None
                if bags.weights is None
                else torch.from_numpy(np.ascontiguousarray(bags.weights)),
                bags.half,
            ).numpy()
            for bags, offsets in jobs
        ]

    def gather(self, starts: NDArray[np.int64], out: NDArray[np.uint8]) -> None:
        gather_rows(self._kernel, starts, out)

    def read(self, piece: int, places: NDArray[np.int64]) -> NDArray[np.uint8]:
        return read_rows(self._kernel, piece, places)

    def write(self, piece: int, places: NDArray[np.int64], rows: NDArray[np.uint8]) -> None:
        write_rows(self._kernel, piece, places, rows)

    def device_memory(self) -> tuple[int, int] | None:
        return None
