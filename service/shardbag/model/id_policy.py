"""The row that a raw 64-bit id names, under each of a table's `ids` policies."""

import numpy as np
from numpy.typing import NDArray

from shardbag.base.jagged import Integers
from shardbag.model.schema import IdPolicy

SKIPPED = -1


def rows_of(policy: IdPolicy, ids: Integers, num_rows: int | Integers) -> NDArray[np.int64]:
    """`num_rows` is one count, or one for each id. Exact and ZCH ids come back as they are."""
    signed, counts = ids.astype(np.int64, copy=False), np.asarray(num_rows, np.int64)
    if policy == "modulo":
        return signed % counts
    if policy == "modulo_unsigned":
        return (signed.view(np.uint64) % counts.view(np.uint64)).view(np.int64)
    if policy == "skip":
        return np.where(signed.view(np.uint64) < counts.view(np.uint64), signed, SKIPPED)
    return signed
