"""`bags.c` in NumPy: its reference, and its stand-in where there is no compiler.

Bags are key-major, with equally many for each key. As in `twin_rows`, every array is contiguous,
and one of the wrong shape raises ValueError.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardbag.base.jagged import (
    Integers,
    are_lengths_of,
    as_unsigned,
    first_outside,
    offsets_of,
    take_runs,
)
from shardbag.native.twin_rows import INTEGERS, check_array

BagArrays = tuple[Integers, Integers, NDArray[np.float32] | None]
"""Ids, lengths and weights."""

ALL_ROWS = -1

_BAD_BAGS = "the lengths, offsets or keys do not fit the arrays"


class ByteBuffer(bytearray):
    """Given a size, memory to write a message into.

    The compiled one starts with any contents, and `bytes()` of it shares its memory, so all of it
    must be written before that, and none after.
    """

    def lend(self, size: int) -> "ByteBuffer | None":
        """Its first `size` bytes, unless an earlier loan, or a view or `bytes()` of one, is alive.

        Only the compiled one can tell, so this one never lends.
        """
        return None


def check_bags(
    ids: Integers,
    lengths: Integers,
    limits: NDArray[np.uint64] | None = None,
    offsets: NDArray[np.int32] | None = None,
) -> bool:
    """Whether the lengths cut up exactly these ids, and each key's are in `range(its limit)`.

    A key whose limit is `NO_LIMIT` may have any id. If all is well, it fills `offsets`.
    """
    check_array("ids", ids, 1, INTEGERS)
    check_array("lengths", lengths, 1, INTEGERS)
    if limits is not None and (len(lengths) % len(limits) if len(limits) else len(lengths)):
        raise ValueError(_BAD_BAGS)
    if offsets is not None and len(offsets) != len(lengths) + 1:
        raise ValueError(_BAD_BAGS)
    if not are_lengths_of(lengths, len(ids)):
        return False
    if limits is None and offsets is None:
        return True
    starts = offsets_of(lengths)
    if offsets is not None:
        offsets[:] = starts
    if limits is None or not len(ids):
        return True
    return first_outside(ids, starts[:: len(lengths) // len(limits)], limits) is None


def take_bags(
    ids: Integers,
    offsets: Integers,
    weights: NDArray[np.float32] | None,
    picks: Integers,
    out: BagArrays,
) -> int:
    """Copy some keys' bags to `out`, whose ids have room for all of theirs. Returns the ids kept.

    Each row of `picks` is a key, a first row and a number of rows. Only ids in that range are
    kept, counted from its start: for rows 4 to 7, [[1, 5], [6], [2]] become [[1], [2], []].
    With `ALL_ROWS` every id is kept as it is, or as its low bits if `out`'s are narrower.
    """
    out_ids, out_lengths, out_weights = out
    check_array("ids", ids, 1, INTEGERS)
    if (
        not len(picks)
        or len(out_lengths) % len(picks)
        or (weights is None and out_weights is not None)
    ):
        raise ValueError(_BAD_BAGS)
    if not (batch := len(out_lengths) // len(picks)):
        return 0
    keys, first_rows, num_rows = picks.T
    if keys.min() < 0 or keys.max() >= (len(offsets) - 1) // batch:
        raise ValueError(_BAD_BAGS)
    ends = offsets[keys[:, None] * batch + np.arange(batch + 1)].astype(np.int64)
    lengths, starts, counts = np.diff(ends).ravel(), ends[:, 0], ends[:, -1] - ends[:, 0]
    if min(lengths.min(), starts.min()) < 0 or ends.max() > len(ids):
        raise ValueError(_BAD_BAGS)
    taken = take_runs(ids, starts, counts)
    kept: Any = slice(None)
    if (is_cut := num_rows != ALL_ROWS).any():
        taken = taken - (first_rows * is_cut).astype(np.int64).repeat(counts)
        is_inside = as_unsigned(taken) < as_unsigned(num_rows.astype(np.int64)).repeat(counts)
        (kept,) = (is_inside | ~is_cut.repeat(counts)).nonzero()
        lengths = np.diff(kept.searchsorted(offsets_of(lengths)))
    out_lengths[:], count = lengths, len(taken := taken[kept])
    out_ids[:count] = taken
    if weights is not None and out_weights is not None:
        out_weights[:count] = take_runs(weights, starts, counts)[kept]
    return count


def join_bags(members: Sequence[BagArrays], keys: int, out: BagArrays) -> None:
    """For each key, put the bags of every member in turn in `out`, which they fill exactly.

    If `out` has weights, so must each member that has an id.
    """
    out_ids, out_lengths, out_weights = out
    for ids, lengths, weights in members:
        is_weighed = out_weights is None or len(ids) == (0 if weights is None else len(weights))
        if keys < 1 or len(lengths) % keys or ids.itemsize > out_ids.itemsize or not is_weighed:
            raise ValueError(_BAD_BAGS)
    totals = [len(ids) for ids, _, _ in members]
    by_key = [lengths.reshape(keys, -1) for _, lengths, _ in members]
    joined = np.concatenate(by_key, axis=1)
    edges = offsets_of(np.array([each.shape[1] for each in by_key]))
    running = np.zeros((keys, joined.shape[1] + 1), np.int64)
    np.cumsum(joined, axis=1, out=running[:, 1:])
    counts = np.diff(running[:, edges])  # [key, member]
    fits = joined.size == len(out_lengths) and sum(totals) == len(out_ids)
    if (
        not fits
        or counts.sum(axis=0).tolist() != totals
        or as_unsigned(joined).max(initial=0) > len(out_ids)
    ):
        raise ValueError(_BAD_BAGS)
    runs = (counts.T.cumsum().reshape(len(members), -1).T - counts).ravel(), counts.ravel()
    out_lengths[:] = joined.ravel()
    out_ids[:] = take_runs(np.concatenate([ids for ids, _, _ in members]), *runs)
    if out_weights is not None and len(out_ids):
        given = [weights for _, _, weights in members if weights is not None]
        out_weights[:] = take_runs(np.concatenate(given), *runs)


def scatter(
    block: NDArray[Any], lengths: Integers, columns: Integers, out: NDArray[Any], adds: bool
) -> None:
    """Put or add each row of `block` in its place in `out`. Both are float32, or both bytes.

    The block has a row for each bag with an id, sample-major. Key `k`'s go from `columns[k]`.
    """
    check_array("out", out, 2, (np.float32,) if adds else (np.float32, np.uint8))
    check_array("block", block, 2, (out.dtype.type,))
    if not len(columns) or len(lengths) != len(columns) * len(out):
        raise ValueError(_BAD_BAGS)
    samples, keys = lengths.reshape(len(columns), -1).T.nonzero()
    starts, dim, step = columns.take(keys), block.shape[1], out.itemsize
    if len(starts) != len(block) or ((starts < 0) | (starts > out.shape[1] - dim)).any():
        raise ValueError(_BAD_BAGS)
    if not len(block):
        return
    # Row i of this view is the `dim` values from flat position i, so any mix of dims is indexable.
    windows = np.ndarray((out.size - dim + 1, dim), out.dtype, out, strides=(step, step))
    if adds:
        with np.errstate(over="ignore", invalid="ignore"):
            windows[samples * out.shape[1] + starts] += block
    else:
        windows[samples * out.shape[1] + starts] = block
