"""Reads the columns of Parquet files as tensors, a batch of rows at a time."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from shardbag.base.errors import InvalidModel
from shardbag.base.names import first_repeated
from shardbag.checkpoints.formats.parquet_folder import partition_values
from shardbag.checkpoints.tensors import (
    PARTITION,
    BadRow,
    MatrixReader,
    Origin,
    SourceFile,
    Tensor,
    source_name,
    unreadable,
)

_BATCH_VALUES = 2**18
_KEY_BATCH_ROWS = 2**16
# With a buffer, pages are read as they are needed, however large their row group is.
_OPTIONS = {"buffer_size": 2**20, "pre_buffer": False, "page_checksum_verification": True}
_ONLY_IN_NAMES = "is a partition column, so it cannot be the key unless the files hold it too"
_SPARK_VECTOR_FIELDS = ["type", "size", "indices", "values"]
_SPARK_VECTOR = "Spark ML vector"


class _Part(NamedTuple):
    source: SourceFile
    rows: int
    types: dict[str, Any]
    ranges: dict[str, range]
    """pandas saves an index of evenly spaced integers as a range, and not as a column."""


def read_parquet(path: Path, files: Sequence[Path]) -> list[Tensor]:
    """A tensor for each column. Lists of floats are a matrix, and integers or strings a vector."""
    parts = list(map(_part, files))
    parts = [part for part in parts if part.rows] or parts[:1]
    starts = list(accumulate([part.rows for part in parts], initial=0))

    def locate(row: int) -> str:
        at = bisect_right(starts, row) - 1
        return f"row {row - starts[at]} of {parts[at].source.path}"

    origin = Origin(source_name(path), path, locate)
    columns = dict.fromkeys(column for part in parts for column in part.types)
    tensors = [_tensor(column, parts, origin) for column in columns]
    for column, values in partition_values(path, [part.source.path for part in parts]).items():
        if column not in columns:
            # Keys would have a folder for each row. A few repeats must not hide that they are keys.
            kind = "string" if 2 * len(values) > starts[-1] else PARTITION
            name = f"{origin.name}.{column}"
            tensors.append(unreadable(name, (starts[-1],), kind, _ONLY_IN_NAMES, origin))
    return tensors


def _part(path: Path) -> _Part:
    with _opened(source := SourceFile(path)) as file:
        schema, rows = file.schema_arrow, file.metadata.num_rows
        indexes = (schema.pandas_metadata or {}).get("index_columns", [])
    if twice := first_repeated(schema.names):
        raise InvalidModel(f"{path} has two columns named {twice!r}")
    ranges = {
        str(index["name"]): range(index["start"], index["stop"], index["step"])
        for index in indexes
        if isinstance(index, dict) and index.get("name") not in (None, *schema.names)
    }
    # A writer that cuts a table into files copies its metadata into each.
    ranges = {name: values for name, values in ranges.items() if len(values) == rows}
    types = dict.fromkeys(ranges, pa.int64()) | {field.name: field.type for field in schema}
    return _Part(source, rows, types, ranges)


@contextmanager
def _opened(source: SourceFile) -> Iterator[Any]:
    with source.open() as file:
        try:
            yield pq.ParquetFile(file, **_OPTIONS)
        except (pa.ArrowException, OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise InvalidModel(
                f"{source.path} is a truncated or damaged Parquet file: {cause}"
            ) from None


def _tensor(column: str, parts: list[_Part], origin: Origin) -> Tensor:
    name, count = f"{origin.name}.{column}", sum(part.rows for part in parts)
    kinds = {_kind(part.types[column]): part for part in parts if column in part.types}
    kind = next(iter(kinds))
    if lacking := next((part for part in parts if column not in part.types), None):
        problem = f"is not in {lacking.source.path}"
        return unreadable(name, (count,), kind, problem, origin)
    if len(kinds) > 1:
        each = " but ".join(f"{kind} in {part.source.path}" for kind, part in kinds.items())
        return unreadable(name, (count,), kind, f"is {each}", origin)
    if kind == _SPARK_VECTOR:
        problem = "must be made a list of floats, with pyspark.ml.functions.vector_to_array"
        return unreadable(name, (count,), kind, problem, origin)
    if kind != "list of floats":
        open_keys = partial(_Cursor.reader, parts, column, None)
        return Tensor(name, (count,), kind, open_keys, origin=origin)
    dim = _first_length(parts, column)
    bits = max(_plain(part.types[column]).value_type.bit_width for part in parts)
    open_rows = partial(_Cursor.reader, parts, column, dim)
    return Tensor(name, (count, dim), f"float{bits}", open_rows, origin=origin)


def _plain(kind: Any) -> Any:
    """The type of the values of a categorical column, or of one that holds tensors."""
    if pa.types.is_dictionary(kind):
        return kind.value_type
    return kind.storage_type if isinstance(kind, pa.FixedShapeTensorType) else kind


def _kind(kind: Any) -> str:
    kind, types = _plain(kind), pa.types
    if types.is_integer(kind):
        return "int64"
    if types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind):
        return "string"
    if types.is_struct(kind) and [field.name for field in kind] == _SPARK_VECTOR_FIELDS:
        return _SPARK_VECTOR
    is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    return "list of floats" if is_list and types.is_floating(kind.value_type) else str(kind)


def _first_length(parts: list[_Part], column: str) -> int:
    """0 if there is no row with a value."""
    if pa.types.is_fixed_size_list(kind := _plain(parts[0].types[column])):
        return int(kind.list_size)
    for part in parts:
        for array in _batches(part, column, 256):
            lengths = pc.list_value_length(array).fill_null(0).to_numpy()
            if lengths.any():
                return int(lengths[lengths.nonzero()[0][0]])
    return 0


def _batches(part: _Part, column: str, size: int) -> Iterator[Any]:
    if values := part.ranges.get(column):
        for some in (values[start : start + size] for start in range(0, part.rows, size)):
            yield pa.array(np.arange(some.start, some.stop, some.step))
        return
    with _opened(part.source) as file:
        # One group at a time, or pyarrow keeps what it has read of all of them.
        for group in range(file.num_row_groups):
            for batch in file.iter_batches(size, [group], [column], use_threads=False):
                array = batch.column(column)
                array = array.storage if isinstance(array, pa.ExtensionArray) else array
                yield array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


class _Cursor:
    """Reads a column forwards. Going back starts its file again."""

    def __init__(self, parts: list[_Part], column: str, dim: int | None) -> None:
        self._parts, self._column, self._dim = parts, column, dim
        self._starts = list(accumulate([part.rows for part in parts], initial=0))
        self._batches: Iterator[Any] = iter(())
        self._batch: Any = ()
        self._first, self._part = 0, -1
        """The batch's first row, and its file."""

    @classmethod
    def reader(cls, parts: list[_Part], column: str, dim: int | None) -> MatrixReader:
        return cls(parts, column, dim).read

    def read(self, start: int, stop: int) -> NDArray[Any]:
        arrays = []
        while start < stop:
            self._move_to(start)
            array = self._batch[start - self._first : stop - self._first]
            arrays.append(self._values(array, start))
            start += len(array)
        return np.concatenate(arrays)

    def _move_to(self, row: int) -> None:
        at = bisect_right(self._starts, row) - 1
        if at != self._part or row < self._first:
            size = _KEY_BATCH_ROWS if self._dim is None else _BATCH_VALUES // self._dim + 1
            self._batches = _batches(self._parts[at], self._column, size)
            self._part, self._first, self._batch = at, self._starts[at], ()
        while row >= self._first + len(self._batch):
            self._first += len(self._batch)
            if (batch := next(self._batches, None)) is None:
                path = self._parts[at].source.path
                raise InvalidModel(f"{path} is damaged: it has fewer rows than it says")
            self._batch = batch

    def _values(self, array: Any, first: int) -> NDArray[Any]:
        if array.null_count:
            raise BadRow(first + _first_null(array), f"is null in column {self._column!r}")
        if self._dim is None:
            values: NDArray[Any] = array.to_numpy(zero_copy_only=False)[:, None]
            return values.astype(np.int64) if values.dtype.kind in "iu" else values
        lengths, flat = pc.list_value_length(array).to_numpy(), array.flatten()
        for row in np.flatnonzero(lengths != self._dim)[:1].tolist():
            raise BadRow(first + row, f"has {lengths[row]} values, but others have {self._dim}")
        if flat.null_count:
            raise BadRow(first + _first_null(flat) // self._dim, "has a null among its values")
        return np.asarray(flat).reshape(len(array), self._dim)


def _first_null(array: Any) -> int:
    return int(pc.index(array.is_null(), True).as_py())
