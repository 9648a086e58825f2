"""Our own table-batched kernel: compiled by Triton for a GPU, or interpreted on a CPU."""

import threading
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from triton.runtime.jit import JITFunction

from shardbag.base.errors import InvalidRequest
from shardbag.model.schema import Dtype, row_bytes
from shardbag_shards.kernels.interface import StoredPiece
from shardbag_shards.kernels.kernel import PoolBags
from shardbag_shards.kernels.triton_program import CHUNK_BYTES, LANES, sum_bags

_BITS: dict[Dtype, int] = {"fp32": 32, "fp16": 16, "int8": 8, "int4": 4}
_LANES: int = LANES.value
_CHUNK_BYTES: int = CHUNK_BYTES.value
_INT32_MAX = 2**31 - 1

# Nothing that a request decides may pick a variant, or that request would wait for the compiler.
# What is left is the dtype of the rows and of the sums, which the self-check compiles.
# `rows` and `sums` are always aligned to 16 bytes, and vector loads and stores depend on that.
COMPILED = JITFunction(
    sum_bags,
    do_not_specialize=["weighted", "batch_size", "width", "programs_per_feature"],
    do_not_specialize_on_alignment=["features", "ids", "offsets", "weights"],
)

# The interpreter patches `triton.language` while it runs, and keeps its position in a global.
_INTERPRETER_LOCK = threading.Lock()


@cache
def _interpreted() -> Any:
    """Unlike TRITON_INTERPRET=1, this works after Triton is imported, and affects nothing else."""
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(sum_bags)


def _interpret(programs: int, *arguments: Any) -> None:
    with _INTERPRETER_LOCK, np.errstate(all="ignore"):
        _interpreted()[(programs,)](*arguments)


def _launch(programs: int, *arguments: Any) -> None:
    COMPILED[(programs,)](*arguments, num_warps=_LANES // 32)


class TritonKernel:
    """A Kernel that runs `triton_program.sum_bags`, with one launch for each dtype of rows."""

    name = "triton"
    tolerance = 1e-5

    def __init__(self, rows: Tensor, pieces: Sequence[StoredPiece]) -> None:
        self.rows = rows
        self.pieces = pieces
        self._run: Callable[..., None] = _launch if rows.is_cuda else _interpret

    def check_rows(self, piece: int, rows: Tensor) -> None:
        """This kernel has no limits."""

    def prepare(self, pieces: tuple[int, ...]) -> PoolBags:
        rows, run = self.rows, self._run
        chosen = [self.pieces[index] for index in pieces]
        launches = [
            (_BITS[dtype], len(features), max(row[1] for row in features), self._tensor(features))
            for dtype, features in _features_by_dtype(chosen).items()
        ]
        width = sum(piece.dim for piece in chosen)
        if width > _INT32_MAX:
            raise InvalidRequest(f"{width} columns are too many for one launch")
        no_weights = torch.zeros(1, dtype=torch.float32).to(rows.device)

        def pool(ids: Tensor, offsets: Tensor, weights: Tensor | None, half: bool) -> Tensor:
            batch_size = (offsets.numel() - 1) // len(pieces)
            dtype = torch.float16 if half else torch.float32
            if not ids.numel():
                return rows.new_zeros((batch_size, width), dtype=dtype)
            sums = rows.new_empty((batch_size, width), dtype=dtype)
            for bits, count, most_chunks, features in launches:
                per_feature = -(-batch_size * most_chunks // _LANES)
                if per_feature * max(count, _LANES) > _INT32_MAX:
                    raise InvalidRequest(f"{batch_size} bags a piece are too many for one launch")
                run(
                    count * per_feature,
                    rows,
                    features,
                    ids,
                    offsets,
                    no_weights if weights is None else weights,
                    sums,
                    int(weights is not None),
                    batch_size,
                    width,
                    per_feature,
                    bits,
                )
            return sums

        return pool

    def _tensor(self, features: list[tuple[int, ...]]) -> Tensor:
        return torch.tensor(features, dtype=torch.int64, device=self.rows.device)


def _features_by_dtype(chosen: Sequence[StoredPiece]) -> dict[Dtype, list[tuple[int, ...]]]:
    """For each use of a piece: first chunk, chunks a row, dim, position, first output column."""
    features: dict[Dtype, list[tuple[int, ...]]] = {}
    columns = [0, *accumulate(piece.dim for piece in chosen)]
    for position, piece in enumerate(chosen):
        chunks = row_bytes(piece.dtype, piece.dim) // _CHUNK_BYTES
        features.setdefault(piece.dtype, []).append(
            (piece.offset // _CHUNK_BYTES, chunks, piece.dim, position, columns[position])
        )
    return features
