"""What a row update does to one table, and what several do together."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardbag.model.schema import Table

Rows = NDArray[np.uint8]


class TableChange(NamedTuple):
    """Ids are int64 row numbers or, in a keyed table, uint64 mixed keys. None occurs twice."""

    ids: NDArray[Any]
    """Rising. They are inserted or replaced."""
    rows: Rows
    """Their packed rows."""
    deleted: NDArray[Any]
    """Rising. Only a keyed table has any."""

    @classmethod
    def empty(cls, table: Table) -> "TableChange":
        ids = np.empty(0, np.uint64 if table.keyed else np.int64)
        return cls(ids, np.empty((0, table.row_bytes), np.uint8), ids)

    @property
    def touched(self) -> NDArray[Any]:
        return np.concatenate([self.ids, self.deleted])

    def take(self, written: Any, deleted: Any) -> "TableChange":
        """The part at these positions, given as slices or masks."""
        return TableChange(self.ids[written], self.rows[written], self.deleted[deleted])

    def split_after(self, last: Any) -> tuple["TableChange", "TableChange"]:
        """The changes to ids up to `last`, and the rest."""
        cuts = [ids.searchsorted(last, "right") for ids in (self.ids, self.deleted)]
        return self.take(*map(slice, cuts)), self.take(*(slice(cut, None) for cut in cuts))

    def applied_to(self, ids: NDArray[Any], rows: Rows) -> tuple[NDArray[Any], Rows]:
        """Rising ids and their rows, after this change."""
        if not len(self.ids) and not len(self.deleted):
            return ids, rows
        is_kept = ~np.isin(ids, self.touched, assume_unique=True)
        ids, rows = ids[is_kept], rows[is_kept]
        at = ids.searchsorted(self.ids)
        return np.insert(ids, at, self.ids), np.insert(rows, at, self.rows, axis=0)


Update = dict[str, TableChange]
"""By the name of each table that it changes."""


def merge_changes(changes: Sequence[TableChange]) -> TableChange:
    """One change that does what these do in turn: the last word on each id counts."""
    latest_first = changes[::-1]
    touched = np.concatenate([change.touched for change in latest_first])
    is_last = np.zeros(len(touched), np.bool_)
    is_last[np.unique(touched, return_index=True)[1]] = True
    sizes = [len(ids) for change in latest_first for ids in (change.ids, change.deleted)]
    masks = np.split(is_last, np.cumsum(sizes)[:-1])
    kept = map(TableChange.take, latest_first, masks[0::2], masks[1::2])
    ids, rows, deleted = map(np.concatenate, zip(*kept, strict=True))
    order = ids.argsort()
    return TableChange(ids[order], rows[order], np.sort(deleted))
