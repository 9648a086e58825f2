"""`keys.c` in NumPy: its reference, and its stand-in where there is no compiler."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from shardbag.base.jagged import Integers
from shardbag.model.keys import KeyIndex, mix
from shardbag.native.twin_rows import INTEGERS, check_array

NOT_FOUND = -1

_BAD_KEYS = "the bounds or indexes do not fit the keys"


def mix_keys(keys: Integers, out: NDArray[np.int64]) -> None:
    """Fill `out` with the bits of each key's mix."""
    check_array("keys", keys, 1, INTEGERS)
    check_array("out", out, 1, (np.int64,))
    if len(out) != len(keys):
        raise ValueError(_BAD_KEYS)
    out[:] = mix(keys).view(np.int64)


def find_keys(
    indexes: Sequence[KeyIndex], mixed: Integers, bounds: Integers, rows: NDArray[np.int32]
) -> int:
    """Look `mixed[bounds[i] : bounds[i + 1]]` up in `indexes[i]`. Returns how many have no row.

    Only keys whose entry in `rows` is `NOT_FOUND` are looked up, so indexes can be tried in turn.
    """
    check_array("mixed", mixed, 1, (np.int64,))
    check_array("bounds", bounds, 1, INTEGERS)
    check_array("rows", rows, 1, (np.int32,))
    ends = bounds.tolist()
    fits = len(ends) == len(indexes) + 1 and len(rows) == len(mixed)
    if not fits or ends[0] or ends[-1] != len(mixed) or ends != sorted(ends):
        raise ValueError(_BAD_KEYS)
    for index, (start, stop) in zip(indexes, pairwise(ends), strict=True):
        if index.rows is not None and len(index.rows) != len(index.keys):
            raise ValueError(_BAD_KEYS)
        if len(index.keys):
            wanted, own = mixed[start:stop].view(np.uint64), rows[start:stop]
            at = np.minimum(index.keys.searchsorted(wanted), len(index.keys) - 1)
            is_new = (index.keys[at] == wanted) & (own == NOT_FOUND)
            own[is_new] = at[is_new] if index.rows is None else index.rows[at[is_new]]
    return int(np.count_nonzero(rows == NOT_FOUND))
