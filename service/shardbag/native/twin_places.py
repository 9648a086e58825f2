"""`places.c` in NumPy: its reference, and its stand-in where there is no compiler.

A run is the ids of one piece. As in `twin_rows`, every array is contiguous, and one of the wrong
shape raises ValueError.
"""

import numpy as np
from numpy.typing import NDArray

from shardbag.base.jagged import Integers, as_unsigned, first_outside, offsets_of, take_runs
from shardbag.native.twin_rows import check_array

_BAD_RUNS = "the runs do not fit the arrays"


def copy_runs(
    values: NDArray[np.int32],
    starts: Integers,
    stops: Integers,
    limits: NDArray[np.uint64] | None,
    out: NDArray[np.int32],
) -> bool:
    """Fill `out` with each `values[start:stop]`. True if all are in `range(their run's limit)`."""
    check_array("values", values, 1, (np.int32,))
    if len(starts) != len(stops) or (limits is not None and len(limits) != len(starts)):
        raise ValueError(_BAD_RUNS)
    counts = stops.astype(np.int64) - starts
    if ((starts < 0) | (counts < 0) | (stops > len(values))).any() or counts.sum() != len(out):
        raise ValueError(_BAD_RUNS)
    if len(out):
        out[:] = take_runs(values, starts, counts)
    return limits is None or first_outside(out, offsets_of(counts), limits.clip(max=2**31)) is None


def find_places(
    ids: NDArray[np.int32],
    bounds: Integers,
    first_rows: Integers,
    is_moved: NDArray[np.uint8],
    moved_by: NDArray[np.int32],
    out: NDArray[np.int32],
) -> None:
    """Fill `out` with `id + moved_by[its run's first row + id]`, which may wrap around.

    `is_moved` has a bit for each row, lowest first, and a row whose bit is clear stays in its
    place. The bits fit in a cache that `moved_by` does not.
    """
    check_array("ids", ids, 1, (np.int32,))
    if len(bounds) != len(first_rows) + 1 or bounds[0] or not bounds[-1] == len(ids) == len(out):
        raise ValueError(_BAD_RUNS)
    rows = first_rows.astype(np.int64).repeat(np.diff(bounds)) + ids
    if (as_unsigned(rows) >= len(moved_by)).any() or 8 * len(is_moved) < len(moved_by):
        raise ValueError(_BAD_RUNS)
    (moved,) = (is_moved[rows >> 3] >> (rows & 7) & 1).nonzero()
    out[:] = ids
    out[moved] += moved_by[rows[moved]]
