"""The map from raw ids to rows of a zero-collision hashing (ZCH) table."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardbag.base.jagged import Integers


class IdMap(NamedTuple):
    """`raw_ids` is sorted, and as long as the table. `raw_ids[i]` has row `rows[i]`."""

    raw_ids: NDArray[np.int64]
    rows: NDArray[np.int64]

    def rows_of(self, ids: Integers) -> NDArray[np.int64]:
        """As in TorchRec, ids that are not in the map share the table's last row."""
        found = self.raw_ids[:-1].searchsorted(ids)
        return np.where(self.raw_ids[found] == ids, self.rows[found], len(self.rows) - 1)
