"""Reads a full version's keyed tables: one range of the mix for a shard, or all of it in turn."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardbag.base.errors import InvalidModel
from shardbag.model.keys import (
    KEY_BYTES,
    KEY_RANGE,
    RANGE_BITS,
    KeyIndex,
    MixedKeys,
    buckets_of,
    directory_bits,
    key_span,
)
from shardbag.model.plan import Piece
from shardbag.store.blocks import ChecksumBlock, blocks_of
from shardbag.store.directory import ModelDirectory
from shardbag.store.manifest import Manifest

_KEYS_CHECKED_AT_ONCE = 2**16


class StoredRange(NamedTuple):
    """Where a piece's keys are in a full version."""

    rows: range
    blocks: list[ChecksumBlock]
    """Those that hold its keys, and its part of the directory."""


def find_range(directory: ModelDirectory, manifest: Manifest, piece: Piece) -> StoredRange:
    """It reads only a few blocks, at each end of the piece."""
    table, count = piece.table, manifest.row_count(piece.table)
    bits = directory_bits(count)

    def words(part: str, start: int, stop: int) -> MixedKeys:
        spans = directory.read_part(manifest, part, table, KEY_BYTES * start, KEY_BYTES * stop)
        return np.frombuffer(b"".join(spans), "<u8")

    def keys_before(edge: int) -> int:
        if edge in (0, KEY_RANGE):
            return count if edge else 0
        bucket = edge << bits >> RANGE_BITS
        low, high = words("key_directory", bucket, bucket + 2).tolist()
        if not low <= high <= count:
            raise _out_of_order(manifest, table)
        return int(low + key_span(words("keys", low, high), edge, KEY_RANGE).start)

    rows = range(keys_before(piece.start), keys_before(piece.stop))
    first, last = piece.start << bits >> RANGE_BITS, ((piece.stop << bits) - 1) >> RANGE_BITS
    blocks = blocks_of(manifest, "key_directory", table, KEY_BYTES * first, KEY_BYTES * (last + 2))
    blocks += blocks_of(manifest, "keys", table, KEY_BYTES * rows.start, KEY_BYTES * rows.stop)
    return StoredRange(rows, blocks)


def mapped_index(
    buffer: np.ndarray, manifest: Manifest, piece: Piece, stored: StoredRange
) -> KeyIndex:
    """Views of the mapped file, so that the keys take none of the process's own memory."""
    keys, directory = (
        buffer[extent.offset :][: extent.size]
        for extent in (manifest.data.keys[piece.table], manifest.data.key_directories[piece.table])
    )
    own = keys.view("<u8")[stored.rows.start : stored.rows.stop]
    index = KeyIndex(own, directory.view("<i8"), stored.rows.start)
    if not _finds_all(index) or key_span(own, piece.start, piece.stop) != slice(0, len(own)):
        raise _out_of_order(manifest, piece.table)
    return index


def read_keys(directory: ModelDirectory, manifest: Manifest, table: str) -> Iterator[MixedKeys]:
    for block in directory.read_part(manifest, "keys", table):
        yield np.frombuffer(block, "<u8")


def _finds_all(index: KeyIndex) -> bool:
    """Checksums show that the file is as it was written, but not that its writer was right."""
    bits = (len(index.directory) - 1).bit_length() - 1
    for start in range(0, len(index.keys), _KEYS_CHECKED_AT_ONCE):
        keys = index.keys[start : start + _KEYS_CHECKED_AT_ONCE + 1]
        buckets, rows = buckets_of(keys, bits), np.arange(len(keys)) + index.first + start
        is_listed = (index.directory[buckets] <= rows) & (rows < index.directory[buckets + 1])
        if not is_listed.all() or (keys[1:] <= keys[:-1]).any():
            return False
    return True


def _out_of_order(manifest: Manifest, table: str) -> InvalidModel:
    return InvalidModel(
        f"in version {manifest.version}, the keys of table {table!r} are out of order, or do not "
        "match their directory; import it again"
    )
