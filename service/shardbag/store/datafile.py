"""Lays out a version's rows as a safetensors file, and streams it.

safetensors' own writer neither streams nor aligns.
"""

import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import InvalidModel
from shardbag.model.id_map import IdMap
from shardbag.model.keys import directory_bits
from shardbag.model.schema import Schema, Table
from shardbag.store.changes import Update
from shardbag.store.id_maps import check_id_maps
from shardbag.store.keyed.layout import SortedRows, checked_keys, directory_of
from shardbag.store.manifest import ID_BYTES, PARTS, SPARE_BYTES, DataFile, Extent

BLOCK_BYTES = 4 * 2**20
TABLE_ALIGNMENT = 128
_PART_DTYPES = dict.fromkeys(PARTS, "I64") | {"rows": "U8"}

PackedRows = Callable[[Table], Iterable[NDArray[np.uint8]]]
"""Gives all rows of a table in order, as `[n, row_bytes]` chunks of any length."""

_RowChunks = Callable[[], Iterable[NDArray[np.uint8]]]


@dataclass(frozen=True)
class TensorToWrite:
    """One table's rows, or one of its arrays of ids, on their way into a data file.

    `part` is a key of `DataFile.parts`. `chunks` is read once, when its turn comes.
    """

    part: str
    table: str
    shape: tuple[int, ...]
    size: int
    chunks: Iterable[memoryview]


def full_tensors(
    schema: Schema, rows: PackedRows, id_maps: Mapping[str, IdMap], keyed: Mapping[str, SortedRows]
) -> list[TensorToWrite]:
    check_id_maps(schema, id_maps)
    tensors = []
    for table in schema.tables:
        name, count = table.name, table.num_embeddings
        if table.keyed:
            tensors += _keyed_tensors(table, keyed[name])
        else:
            tensors.append(_rows_tensor(table, count, partial(rows, table)))
        if name in id_maps:
            chunks = map(_id_bytes, id_maps[name])
            tensors.append(TensorToWrite("id_map", name, (2, count), 2 * ID_BYTES * count, chunks))
    return tensors


def update_tensors(update: Update) -> list[TensorToWrite]:
    tensors = []
    for name, (ids, rows, deleted) in update.items():
        tensors.append(_ids_tensor("row_ids", name, len(ids), [ids]))
        tensors.append(TensorToWrite("rows", name, rows.shape, rows.nbytes, [rows.ravel().data]))
        if len(deleted):
            tensors.append(_ids_tensor("deleted_keys", name, len(deleted), [deleted]))
    return tensors


def _keyed_tensors(table: Table, source: SortedRows) -> list[TensorToWrite]:
    name, count = table.name, source.count
    return [
        _ids_tensor("keys", name, count, checked_keys(name, source)),
        _ids_tensor("key_directory", name, 2 ** directory_bits(count) + 1, directory_of(source)),
        _rows_tensor(table, count, source.rows),
    ]


def _ids_tensor(part: str, table: str, count: int, chunks: Iterable[NDArray[Any]]) -> TensorToWrite:
    return TensorToWrite(part, table, (count,), ID_BYTES * count, map(_id_bytes, chunks))


def _rows_tensor(table: Table, count: int, rows: _RowChunks) -> TensorToWrite:
    shape, size = (count, table.row_bytes), count * table.row_bytes
    return TensorToWrite("rows", table.name, shape, size, _checked(table, count, rows))


class DataFileWriter:
    """Turns tensors into the bytes of a data file, holding one chunk at a time.

    It knows the file's size from the start, and its checksums once `stream` is exhausted.
    """

    def __init__(self, tensors: Sequence[TensorToWrite]) -> None:
        self._tensors = tensors
        self._header = _header(tensors)
        self._parts: dict[str, dict[str, Extent]] = {part: {} for part in _PART_DTYPES}
        padded = sum(tensor.size + _padding(tensor.size) for tensor in tensors)
        self.size = len(self._header) + padded + SPARE_BYTES

    def stream(self) -> Iterator[bytes | memoryview]:
        yield self._header
        offset = len(self._header)
        for tensor in self._tensors:
            checksums = _BlockChecksums()
            for chunk in tensor.chunks:
                checksums.add(chunk)
                yield chunk
            yield bytes(_padding(tensor.size))
            extent = Extent(offset, tensor.size, tuple(checksums.values))
            self._parts[tensor.part][tensor.table] = extent
            offset += tensor.size + _padding(tensor.size)
        yield bytes(SPARE_BYTES)

    def written(self, name: str, in_data_folder: bool) -> DataFile:
        parts = {PARTS[part]: extents for part, extents in self._parts.items()}
        return DataFile(name, self.size, BLOCK_BYTES, in_data_folder=in_data_folder, **parts)


class _BlockChecksums:
    def __init__(self) -> None:
        self.values: list[int] = []
        self._room = 0

    def add(self, data: memoryview) -> None:
        while data:
            if not self._room:
                self.values.append(0)
                self._room = BLOCK_BYTES
            part, data = data[: self._room], data[self._room :]
            self.values[-1] = zlib.crc32(part, self.values[-1])
            self._room -= len(part)


def _id_bytes(ids: NDArray[Any]) -> memoryview:
    return np.ascontiguousarray(ids, "<i8").view(np.uint8).data


def _checked(table: Table, wanted: int, rows: _RowChunks) -> Iterator[memoryview]:
    """One row too few or too many would shift every later table."""
    count = 0
    for chunk in rows():
        if chunk.dtype != np.uint8 or chunk.shape[1:] != (table.row_bytes,):
            raise InvalidModel(
                f"table {table.name!r} takes packed rows of {table.row_bytes} bytes, "
                f"not {chunk.dtype} of shape {chunk.shape}"
            )
        count += len(chunk)
        yield chunk.ravel().data
    if count != wanted:
        raise InvalidModel(f"table {table.name!r} has {wanted} rows, but {count} were given")


def _header(tensors: Sequence[TensorToWrite]) -> bytes:
    # The prefixes keep any table name clear of the padding's, and of `__metadata__`.
    sized: list[tuple[str, str, tuple[int, ...], int]] = []
    for tensor in tensors:
        name = f"{tensor.part}.{tensor.table}"
        sized.append((name, _PART_DTYPES[tensor.part], tensor.shape, tensor.size))
        if padding := _padding(tensor.size):
            sized.append((f"padding.{name}", "U8", (padding,), padding))
    sized.append(("spare", "U8", (SPARE_BYTES,), SPARE_BYTES))

    entries, start = {}, 0
    for name, dtype, shape, size in sized:
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, start + size]}
        start += size
    text = json.dumps(entries).encode()
    text += b" " * _padding(8 + len(text))
    return len(text).to_bytes(8, "little") + text


def _padding(size: int) -> int:
    return -size % TABLE_ALIGNMENT
