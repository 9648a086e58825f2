"""Gives a shard its rows: mapped, not copied, and checked before they are served."""

import os
import zlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardbag.core.errors import InvalidModel
from shardbag.core.id_map import IdMap
from shardbag.core.plan import Piece
from shardbag.store.directory import ModelDirectory
from shardbag.store.manifest import Manifest

_MAX_THREADS = 8


@dataclass(frozen=True)
class MappedRows:
    """A whole data file, and the byte offset in it of each piece's first row.

    Only the pieces' rows have been checked. The mapping lasts as long as `buffer` or a view of it.
    """

    buffer: NDArray[np.uint8]
    offsets: tuple[int, ...]
    id_maps: Mapping[str, IdMap]
    """Of the ZCH tables among the pieces, by name."""


def map_pieces(
    directory: ModelDirectory, manifest: Manifest, pieces: Sequence[Piece]
) -> MappedRows:
    data = manifest.data
    name = f"{manifest.version}/{data.name}"
    path = directory.files.describe(name)
    spans = [_span(manifest, piece) for piece in pieces]
    buffer = np.frombuffer(directory.files.map(name), np.uint8)
    if len(buffer) != data.size:
        raise InvalidModel(f"{path} {_wrong_size(manifest, len(buffer))}")

    blocks = {
        (piece.table, block)
        for piece, (start, stop) in zip(pieces, spans, strict=True)
        for block in range(start // data.block_bytes, (stop - 1) // data.block_bytes + 1)
    }
    if damage := _find_damage(buffer, manifest, blocks):
        raise InvalidModel(f"{path} is corrupt: {damage}; restore the file, or import again")
    offsets = (
        data.extents[piece.table].offset + start
        for piece, (start, _) in zip(pieces, spans, strict=True)
    )
    return MappedRows(buffer, tuple(offsets), {})


def _span(manifest: Manifest, piece: Piece) -> tuple[int, int]:
    """The piece's bytes, counted from the start of its table."""
    table = manifest.schema.by_name.get(piece.table)
    if table is None or not 0 <= piece.start < piece.stop <= table.num_embeddings:
        raise InvalidModel(
            f"version {manifest.version} has no rows {piece.start} to {piece.stop - 1} "
            f"of table {piece.table!r}"
        )
    return piece.start * table.row_bytes, piece.stop * table.row_bytes


def _wrong_size(manifest: Manifest, size: int) -> str:
    sizes = f"it has {size} bytes, and its manifest says {manifest.data.size}"
    for table in manifest.schema.tables:
        if manifest.data.extents[table.name].offset + table.nbytes > size:
            return f"is truncated: {sizes}; rows are missing from table {table.name!r} on"
    return f"is {'truncated' if size < manifest.data.size else 'too long'}: {sizes}"


def _find_damage(
    buffer: NDArray[np.uint8], manifest: Manifest, blocks: set[tuple[str, int]]
) -> str | None:
    block_bytes = manifest.data.block_bytes

    def check(block: tuple[str, int]) -> str | None:
        name, index = block
        table, extent = manifest.schema.by_name[name], manifest.data.extents[name]
        start, stop = index * block_bytes, min((index + 1) * block_bytes, table.nbytes)
        found = zlib.crc32(buffer[extent.offset + start : extent.offset + stop].data)
        if found == extent.crc32[index]:
            return None
        first, last = start // table.row_bytes, (stop - 1) // table.row_bytes
        return f"rows {first} to {last} of table {name!r} do not match their checksum"

    # crc32 releases the GIL.
    pool = ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1))
    try:
        return next(filter(None, pool.map(check, sorted(blocks))), None)
    finally:
        pool.shutdown(cancel_futures=True)
