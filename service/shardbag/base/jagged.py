"""Array operations on runs of a flat array, with no Python loop for each element."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T", bound=np.generic)
Integers = NDArray[np.signedinteger[Any]]

NO_LIMIT = 2**64 - 1

# From this mean length on, slicing each run costs less than building an index of every element.
_LONG_RUN = 64
# Up to this many numbers, Python adds them in less time than NumPy takes to start.
_FEW = 128


def offsets_of(lengths: Integers) -> NDArray[np.int64]:
    """Where each run starts, and where the last one ends: [2, 0, 1] gives [0, 2, 2, 3]."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    offsets[1:] = lengths
    return np.add.accumulate(offsets, out=offsets)


def as_unsigned(values: Integers) -> NDArray[np.unsignedinteger[Any]]:
    """The same bits, so that one comparison finds both negative and too large numbers."""
    return values.view(np.uint32 if values.itemsize == 4 else np.uint64)


def are_lengths_of(lengths: Integers, count: int) -> bool:
    """Whether none is negative, and they sum to `count`."""
    if len(lengths) <= _FEW:
        return sum(few := lengths.tolist()) == count and (not few or min(few) >= 0)
    # Bounding each length first keeps the sum from wrapping around.
    largest = np.maximum.reduce(as_unsigned(lengths))
    return bool(largest <= count and np.add.reduce(lengths, dtype=np.int64) == count)


def count_by_bag(flags: NDArray[np.bool_], lengths: Integers) -> NDArray[np.int32]:
    """How many flags are set in each run: [1, 0, 1] in runs of [2, 0, 1] gives [1, 0, 1]."""
    return np.diff(np.flatnonzero(flags).searchsorted(offsets_of(lengths))).astype(np.int32)


def take_runs(values: NDArray[T], starts: Integers, counts: Integers) -> NDArray[T]:
    """Join `values[start : start + count]` for each start and count."""
    ends = counts.cumsum()
    total = int(ends[-1])
    if total >= _LONG_RUN * len(counts):
        runs = zip(starts.tolist(), (starts + counts).tolist(), strict=True)
        return np.concatenate([values[start:stop] for start, stop in runs])
    index = (starts - ends + counts).repeat(counts)
    index += np.arange(total)
    taken: NDArray[T] = values.take(index)
    return taken


def first_outside(ids: Integers, bounds: Integers, limits: NDArray[np.uint64]) -> int | None:
    """The position of the first id that is not in `range(limit)`, given a limit for each run.

    Run `i` is `ids[bounds[i] : bounds[i + 1]]`. One whose limit is NO_LIMIT may hold any id.
    """
    if not len(ids):
        return None
    unsigned = as_unsigned(ids)
    # A negative int32 must not pass for a row of a table that has more than 2^31.
    reach = np.minimum(limits, 2**31) if ids.itemsize == 4 else limits
    starts = bounds[:-1]
    if starts[-1] == len(ids):
        starts = starts[: starts.searchsorted(len(ids))]
    # reduceat gives an empty run its neighbour's first id, so this can only raise a false alarm.
    if not np.count_nonzero(np.maximum.reduceat(unsigned, starts) >= reach[: len(starts)]):
        return None
    counts = np.diff(bounds)
    outside = np.flatnonzero(
        (unsigned >= reach.repeat(counts)) & (limits != NO_LIMIT).repeat(counts)
    )
    return int(outside[0]) if len(outside) else None
