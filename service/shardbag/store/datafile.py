"""Lays out a version's rows as a safetensors file, and streams it.

safetensors' own writer neither streams nor aligns.
"""

import json
import zlib
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from shardbag.core.errors import InvalidModel
from shardbag.core.schema import Schema, Table
from shardbag.store.manifest import SPARE_BYTES, DataFile, Extent

BLOCK_BYTES = 4 * 2**20
TABLE_ALIGNMENT = 128

PackedRows = Callable[[Table], Iterable[NDArray[np.uint8]]]
"""Gives all rows of a table in order, as `[n, row_bytes]` chunks of any length."""


class DataFileWriter:
    """Knows the file's size from the start, and its checksums once `stream` is exhausted."""

    def __init__(self, name: str, schema: Schema) -> None:
        self._name = name
        self._schema = schema
        self._header = _header(schema)
        self._extents: dict[str, Extent] = {}
        padded = sum(table.nbytes + _padding(table.nbytes) for table in schema.tables)
        self.size = len(self._header) + padded + SPARE_BYTES

    def stream(self, rows: PackedRows) -> Iterator[bytes | memoryview]:
        yield self._header
        offset = len(self._header)
        for table in self._schema.tables:
            checksums = _BlockChecksums()
            for chunk in _checked(table, rows(table)):
                checksums.add(chunk)
                yield chunk
            yield bytes(_padding(table.nbytes))
            self._extents[table.name] = Extent(offset, tuple(checksums.values))
            offset += table.nbytes + _padding(table.nbytes)
        yield bytes(SPARE_BYTES)

    def written(self) -> DataFile:
        return DataFile(self._name, self.size, BLOCK_BYTES, self._extents)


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


def _checked(table: Table, chunks: Iterable[NDArray[np.uint8]]) -> Iterator[memoryview]:
    """One row too few or too many would shift every later table."""
    count = 0
    for chunk in chunks:
        if chunk.dtype != np.uint8 or chunk.shape[1:] != (table.row_bytes,):
            raise InvalidModel(
                f"table {table.name!r} takes packed rows of {table.row_bytes} bytes, "
                f"not {chunk.dtype} of shape {chunk.shape}"
            )
        count += len(chunk)
        yield chunk.ravel().data
    if count != table.num_embeddings:
        raise InvalidModel(
            f"table {table.name!r} has {table.num_embeddings} rows, but {count} were given"
        )


def _header(schema: Schema) -> bytes:
    # The prefixes keep any table name clear of the padding's, and of `__metadata__`.
    sized: list[tuple[str, list[int], int]] = []
    for table in schema.tables:
        sized.append((f"table.{table.name}", [table.num_embeddings, table.row_bytes], table.nbytes))
        if padding := _padding(table.nbytes):
            sized.append((f"padding.{table.name}", [padding], padding))
    sized.append(("spare", [SPARE_BYTES], SPARE_BYTES))

    tensors, start = {}, 0
    for name, shape, size in sized:
        tensors[name] = {"dtype": "U8", "shape": shape, "data_offsets": [start, start + size]}
        start += size
    text = json.dumps(tensors).encode()
    text += b" " * _padding(8 + len(text))
    return len(text).to_bytes(8, "little") + text


def _padding(size: int) -> int:
    return -size % TABLE_ALIGNMENT
