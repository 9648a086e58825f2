"""Builds a table's copy from the ranges of it that shards send."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from shardbag.local.copy import Copy
from shardbag.model.cost import held_row_bytes
from shardbag.model.keys import KEY_BYTES, KeyIndex, MixedKeys, key_span
from shardbag.model.plan import Piece
from shardbag.model.schema import Table
from shardbag.store.changes import TableChange
from shardbag.store.packing import pack_fallback_rows

Bytes = NDArray[np.uint8]


class PieceRange(NamedTuple):
    """A part of a piece to ask for, counted from the piece's start."""

    piece: Piece
    start: int
    stop: int
    nbytes: int
    """About how many bytes it has."""


class TableReceiver(Protocol):
    """One table on its way. With an `outdated` copy, shards may send only what has changed."""

    table: Table
    outdated: Copy | None

    def ranges(self, pieces: Sequence[Piece], nbytes: int) -> list[PieceRange]:
        """Ranges of about `nbytes` each, which cover the pieces."""

    def store(self, asked: PieceRange, count: int, deleted: int, data: Bytes) -> Bytes:
        """Take a range's reply from the start of `data`, and give the rest."""

    def finish(self, content_id: bytes, version_uid: str) -> Copy: ...


class RowReceiver:
    """The TableReceiver of a table that is not keyed."""

    def __init__(self, table: Table, outdated: Copy | None) -> None:
        self.table, self.outdated = table, outdated
        # Not in place, since lookups that are under way may still pool the old rows.
        self._rows = np.empty((table.num_embeddings, table.row_bytes), np.uint8)

    def ranges(self, pieces: Sequence[Piece], nbytes: int) -> list[PieceRange]:
        step = max(1, nbytes // self.table.row_bytes)
        return [
            PieceRange(piece, start, stop, (stop - start) * self.table.row_bytes)
            for piece in pieces
            for start, stop in pairwise([*range(0, piece.rows, step), piece.rows])
        ]

    def store(self, asked: PieceRange, count: int, deleted: int, data: Bytes) -> Bytes:
        rows = slice(asked.piece.start + asked.start, asked.piece.start + asked.stop)
        target = self._rows[rows]
        changed: slice | NDArray[np.uint32] = slice(None)
        if count != len(target) and self.outdated:
            target[:] = self.outdated.rows[rows]
            changed, data = data[: 4 * count].view("<u4"), data[4 * count :]
        size = count * target.shape[1]
        target[changed] = data[:size].reshape(count, target.shape[1])
        return data[size:]

    def finish(self, content_id: bytes, version_uid: str) -> Copy:
        return Copy(self.table, content_id, version_uid, self._rows)


class KeyReceiver:
    """The TableReceiver of a keyed table, which has `count` keys."""

    def __init__(self, table: Table, outdated: Copy | None, count: int) -> None:
        self.table, self.outdated, self._count = table, outdated, count
        self._parts: dict[int, tuple[MixedKeys, Bytes]] = {}

    def ranges(self, pieces: Sequence[Piece], nbytes: int) -> list[PieceRange]:
        ranges = []
        for piece in pieces:
            size = self._count * held_row_bytes(self.table) * piece.rows // self.table.span
            parts = min(size // nbytes + 1, piece.rows)
            cuts = pairwise(piece.rows * at // parts for at in range(parts + 1))
            ranges += [PieceRange(piece, start, stop, size // parts) for start, stop in cuts]
        return ranges

    def store(self, asked: PieceRange, count: int, deleted: int, data: Bytes) -> Bytes:
        sizes = [count * KEY_BYTES, count * self.table.row_bytes, max(deleted, 0) * KEY_BYTES]
        keys, rows, gone, rest = np.split(data, np.cumsum(sizes))
        sent = TableChange(
            keys.view("<u8").reshape(count),
            rows.reshape(count, self.table.row_bytes),
            gone.view("<u8").reshape(max(deleted, 0)),
        )
        start, part = asked.piece.start + asked.start, (sent.ids, sent.rows)
        if deleted >= 0:
            if not (self.outdated and self.outdated.key_index):
                raise ValueError("only changes came")
            old_keys = self.outdated.key_index.keys
            old = key_span(old_keys, start, asked.piece.start + asked.stop)
            part = sent.applied_to(old_keys[old], self.outdated.rows[old])
        self._parts[start] = part
        return rest

    def finish(self, content_id: bytes, version_uid: str) -> Copy:
        keys, rows = zip(*(self._parts[start] for start in sorted(self._parts)), strict=True)
        stored = np.concatenate([*rows, pack_fallback_rows(self.table)])
        return Copy(self.table, content_id, version_uid, stored, KeyIndex.of(np.concatenate(keys)))
