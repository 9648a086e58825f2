"""What every checkpoint reader gives: named tensors whose rows are read on demand."""

import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from shardbag.core.errors import InvalidModel

# The dtypes that a table may have, by torch's names, and how NumPy reads their bytes.
FLOAT_LAYOUTS = {"float64": "<f8", "float32": "<f4", "float16": "<f2", "bfloat16": "<u2"}
_MAX_READ_BYTES = 16 * 2**20

RowReader = Callable[[int, int], NDArray[Any]]
"""Gives rows `start` up to `stop` of a matrix, as NumPy floats."""


@dataclass(frozen=True)
class Tensor:
    """Nested dicts are flattened, so a name is a dotted path from the top of the checkpoint."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    open: Callable[[], RowReader]
    """For a float matrix only. Checks the stored bytes, as far as the format allows."""
    problem: str | None = None
    """Why its values cannot be read, if they cannot."""


class SourceFile:
    """A file that must stay as it is. A trainer that saves over it would mix two models."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._stamp = _stamp(path.stat())
        # Fused tables are views of one storage, which should be read for its checksum only once.
        self.crc32 = cache(self._crc32)

    def _crc32(self, offset: int, size: int) -> int:
        crc = 0
        with self._open() as file:
            file.seek(offset)
            for done in range(0, size, _MAX_READ_BYTES):
                crc = zlib.crc32(file.read(min(_MAX_READ_BYTES, size - done)), crc)
        return crc

    def matrix(self, offset: int, dtype: str, dim: int, strides: tuple[int, ...]) -> RowReader:
        """A reader of the matrix that starts at byte `offset`. Strides count values."""
        layout = np.dtype(FLOAT_LAYOUTS[dtype])
        down, across = (stride * layout.itemsize for stride in strides)

        def read(start: int, stop: int) -> NDArray[Any]:
            first = offset + start * down
            size = (stop - start - 1) * down + (dim - 1) * across + layout.itemsize
            with self._open() as file:
                # A few rows of a transposed matrix span all of it, which is too much to read.
                if size > _MAX_READ_BYTES:
                    data: Any = np.memmap(file, mode="r", offset=first, shape=size)
                else:
                    data = os.pread(file.fileno(), size, first)
            rows = np.ndarray((stop - start, dim), layout, data, strides=(down, across))
            if dtype == "bfloat16":  # the upper half of an fp32
                return (rows.astype(np.uint32) << 16).view(np.float32)
            return np.ascontiguousarray(rows)

        return read

    @contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        try:
            with self.path.open("rb") as file:
                self._check_unchanged(file)
                yield file
                self._check_unchanged(file)
        except OSError as error:
            raise InvalidModel(f"cannot read {self.path}: {error.strerror or error}") from error

    def _check_unchanged(self, file: BinaryIO) -> None:
        if _stamp(os.fstat(file.fileno())) != self._stamp:
            raise InvalidModel(
                f"{self.path} changed while it was being read; import it once it is complete"
            )


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns
