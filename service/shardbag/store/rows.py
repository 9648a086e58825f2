"""Reads the rows of a full version, checked: mapped for a shard, or streamed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import InvalidModel
from shardbag.model.id_map import IdMap
from shardbag.model.keys import KeyIndex
from shardbag.model.plan import Piece
from shardbag.model.schema import Table
from shardbag.store.blocks import ChecksumBlock, blocks_of
from shardbag.store.directory import ModelDirectory
from shardbag.store.id_maps import check_id_map
from shardbag.store.keyed.reading import find_range, mapped_index
from shardbag.store.manifest import Manifest


@dataclass(frozen=True)
class MappedRows:
    """A whole data file, and the byte offset in it of each piece's first row.

    Only the pieces' rows have been checked. The mapping lasts as long as `buffer` or a view of it.
    """

    buffer: NDArray[np.uint8]
    offsets: tuple[int, ...]
    id_maps: Mapping[str, IdMap]
    """Of the ZCH tables among the pieces, by name."""
    row_counts: tuple[int, ...]
    key_indexes: Mapping[int, KeyIndex]
    """Of the pieces of keyed tables, by position."""


def map_pieces(
    directory: ModelDirectory, manifest: Manifest, pieces: Sequence[Piece]
) -> MappedRows:
    """`manifest` is that of a full version: the first of `directory.chain`."""
    if manifest.parent is not None:
        raise InvalidModel(f"version {manifest.version} is a row update, and holds no whole table")
    data = manifest.data
    blocks: set[ChecksumBlock] = set()
    offsets, row_counts, key_ranges = [], [], {}
    for at, piece in enumerate(pieces):
        table, rows = _table_of(manifest, piece), range(piece.start, piece.stop)
        if table.keyed:
            rows, key_blocks = key_ranges[at] = find_range(directory, manifest, piece)
            blocks.update(key_blocks)
        start, stop = rows.start * table.row_bytes, rows.stop * table.row_bytes
        row_counts.append(len(rows))
        blocks.update(blocks_of(manifest, "rows", piece.table, start, stop))
        offsets.append(data.extents[piece.table].offset + start)
    zch_tables = sorted({piece.table for piece in pieces} & data.id_maps.keys())
    for name in zch_tables:
        blocks.update(blocks_of(manifest, "id_map", name))

    buffer = np.frombuffer(directory.files.map(manifest, sorted(blocks)), np.uint8)
    id_maps = {}
    for name in zch_tables:
        stored = buffer[data.id_maps[name].offset :][: data.id_maps[name].size]
        id_maps[name] = IdMap(*stored.view("<i8").reshape(2, -1))
        check_id_map(manifest.schema.by_name[name], id_maps[name])
    indexes = {at: mapped_index(buffer, manifest, pieces[at], key_ranges[at]) for at in key_ranges}
    return MappedRows(buffer, tuple(offsets), id_maps, tuple(row_counts), indexes)


def read_rows(
    directory: ModelDirectory, manifest: Manifest, table: str
) -> Iterator[NDArray[np.uint8]]:
    """A full version's packed rows in order, as read-only `[n, row_bytes]` chunks."""
    row_bytes, data = manifest.schema.by_name[table].row_bytes, b""
    for block in directory.read_part(manifest, "rows", table):
        data += block
        whole = len(data) - len(data) % row_bytes  # A block may end inside a row.
        yield np.frombuffer(data, np.uint8, whole).reshape(-1, row_bytes)
        data = data[whole:]


def _table_of(manifest: Manifest, piece: Piece) -> Table:
    table = manifest.schema.by_name.get(piece.table)
    if table is None or not 0 <= piece.start < piece.stop <= table.span:
        raise InvalidModel(
            f"version {manifest.version} has no rows {piece.start} to {piece.stop - 1} "
            f"of table {piece.table!r}"
        )
    return table
