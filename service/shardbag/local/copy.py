"""`Copy`: one table's rows, held by another process than its shards."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardbag.model.keys import KeyIndex
from shardbag.model.schema import Table


class Copy(NamedTuple):
    """All of a table's stored rows, as the version with this uid has them. They never change."""

    table: Table
    content_id: bytes
    version_uid: str
    rows: NDArray[np.uint8]
    """For a keyed table: the row of each key, and then those that unknown keys get."""
    key_index: KeyIndex | None = None

    @property
    def nbytes(self) -> int:
        arrays = self.key_index[:2] if self.key_index else ()
        return self.rows.nbytes + sum(array.nbytes for array in arrays)
