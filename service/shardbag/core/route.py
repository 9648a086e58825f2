"""A plan compiled for one signature: what goes to which shard, and where its reply lands."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from shardbag.core.plan import Piece, Plan
from shardbag.core.plan_cost import expected_work
from shardbag.core.request import Signature
from shardbag.core.schema import Schema
from shardbag.core.selection import Selected, select_outputs


class Copy(NamedTuple):
    """Adjacent columns that move together."""

    target: slice
    source: slice


class _Kind(NamedTuple):
    """What lookups must share to be one kernel call."""

    shard: int
    part: int
    weighted: bool
    unfinished: bool
    partial_dim: int | None
    # Two pieces of one table never share a call, so a reply adds to each bag at most once.
    nth_piece: int


class _Lookup(NamedTuple):
    output: Selected
    piece: Piece
    position: int
    column: int


class Leg:
    """One kernel call on one shard: some keys of one part, each looked up in one piece."""

    def __init__(self, kind: _Kind, lookups: list[_Lookup], half: bool) -> None:
        self.shard, self.part, self.weighted = kind.shard, kind.part, kind.weighted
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


class Route:
    """Everything about a lookup that does not depend on its ids.

    `live` lists the shards that can be called. `turn` picks among them when only replicated
    tables are asked for, so that such requests are spread out.
    """

    def __init__(
        self, schema: Schema, plan: Plan, signature: Signature, live: frozenset[int], turn: int = 0
    ) -> None:
        self.outputs = outputs = select_outputs(schema, signature)
        self.keys = [output.name for output in outputs]
        self.dims = [output.table.embedding_dim for output in outputs]
        *self.columns, self.width = accumulate(self.dims, initial=0)
        self.half = signature.options.dtype == "fp16"
        self.sample_bytes = self.width * (2 if self.half else 4)
        self.takes_turns = all(plan.sharding(out.table) == "data_parallel" for out in outputs)

        self.row_limits = [np.full(len(keys), 2**64 - 1, np.uint64) for keys in signature.keys]
        """For each part and key: the rows of the smallest table in which it is looked up."""
        for output in outputs:
            limits = self.row_limits[output.part]
            limits[output.key] = min(int(limits[output.key]), output.table.num_embeddings)

        # Only a finished value may be narrowed, so for fp16 the others get columns of their own.
        unfinished = [self.half and _needs_finishing(output, plan) for output in outputs]
        sum_dims = [dim * late for dim, late in zip(self.dims, unfinished, strict=True)]
        *sum_columns, self.sums_width = accumulate(sum_dims, initial=0)
        self.narrowing = _copies(
            (column, dim) for column, dim in zip(self.columns, sum_dims, strict=True) if dim
        )
        landing = [
            sum_columns[i] if unfinished[i] else self.columns[i] for i in range(len(outputs))
        ]
        self.means = [
            (output, slice(column, column + output.table.embedding_dim))
            for output, column in zip(outputs, landing, strict=True)
            if output.table.pooling == "mean"
        ]

        positions = {piece: i for held in plan.by_shard for i, piece in enumerate(held)}
        calls: dict[_Kind, list[_Lookup]] = defaultdict(list)
        for i, pieces in enumerate(_choose_pieces(outputs, plan, live, turn)):
            output, seen = outputs[i], Counter[int]()
            dim = output.table.embedding_dim if plan.sharding(output.table) == "row_wise" else None
            weighted = output.table.is_weighted
            for piece in pieces:
                kind = _Kind(
                    piece.shard, output.part, weighted, unfinished[i], dim, seen[piece.shard]
                )
                calls[kind].append(_Lookup(output, piece, positions[piece], landing[i]))
                seen[piece.shard] += 1
        in_shard_order = sorted(calls, key=lambda kind: (kind.shard, kind.nth_piece))
        self.legs = [Leg(kind, calls[kind], self.half) for kind in in_shard_order]


def _needs_finishing(output: Selected, plan: Plan) -> bool:
    return output.table.pooling == "mean" or plan.sharding(output.table) == "row_wise"


def _choose_pieces(
    outputs: list[Selected], plan: Plan, live: frozenset[int], turn: int
) -> list[list[Piece]]:
    """The pieces that answer each output: all of its table's, or one copy of a replicated table."""
    chosen = [plan.by_table[output.table.name] for output in outputs]
    replicated = [plan.sharding(output.table) == "data_parallel" for output in outputs]
    work: dict[int, float] = defaultdict(float)
    for output, pieces, has_choice in zip(outputs, chosen, replicated, strict=True):
        for piece in [] if has_choice else pieces:
            work[piece.shard] += expected_work(output.table, piece.rows)
    for i in np.flatnonzero(replicated):
        usable = [piece for piece in chosen[i] if piece.shard in live] or chosen[i]
        called = [piece for piece in usable if piece.shard in work]
        piece = min(called, key=lambda p: work[p.shard]) if called else usable[turn % len(usable)]
        work[piece.shard] += expected_work(outputs[i].table, piece.rows)
        chosen[i] = [piece]
    return chosen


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
