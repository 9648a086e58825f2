"""One matrix of results, and the kernel calls that fill it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from shardbag.model.plan import Piece, Plan
from shardbag.routing.selection import Selected


class Copy(NamedTuple):
    """Adjacent columns that move together."""

    target: slice
    source: slice


class _Kind(NamedTuple):
    """What lookups must share to be one kernel call."""

    shard: int
    # Two pieces of one table never share a call, so a reply adds to each bag at most once.
    nth_piece: int
    part: int
    weighted: bool
    is_raw: bool
    unfinished: bool
    partial_dim: int | None


class _Lookup(NamedTuple):
    output: Selected
    piece: Piece
    position: int
    column: int


class KernelCall:
    """One kernel call on one shard: some keys of one part, each looked up in one piece."""

    def __init__(self, group: int, kind: _Kind, lookups: list[_Lookup], half: bool) -> None:
        self.group, self.shard, self.part = group, kind.shard, kind.part
        self.weighted, self.is_raw = kind.weighted, kind.is_raw
        self.unfinished = kind.unfinished
        """Its reply goes to the fp32 sums that are narrowed to fp16 last."""
        self.half = half and not kind.unfinished
        self.partial_dim = kind.partial_dim
        """For pieces that hold part of their table: the dim that they share."""
        self.outputs = [lookup.output.name for lookup in lookups]
        self.pieces = tuple(lookup.position for lookup in lookups)
        self.keys = np.array([lookup.output.key for lookup in lookups])
        self.segments = [copy.target for copy in _copies((key, 1) for key in self.keys.tolist())]
        self.first_rows = np.array([lookup.piece.start for lookup in lookups])
        self.num_rows = np.array([lookup.piece.rows for lookup in lookups], np.uint32)
        self.columns = np.array([lookup.column for lookup in lookups])
        dims = [lookup.output.table.embedding_dim for lookup in lookups]
        self.width = sum(dims)
        self.copies = _copies(zip(self.columns.tolist(), dims, strict=True))
        self.scatter_dim = dims[0] if len(self.copies) > 2 and len(set(dims)) == 1 else None
        """Set where one indexed assignment can do the work of many copies."""


class OutputGroup:
    """Outputs with the same number of bags, side by side."""

    def __init__(
        self,
        index: int,
        outputs: list[Selected],
        plan: Plan,
        pieces: Mapping[str, list[Piece]],
        half: bool,
    ) -> None:
        self.outputs, self.half = outputs, half
        dims = [output.table.embedding_dim for output in outputs]
        *self.columns, self.width = accumulate(dims, initial=0)

        # Only a finished value may be narrowed, so for fp16 the others get columns of their own.
        is_cut = [output.table_plan.sharding == "row_wise" for output in outputs]
        is_mean = [output.table.pooling == "mean" for output in outputs]
        unfinished = [half and (cut or mean) for cut, mean in zip(is_cut, is_mean, strict=True)]
        sum_dims = [dim * late for dim, late in zip(dims, unfinished, strict=True)]
        *sum_columns, self.sums_width = accumulate(sum_dims, initial=0)
        self.narrowing = _copies(
            span for span in zip(self.columns, sum_dims, strict=True) if span[1]
        )

        self.means: list[tuple[Selected, slice]] = []
        calls: dict[_Kind, list[_Lookup]] = defaultdict(list)
        for i, output in enumerate(outputs):
            column = sum_columns[i] if unfinished[i] else self.columns[i]
            if is_mean[i]:
                self.means.append((output, slice(column, column + dims[i])))
            seen = Counter[int]()
            for piece in pieces[output.name]:
                kind = _Kind(
                    piece.shard,
                    seen[piece.shard],
                    output.part,
                    output.table.is_weighted or bool(output.position_weights),
                    output.table.id_policy.mapped_by == "shard",
                    unfinished[i],
                    dims[i] if is_cut[i] else None,
                )
                calls[kind].append(_Lookup(output, piece, plan.positions[piece], column))
                seen[piece.shard] += 1
        in_order = sorted(calls, key=lambda kind: (kind.shard, kind.nth_piece))
        self.kernel_calls = [KernelCall(index, kind, calls[kind], half) for kind in in_order]


def _copies(spans: Iterable[tuple[int, int]]) -> list[Copy]:
    """Join (start, width) spans that follow each other. Their sources lie side by side."""
    copies: list[Copy] = []
    source = 0
    for start, width in spans:
        first_target, first_source = start, source
        if copies and copies[-1].target.stop == start:
            first_target, first_source = (span.start for span in copies.pop())
        source += width
        copies.append(Copy(slice(first_target, start + width), slice(first_source, source)))
    return copies
