"""Rows to and from the bytes that the kernels read.

An int8 or int4 row is an fp16 scale, an fp16 bias and the codes, low nibble first; a value is
code * scale + bias. Rows of every dtype are padded with zeros to `schema.row_bytes`.
"""

from collections.abc import Iterator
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


def chunk_ranges(table: Table) -> Iterator[tuple[int, int]]:
    """Row ranges that cover the table, each small enough to pack at once."""
    step = max(1, _CHUNK_VALUES // table.embedding_dim)
    for start in range(0, table.num_embeddings, step):
        yield start, min(start + step, table.num_embeddings)


def pack_rows(
    rows: NDArray[Any],
    dtype: Dtype,
    *,
    table: str | None = None,
    first_row: int = 0,
    row_ids: NDArray[np.int64] | None = None,
) -> NDArray[np.uint8]:
    """Turn `[n, dim]` floats into `[n, row_bytes]` bytes, or refuse a value that would be lost.

    `table`, and `first_row` or `row_ids`, only tell that error where the rows are from.
    """
    _check_values(
        rows, dtype, table, range(first_row, first_row + len(rows)) if row_ids is None else row_ids
    )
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
    rows: NDArray[Any], dtype: Dtype, table: str | None, row_ids: range | NDArray[np.int64]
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
    raise InvalidModel(f"{source}row {row_ids[int(row)]}, column {column} is {value:g}; {reason}")
