"""Reads the rows of a full version, checked: mapped for a shard, or streamed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import InvalidModel
from shardbag.model.id_map import IdMap
from shardbag.model.plan import Piece
from shardbag.store.blocks import ChecksumBlock, blocks_of
from shardbag.store.directory import ModelDirectory
from shardbag.store.id_maps import check_id_map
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


def map_pieces(
    directory: ModelDirectory, manifest: Manifest, pieces: Sequence[Piece]
) -> MappedRows:
    """`manifest` is that of a full version: the first of `directory.chain`."""
    if manifest.parent is not None:
        raise InvalidModel(f"version {manifest.version} is a row update, and holds no whole table")
    data = manifest.data
    blocks: set[ChecksumBlock] = set()
    offsets = []
    for piece in pieces:
        start, stop = _span(manifest, piece)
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
    return MappedRows(buffer, tuple(offsets), id_maps)


def read_part(
    directory: ModelDirectory, manifest: Manifest, part: str, table: str
) -> Iterator[bytes]:
    """One part of a table in the data file, a checked block at a time."""
    for block in blocks_of(manifest, part, table):
        data = directory.files.read(manifest.data_path, block)
        block.check(data, directory.files.describe(manifest.data_path))
        yield data


def read_rows(
    directory: ModelDirectory, manifest: Manifest, table: str
) -> Iterator[NDArray[np.uint8]]:
    """A full version's packed rows in order, as read-only `[n, row_bytes]` chunks."""
    row_bytes, data = manifest.schema.by_name[table].row_bytes, b""
    for block in read_part(directory, manifest, "rows", table):
        data += block
        whole = len(data) - len(data) % row_bytes  # A block may end inside a row.
        yield np.frombuffer(data, np.uint8, whole).reshape(-1, row_bytes)
        data = data[whole:]


def _span(manifest: Manifest, piece: Piece) -> tuple[int, int]:
    """The piece's bytes, counted from the start of its table."""
    table = manifest.schema.by_name.get(piece.table)
    if table is None or not 0 <= piece.start < piece.stop <= table.num_embeddings:
        raise InvalidModel(
            f"version {manifest.version} has no rows {piece.start} to {piece.stop - 1} "
            f"of table {piece.table!r}"
        )
    return piece.start * table.row_bytes, piece.stop * table.row_bytes
