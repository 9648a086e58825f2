"""`rows.c` in NumPy: its reference, and its stand-in where there is no compiler.

Ids and lengths are int32 or int64, and every array is contiguous. Anything out of range or of the
wrong shape raises ValueError, which may leave `out` partly written.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardbag.model.schema import SCALE_AND_BIAS_BYTES, Dtype
from shardbag.native.lookup import TableLookup

_BITS = {"fp32": 32, "fp16": 16, "int8": 8, "int4": 4}
_FLOATS = {"fp32": "<f4", "fp16": "<f2"}
INTEGERS = (np.int32, np.int64)
# Bounds the rows that are widened at once, however long a bag is.
_CHUNK_VALUES = 2**18


def pool(
    lookups: Sequence[TableLookup],
    ids: NDArray[Any],
    lengths: NDArray[Any],
    weights: NDArray[np.float32] | None,
    out: NDArray[Any],
) -> bool:
    """Write each lookup's sums into its columns of the `[batch, width]` float32 or float16 `out`.

    Sums are in fp32, in id order, and are narrowed once. False if a float16 one is not finite.
    """
    check_array("ids", ids, 1, INTEGERS)
    check_array("lengths", lengths, 1, INTEGERS)
    _check_out(out)
    if weights is not None:
        check_array("weights", weights, 1, (np.float32,))
        if len(weights) != len(ids):
            raise ValueError("weights must be as many as ids")
    batch, width = out.shape
    if len(lengths) % batch if batch else len(lengths):
        raise ValueError("lengths must hold a whole batch for each key")
    for lookup in lookups:
        _check_rows(lookup.rows, lookup.dtype, lookup.dim)
        if lookup.key < 0 or (batch and lookup.key >= len(lengths) // batch):
            raise ValueError("a key is out of range")
        if not 0 <= lookup.column <= width - lookup.dim:
            raise ValueError("a lookup's columns are outside out")
    # A copy, as another thread may be rewriting the caller's.
    lengths = lengths.astype(np.int64)
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    if lengths.min(initial=0) < 0 or max(lengths.max(initial=0), offsets[-1]) > len(ids):
        raise ValueError("lengths are negative, or add up to more than the ids")
    finite = True
    with np.errstate(over="ignore", invalid="ignore"):
        for lookup in lookups:
            bags = offsets[lookup.key * batch : (lookup.key + 1) * batch + 1]
            if lookup.is_weighted and weights is None and bags[-1] > bags[0]:
                raise ValueError("a weighted lookup needs weights")
            sums = _sum_bags(lookup, ids, bags, weights if lookup.is_weighted else None)
            if lookup.is_mean:
                sums /= np.maximum(np.diff(bags), 1).astype(np.float32)[:, None]
            finite &= _write(sums, out[:, lookup.column : lookup.column + lookup.dim])
    return finite


def gather(
    rows: NDArray[np.uint8], dtype: Dtype, dim: int, ids: NDArray[Any], out: NDArray[Any]
) -> bool:
    """Write the rows' values into the `[len(ids), dim]` `out`. False as for `pool`."""
    check_array("ids", ids, 1, INTEGERS)
    _check_out(out)
    _check_rows(rows, dtype, dim)
    if out.shape != (len(ids), dim):
        raise ValueError("out must be [len(ids), dim]")
    finite, step = True, max(1, _CHUNK_VALUES // dim)
    with np.errstate(over="ignore", invalid="ignore"):
        for start in range(0, len(ids), step):
            part = slice(start, start + step)
            finite &= _write(_values(rows, dtype, dim, ids[part].copy()), out[part])
    return finite


def place(block: NDArray[np.uint8], dtype: Dtype, spans: NDArray[Any], out: NDArray[Any]) -> bool:
    """Unpack stored rows that lie side by side in `block`, into columns of `out`.

    Each row of `spans` is a byte offset in the block's rows, a dim, and a column of `out`.
    False as for `pool`.
    """
    check_array("block", block, 2, (np.uint8,))
    check_array("spans", spans, 2, INTEGERS)
    _check_out(out)
    if spans.shape[1] != 3 or len(block) != len(out):
        raise ValueError("spans must have three columns, and out as many rows as the block")
    finite = True
    with np.errstate(over="ignore", invalid="ignore"):
        for offset, dim, column in spans.tolist() if len(out) else ():
            _check_dim(dtype, dim, block.shape[1] - offset)
            if offset < 0 or not 0 <= column <= out.shape[1] - dim:
                raise ValueError("a span is outside the block or out")
            finite &= _write(_unpack(block[:, offset:], dtype, dim), out[:, column : column + dim])
    return finite


def are_finite(halves: NDArray[Any]) -> bool:
    """Whether a float16 matrix has no infinity and no NaN."""
    check_array("halves", halves, 2, (np.float16,))
    return _are_finite(halves)


def _sum_bags(
    lookup: TableLookup,
    ids: NDArray[Any],
    offsets: NDArray[np.int64],
    weights: NDArray[np.float32] | None,
) -> NDArray[np.float32]:
    """Sum bags of one length together. `reduceat` would add in another order, and is slower."""
    lengths, dim = np.diff(offsets), lookup.dim
    sums = np.zeros((len(lengths), dim), np.float32)
    for length in np.unique(lengths).tolist():
        bags = np.flatnonzero(lengths == length)
        starts, step = offsets[bags], max(1, _CHUNK_VALUES // (len(bags) * dim))
        total = np.zeros((len(bags), dim), np.float32)
        for first in range(0, length, step):
            places = (np.arange(first, min(first + step, length))[:, None] + starts).ravel()
            values = _values(lookup.rows, lookup.dtype, dim, ids[places])
            values = values.astype(np.float32, copy=False)
            if weights is not None:
                values *= weights[places, None]
            layers = values.reshape(-1, len(bags), dim)
            layers[0] += total
            # NumPy adds in order along a slow axis, but pairwise when that is the only one.
            total = layers.sum(axis=0) if total.size > 1 else layers.cumsum(axis=0)[-1]
        sums[bags] = total
    return sums


def _values(rows: NDArray[np.uint8], dtype: Dtype, dim: int, ids: NDArray[Any]) -> NDArray[Any]:
    if ids.min() < 0 or ids.max() >= len(rows):
        raise ValueError("an id is out of range")
    return _unpack(rows.take(ids, axis=0), dtype, dim)


def _unpack(rows: NDArray[np.uint8], dtype: Dtype, dim: int) -> NDArray[Any]:
    if dtype in _FLOATS:
        return rows[:, : dim * _BITS[dtype] // 8].view(_FLOATS[dtype])
    header = rows[:, :SCALE_AND_BIAS_BYTES].view("<f2").astype(np.float32)
    codes = rows[:, SCALE_AND_BIAS_BYTES:][:, :dim]
    if dtype == "int4":
        codes = np.stack([codes & 15, codes >> 4], axis=2).reshape(len(rows), -1)
    values: NDArray[np.float32] = codes[:, :dim] * header[:, :1] + header[:, 1:]
    return values


def _write(values: NDArray[Any], out: NDArray[Any]) -> bool:
    out[...] = values
    return out.dtype == np.float32 or _are_finite(out)


def _are_finite(halves: NDArray[Any]) -> bool:
    # As integers, infinities and NaNs are the largest values of each sign. That is far quicker
    # to find than with isfinite, which NumPy does not vectorize for fp16.
    positive, negative = halves.view(np.int16).max(initial=0), halves.view(np.uint16).max(initial=0)
    return bool(positive < 0x7C00 and negative < 0xFC00)


def check_array(name: str, array: NDArray[Any], ndim: int, dtypes: tuple[type, ...]) -> None:
    if array.ndim != ndim or array.dtype not in dtypes or not array.flags.c_contiguous:
        raise ValueError(f"{name} has the wrong dtype or shape, or is not contiguous")


def _check_out(out: NDArray[Any]) -> None:
    check_array("out", out, 2, (np.float32, np.float16))
    if not out.flags.writeable:
        raise ValueError("out is read-only")


def _check_rows(rows: NDArray[np.uint8], dtype: Dtype, dim: int) -> None:
    check_array("rows", rows, 2, (np.uint8,))
    _check_dim(dtype, dim, rows.shape[1])


def _check_dim(dtype: Dtype, dim: int, row_bytes: int) -> None:
    if dtype not in _BITS:
        raise ValueError("dtype must be fp32, fp16, int8 or int4")
    header = 0 if dtype in _FLOATS else SCALE_AND_BIAS_BYTES
    if dim < 1 or header + (dim * _BITS[dtype] + 7) // 8 > row_bytes:
        raise ValueError("dim does not fit the rows")
