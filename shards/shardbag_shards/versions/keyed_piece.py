"""One piece of a keyed table on a shard: which row each key has, in whichever version.

A stored key's row is its position in the file. A key that an update inserts gets a negative row,
from -2 down, and keeps it for as long as this copy of the rows lasts. Whether a row is there in
some version, and where, is the overlay's to say. So all versions share one index.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardbag import native
from shardbag.base.errors import InvalidRequest
from shardbag.model.keyed import Keyed
from shardbag.model.keys import KeyIndex, MixedKeys, key_span
from shardbag.model.plan import Piece
from shardbag.store.changes import TableChange
from shardbag_shards.versions.overlay import RowChange

Rows = NDArray[np.int32]

_NO_KEYS = KeyIndex.of(np.empty(0, np.uint64), np.empty(0, np.int32))
# Recent inserts are kept apart until they are this share of all, so that few updates sort them all.
_RECENT_SHARE = 1 / 8


class InsertedKeys(NamedTuple):
    """The keys that updates have added. It is replaced, never changed, so readers need no lock."""

    older: KeyIndex = _NO_KEYS
    recent: KeyIndex = _NO_KEYS

    @property
    def total(self) -> int:
        return len(self.older.keys) + len(self.recent.keys)


class KeyedPiece:
    """The keys of one piece. One thread adds keys, while any number look them up."""

    def __init__(
        self, piece: Piece, settings: Keyed, stored: KeyIndex, first_fallback: int
    ) -> None:
        self.piece, self.settings, self.stored = piece, settings, stored
        self.first_fallback = first_fallback
        """The place of the first of `settings.fallback_rows`. The others follow it."""
        self.inserted = InsertedKeys()

    def rows_of(self, keys: MixedKeys) -> Rows:
        """`NOT_FOUND` for a key that no version on this copy has had."""
        rows, bounds = np.full(len(keys), native.NOT_FOUND, np.int32), np.array([0, len(keys)])
        for index in (self.stored, *self.inserted):
            native.find_keys([index], keys.view(np.int64), bounds, rows)
        return rows

    def in_range(self, start: int, stop: int, most: int) -> tuple[MixedKeys, Rows]:
        """Every key that has a row, in a range that counts from the piece's start, in order."""
        keys, rows = [], []
        for index in (self.stored, *self.inserted):
            span = key_span(index.keys, self.piece.start + start, self.piece.start + stop)
            if span.stop - span.start > most:
                raise InvalidRequest(f"a range of table {self.piece.table!r} has too many keys")
            keys.append(index.keys[span])
            own = np.arange(span.start, span.stop) if index.rows is None else index.rows[span]
            rows.append(own)
        joined = np.concatenate(keys)
        order = joined.argsort(kind="stable")
        return joined[order], np.concatenate(rows, dtype=np.int32)[order]

    def as_rows(self, change: TableChange) -> RowChange:
        """The same change by row. New keys get their rows now."""
        rows = self.rows_of(change.ids)
        if len(new := np.flatnonzero(rows == native.NOT_FOUND)):
            rows[new] = native.NOT_FOUND - 1 - self.inserted.total - np.arange(len(new))
            self._insert(change.ids[new], rows[new])
        deleted = self.rows_of(change.deleted).astype(np.int64)
        return RowChange(rows.astype(np.int64), change.rows, deleted[deleted != native.NOT_FOUND])

    def _insert(self, keys: MixedKeys, rows: Rows) -> None:
        older, recent = self.inserted.older, _with(self.inserted.recent, keys, rows)
        if len(recent.keys) > _RECENT_SHARE * len(older.keys):
            assert recent.rows is not None
            older, recent = _with(older, recent.keys, recent.rows), _NO_KEYS
        self.inserted = InsertedKeys(older, recent)


def _with(index: KeyIndex, keys: MixedKeys, rows: Rows) -> KeyIndex:
    assert index.rows is not None
    at = index.keys.searchsorted(keys)
    return KeyIndex.of(np.insert(index.keys, at, keys), np.insert(index.rows, at, rows))
