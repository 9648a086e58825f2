"""Rows to and from the bytes that the kernels read.

An int8 or int4 row is an fp16 scale, an fp16 bias and the codes, low nibble first; a value is
code * scale + bias. Rows of every dtype are padded with zeros to `schema.row_bytes`.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import InvalidModel
from shardbag.model.schema import SCALE_AND_BIAS_BYTES, Dtype, Table, row_bytes

_FLOATS = {"fp32": "<f4", "fp16": "<f2"}
_TOP_CODE = {"int8": 255, "int4": 15}
_FP16_MAX = 65504.0
# Small enough for a chunk and its temporaries to stay in the CPU's cache.
_CHUNK_VALUES = 2**18


def chunk_ranges(table: Table, count: int | None = None) -> Iterator[tuple[int, int]]:
    """Ranges that cover the table's rows, or `count` rows, each small enough to pack at once."""
    step = max(1, _CHUNK_VALUES // table.embedding_dim)
    count = table.num_embeddings if count is None else count
    for start in range(0, count, step):
        yield start, min(start + step, count)


def pack_rows(
    rows: NDArray[Any],
    dtype: Dtype,
    *,
    table: str | None = None,
    first_row: int = 0,
    name_row: Callable[[int], str] = "row {}".format,
) -> NDArray[np.uint8]:
    """Turn `[n, dim]` floats into `[n, row_bytes]` bytes, or refuse a value that would be lost.

    The other arguments only tell that error where the rows are from. They count from `first_row`.
    """
    _check_values(rows, dtype, table, lambda row: name_row(first_row + row))
    count, dim = rows.shape
    packed = np.zeros((count, row_bytes(dtype, dim)), np.uint8)
    if dtype in _FLOATS:
        packed.view(_FLOATS[dtype])[:, :dim] = rows
        return packed
    scale, bias, codes = _quantize(rows.astype(np.float32, copy=False), _TOP_CODE[dtype])
    packed.view("<f2")[:, :2] = np.hstack([scale, bias])
    body = packed[:, SCALE_AND_BIAS_BYTES:]
    if dtype == "int8":
        body[:, :dim] = codes
    else:
        body[:, : (dim + 1) // 2] = codes[:, 0::2]
        body[:, : dim // 2] |= codes[:, 1::2] << 4
    return packed


def pack_fallback_rows(table: Table) -> NDArray[np.uint8]:
    """What a keyed table's unknown keys get, rounded as its other rows are."""
    assert table.keyed
    rows = table.keyed.fallback_rows(table.embedding_dim)
    return pack_rows(rows, table.dtype, table=table.name, name_row=lambda _: "the default row")


def unpack_rows(packed: NDArray[np.uint8], dtype: Dtype, dim: int) -> NDArray[np.float32]:
    """The `[n, dim]` values that packed rows stand for."""
    packed = np.ascontiguousarray(packed)
    if dtype in _FLOATS:
        return packed.view(_FLOATS[dtype])[:, :dim].astype(np.float32)
    codes = packed[:, SCALE_AND_BIAS_BYTES:]
    if dtype == "int4":
        codes = np.stack([codes & 15, codes >> 4], axis=2).reshape(len(codes), 2 * codes.shape[1])
    header = packed.view("<f2")[:, :2].astype(np.float32)
    values: NDArray[np.float32] = codes[:, :dim] * header[:, :1] + header[:, 1:]
    return values


def _quantize(
    rows: NDArray[np.float32], top_code: int
) -> tuple[NDArray[np.float16], NDArray[np.float16], NDArray[np.uint8]]:
    """The arithmetic of FBGEMM's FloatToFusedNBitRowwiseQuantizedSBHalf, bit for bit."""
    bias = rows.min(axis=1, keepdims=True).astype(np.float16)
    low = bias.astype(np.float32)
    scale = ((rows.max(axis=1, keepdims=True) - low) / np.float32(top_code)).astype(np.float16)
    scale[scale == 0] = 1
    codes = rows - low
    codes *= np.float32(1) / scale.astype(np.float32)
    np.clip(np.rint(codes, out=codes), 0, top_code, out=codes)
    return scale, bias, codes.astype(np.uint8)


def _check_values(
    rows: NDArray[Any], dtype: Dtype, table: str | None, name_row: Callable[[int], str]
) -> None:
    # Scale and bias are fp16, and CUDA dequantizes in fp16, so its range binds the integers too.
    limit = float(np.finfo(np.float32).max) if dtype == "fp32" else _FP16_MAX
    # A NaN anywhere makes both ends NaN, and the comparisons false.
    if not rows.size or (-limit <= float(rows.min()) and float(rows.max()) <= limit):
        return
    with np.errstate(invalid="ignore"):
        row, column = np.argwhere(~(np.abs(rows.astype(np.float64)) <= limit))[0]
    value = float(rows[row, column])
    if not np.isfinite(value):
        reason = "only finite values can be served"
    else:
        reason = f"{dtype} holds values up to {limit:g}"
        reason += "" if dtype == "fp32" else ", so store this table as fp32"
    source = "" if table is None else f"table {table!r}: "
    raise InvalidModel(f"{source}{name_row(int(row))}, column {column} is {value:g}; {reason}")
