"""FBGEMM's table-batched inference operator, on a CPU or a GPU.

The operator is called directly. Its module costs five times as much for a small batch, and
answers a bad id with row 0.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import fbgemm_gpu
import torch
from torch import Tensor

from shardbag.base.errors import Error, InvalidModel
from shardbag.model.schema import ROW_ALIGNMENT, Dtype
from shardbag_shards.kernels.interface import StoredPiece
from shardbag_shards.kernels.kernel import PoolBags

_LOOKUP = torch.ops.fbgemm.int_nbit_split_embedding_codegen_lookup_function.default

# FBGEMM's SparseType, PlacementType and PoolingMode.
_TYPES: dict[Dtype, int] = {"fp32": 0, "fp16": 1, "int8": 2, "int4": 3}
_ON_GPU, _ON_HOST = 0, 3
_SUM = 0

_CUDA_MAX_DIM: dict[Dtype, int] = {"fp32": 2048, "fp16": 4096, "int8": 4092, "int4": 4088}
_LARGEST_CODE: dict[Dtype, int] = {"int8": 255, "int4": 15}
_FP16_MAX = 65504.0


class FbgemmKernel:
    """A Kernel that calls FBGEMM. On a GPU it refuses rows that FBGEMM would pool wrongly."""

    name = "fbgemm"

    def __init__(self, rows: Tensor, pieces: Sequence[StoredPiece]) -> None:
        if rows.is_cuda:
            if fbgemm_gpu.__variant__ == "cpu":
                raise Error("the installed FBGEMM is its CPU build; a GPU needs the cuda extra")
            check_cuda_limits(rows, pieces)
        self.rows = rows
        self.pieces = pieces
        # On a GPU, FBGEMM rounds each dequantized value to fp16 before it adds it.
        self.tolerance = 1e-3 if rows.is_cuda else 1e-5

    def check_rows(self, piece: int, rows: Tensor) -> None:
        if rows.is_cuda:
            check_cuda_limits(
                rows.view(-1), [replace(self.pieces[piece], offset=0, rows=len(rows))]
            )

    def prepare(self, pieces: tuple[int, ...]) -> PoolBags:
        rows = self.rows
        chosen = [self.pieces[index] for index in pieces]
        starts = [0, *accumulate(_stored_dim(piece) for piece in chosen)]

        def tensor(values: list[int], dtype: torch.dtype) -> Tensor:
            return torch.tensor(values, dtype=dtype, device=rows.device)

        def widest(dtype: Dtype) -> int:
            return max((_stored_dim(piece) for piece in chosen if piece.dtype == dtype), default=0)

        tables = (
            rows,
            rows.new_empty(0),  # No rows are in managed memory.
            tensor([_ON_GPU if rows.is_cuda else _ON_HOST] * len(chosen), torch.int32),
            tensor([piece.offset for piece in chosen], torch.int64),
            tensor([_TYPES[piece.dtype] for piece in chosen], torch.uint8),
            tensor(starts, torch.int32),
            starts[-1],
            0,  # The widest int2 piece.
            widest("int4"),
            widest("int8"),
            widest("fp16"),
            widest("fp32"),
        )

        def pool(ids: Tensor, offsets: Tensor, weights: Tensor | None, half: bool) -> Tensor:
            output = _TYPES["fp16" if half else "fp32"]
            sums: Tensor = _LOOKUP(
                *tables, ids, offsets, _SUM, weights, output, None, None, ROW_ALIGNMENT
            )
            return sums

        if starts[-1] == sum(piece.dim for piece in chosen):
            return pool
        spans = zip(starts, chosen, strict=False)
        true_columns = torch.cat([torch.arange(at, at + piece.dim) for at, piece in spans])
        true_columns = true_columns.to(rows.device)
        return lambda *bags: pool(*bags).index_select(1, true_columns)


def _stored_dim(piece: StoredPiece) -> int:
    """FBGEMM misreads an int4 row of odd dim, so it is asked for the padding code too."""
    return piece.dim + piece.dim % 2 if piece.dtype == "int4" else piece.dim


def check_cuda_limits(rows: Tensor, pieces: Sequence[StoredPiece]) -> None:
    """Refuse pieces that the CUDA operator cannot pool, or would pool to infinities."""
    for piece in pieces:
        if piece.dim > (limit := _CUDA_MAX_DIM[piece.dtype]):
            raise InvalidModel(
                f"table {piece.table!r} has dim {piece.dim}, but on a GPU FBGEMM pools "
                f"{piece.dtype} rows up to dim {limit}; use --kernel triton"
            )
        if piece.rows and piece.dtype in _LARGEST_CODE and _overflows_fp16(rows, piece):
            raise InvalidModel(
                f"table {piece.table!r} has {piece.dtype} values too large for the fp16 "
                "arithmetic that FBGEMM uses on a GPU; use --kernel triton"
            )


def _overflows_fp16(rows: Tensor, piece: StoredPiece) -> bool:
    """The operator computes `(code / 512) * (scale * 512) + bias`, each step in fp16."""
    stored = rows[piece.offset : piece.offset + piece.nbytes]
    scale, bias = stored.view(torch.float16).view(piece.rows, -1)[:, :2].amax(0).tolist()
    return bool(max(scale * 512, scale * _LARGEST_CODE[piece.dtype] + bias) > _FP16_MAX)
