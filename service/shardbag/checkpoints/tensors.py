"""What every checkpoint reader gives: named tensors whose rows are read on demand."""

import io
import os
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import InvalidModel
from shardbag.model.schema import Dtype

# The dtypes that a table may have, by torch's names, and how NumPy reads their bytes.
FLOAT_LAYOUTS = {"float64": "<f8", "float32": "<f4", "float16": "<f2", "bfloat16": "<u2"}
LAYOUTS = FLOAT_LAYOUTS | {"uint8": "u1", "uint4x2": "u1", "int32": "<i4", "int64": "<i8"}
# The dtype of a Parquet partition column whose values repeat too much to be keys, as a day's do.
PARTITION = "partition"
_MAX_READ_BYTES = 16 * 2**20
_SUFFIXES = re.compile(
    r"(\.(np[yz]|parquet|parq|pq|snappy|gz|gzip|zstd?|lz4|brotli|pth?|safetensors))+\Z", re.I
)

MatrixReader = Callable[[int, int], NDArray[Any]]
"""Gives rows `start` up to `stop` of a matrix. A vector is read as one column."""


class Packed(NamedTuple):
    """Rows that are already quantized, in the model directory's layout."""

    dtype: Dtype
    open: Callable[[], MatrixReader]


@dataclass(frozen=True, eq=False)
class Origin:
    """The NumPy file or Parquet table that an array is from. Such a source names its table."""

    name: str
    path: Path
    locate: Callable[[int], str] | None = None
    """For Parquet: from a row of the table to its file, and its row there."""

    @property
    def is_parquet(self) -> bool:
        return self.locate is not None


class BadRow(InvalidModel):
    """A row that cannot be read. Whoever knows its key can say more."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(f"row {row} {problem}")
        self.row, self.problem = row, problem


def source_name(path: Path) -> str:
    """`item` for item.npy, item.snappy.parquet and the folder item.parquet."""
    name = os.path.basename(os.path.abspath(path))
    return _SUFFIXES.sub("", name) or name


@dataclass(frozen=True)
class Tensor:
    """A tensor in a checkpoint, whose values stay in the file until they are asked for.

    Nested dicts are flattened, so a name is a dotted path from the top of the checkpoint.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    open: Callable[[], MatrixReader]
    """For a matrix of floats, or a vector of numbers or strings. Checks the bytes if it can."""
    problem: str | None = None
    """Why its values cannot be read, if they cannot."""
    packed: Packed | None = None
    origin: Origin | None = None

    def vector(self, dtypes: Collection[str]) -> NDArray[Any]:
        """All of a one-dimensional tensor, which must have one of these dtypes."""
        if self.problem:
            raise InvalidModel(f"{self.name!r} {self.problem}")
        if len(self.shape) != 1 or not self.shape[0] or self.dtype not in dtypes:
            raise InvalidModel(
                f"{self.name!r} is {self.dtype} of shape {list(self.shape)}; "
                f"it should be a vector of {' or '.join(dtypes)}"
            )
        return self.open()(0, self.shape[0])[:, 0]


class Checkpoint(NamedTuple):
    """A checkpoint's tensors in saved order, and what to tell the user of how it was read."""

    tensors: list[Tensor]
    notes: list[str]


def unreadable(
    name: str, shape: tuple[int, ...], dtype: str, problem: str, origin: Origin | None = None
) -> Tensor:
    """A tensor that is an error only if it is needed."""

    def refuse() -> MatrixReader:
        raise InvalidModel(f"{name!r} {problem}")

    return Tensor(name, shape, dtype, refuse, problem, origin=origin)


class SourceFile:
    """A file that must stay as it is. A trainer that saves over it would mix two models.

    `copy` is a temporary file to read in its place, which lasts as long as this object.
    """

    def __init__(self, path: Path, copy: IO[bytes] | None = None) -> None:
        self.path = path
        self._copy = copy
        self._content = Path(copy.name) if copy else path
        self._stamp = _stamp(self._content.stat())
        self.size = self._stamp[0]
        # Fused tables are views of one storage, which should be read for its checksum only once.
        self.crc32 = cache(self._crc32)

    def _crc32(self, offset: int, size: int) -> int:
        crc = 0
        with self.open() as file:
            file.seek(offset)
            for done in range(0, size, _MAX_READ_BYTES):
                crc = zlib.crc32(file.read(min(_MAX_READ_BYTES, size - done)), crc)
        return crc

    def matrix(self, offset: int, dtype: str, dim: int, strides: tuple[int, ...]) -> MatrixReader:
        """A reader of the matrix that starts at byte `offset`. Strides count values."""
        layout = np.dtype(LAYOUTS[dtype])
        down, across = (stride * layout.itemsize for stride in strides)

        def read(start: int, stop: int) -> NDArray[Any]:
            first = offset + start * down
            size = (stop - start - 1) * down + (dim - 1) * across + layout.itemsize
            with self.open() as file:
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
    def open(self) -> Iterator[BinaryIO]:
        try:
            with self._content.open("rb") as file:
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


class FileWindow(io.RawIOBase):
    """A range of a file, read as a file. No read is longer than the range, whatever it asks for."""

    def __init__(
        self, opened: Callable[[], AbstractContextManager[BinaryIO]], start: int, size: int
    ) -> None:
        self._opened, self._start, self._size, self._at = opened, start, size, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (at := (0, self._at, self._size)[whence] + offset) < 0:
            raise OSError("an offset is before its start")
        self._at = at
        return at

    def read(self, size: int = -1) -> bytes:
        if (left := self._size - self._at) <= 0:
            return b""
        with self._opened() as file:
            file.seek(self._start + self._at)
            data = file.read(left if size < 0 else min(size, left))
        self._at += len(data)
        return data


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns
