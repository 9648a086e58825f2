"""The map from raw ids to rows of a zero-collision hashing (ZCH) table."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import InvalidModel
from shardbag.base.jagged import Integers
from shardbag.model.keyed import rank_of


class IdMap(NamedTuple):
    """`raw_ids` is sorted, and as long as the table. `raw_ids[i]` has row `rows[i]`."""

    raw_ids: NDArray[np.int64]
    rows: NDArray[np.int64]

    def rows_of(self, ids: Integers) -> NDArray[np.int64]:
        """As in TorchRec, ids that are not in the map share the table's last row."""
        found = self.raw_ids[:-1].searchsorted(ids)
        return np.where(self.raw_ids[found] == ids, self.rows[found], len(self.rows) - 1)


class KeysByRow(NamedTuple):
    """The map of a ZCH table that was sharded, turned around, so that the table can be keyed."""

    keys: NDArray[np.int64]
    is_used: NDArray[np.bool_]
    strays: NDArray[np.int64]
    """Ids in the map of a rank to which TorchRec does not send them. They count as unknown."""

    @property
    def total(self) -> int:
        return int(np.count_nonzero(self.is_used))

    def in_rows(self, start: int, stop: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """The keys of those rows of a range that are in use, and which rows they are."""
        is_used = self.is_used[start:stop]
        return self.keys[start:stop][is_used], is_used


def keys_by_row(joined: IdMap, cuts: Sequence[int], input_hash_size: int) -> KeysByRow:
    """`joined` has each rank's map in turn. Rank `r` has rows `cuts[r]` up to `cuts[r + 1]`."""
    keys, is_used, strays = np.zeros(cuts[-1], np.int64), np.zeros(cuts[-1], np.bool_), []
    for rank, (start, stop) in enumerate(pairwise(cuts)):
        raw_ids, rows = joined.raw_ids[start:stop], joined.rows[start:stop]
        is_sorted = not (raw_ids[1:] < raw_ids[:-1]).any()
        if not is_sorted or not np.array_equal(np.sort(rows), np.arange(start, stop)):
            raise InvalidModel(
                f"the ZCH map of rank {rank} does not fit rows {start} to {stop - 1}"
            )
        # Unused slots all hold the largest id, and a search for it finds the first of them.
        is_first = np.concatenate([[True], raw_ids[1:] != raw_ids[:-1]])
        is_sent_here = rank_of(raw_ids, input_hash_size, len(cuts) - 1) == rank
        strays.append(raw_ids[~is_sent_here & (raw_ids != np.iinfo(np.int64).max)])
        keys[rows], is_used[rows] = raw_ids, is_first & is_sent_here
    return KeysByRow(keys, is_used, np.concatenate(strays))
