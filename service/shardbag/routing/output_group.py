"""One matrix of results, and the kernel calls that fill it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from shardbag.model.plan import Piece, Plan
from shardbag.routing.selection import SelectedOutput


class ColumnCopy(NamedTuple):
    """A run of adjacent columns, copied from one matrix to another in one assignment."""

    target: slice
    source: slice


class _Shared(NamedTuple):
    """What lookups must share to be one kernel call."""

    shard: int
    # Which of its table's pieces on this shard. Two never share a call, so that a reply adds to
    # each bag at most once.
    nth_piece: int
    part: int
    weighted: bool
    is_raw: bool
    narrows_later: bool
    row_wise_dim: int | None


class _PieceLookup(NamedTuple):
    """One output, looked up in one piece."""

    output: SelectedOutput
    piece: Piece
    position: int
    """Of the piece among its shard's, which is how a request names it."""
    column: int
    """Where its sums start in the group's matrix."""


class KernelCall:
    """Lookups that one shard does at once: some keys of one part, each in one piece.

    It tells `split` which ids to send, and `merge` where the reply goes, and holds no ids itself.
    `outputs`, `pieces`, `keys`, `first_rows`, `num_rows` and `columns` have an entry for each
    lookup, in the order of the reply.
    """

    def __init__(
        self, group: int, shared: _Shared, lookups: list[_PieceLookup], half: bool
    ) -> None:
        self.group, self.shard, self.part = group, shared.shard, shared.part
        self.weighted, self.is_raw = shared.weighted, shared.is_raw
        self.narrows_later = shared.narrows_later
        """The answer is fp16, but this reply is fp32, since it has yet to be added or divided."""
        self.half = half and not shared.narrows_later
        self.row_wise_dim = shared.row_wise_dim
        """If the pieces are of row-wise tables, the dim that they share. None for whole tables."""
        self.outputs = [lookup.output.name for lookup in lookups]
        self.pieces = tuple(lookup.position for lookup in lookups)
        self.keys = np.array([lookup.output.key for lookup in lookups])
        self.key_runs = [run.target for run in _join_spans((key, 1) for key in self.keys.tolist())]
        """`keys` as runs of neighbours. The ids of a run are one slice of the part."""
        self.first_rows = np.array([lookup.piece.start for lookup in lookups])
        self.num_rows = np.array([lookup.piece.rows for lookup in lookups], np.uint32)
        self.columns = np.array([lookup.column for lookup in lookups])
        dims = [lookup.output.table.embedding_dim for lookup in lookups]
        self.width = sum(dims)
        self.copies = _join_spans(zip(self.columns.tolist(), dims, strict=True))
        """From the reply's columns to the group's."""
        self.scatter_dim = dims[0] if len(self.copies) > 2 and len(set(dims)) == 1 else None
        """The dim of every lookup, if one indexed assignment can replace many `copies`."""


class OutputGroup:
    """Outputs with the same number of bags, side by side in one matrix, and the calls that fill it.

    Output `i` starts at column `columns[i]`. An fp16 value is rounded only once, so the outputs
    that `merge` must add up or divide are first kept in an fp32 matrix, `sums_width` wide, from
    which `narrowing_copies` moves them. In an fp32 group that width is 0.
    """

    def __init__(
        self,
        index: int,
        outputs: list[SelectedOutput],
        plan: Plan,
        pieces: Mapping[str, list[Piece]],
        half: bool,
    ) -> None:
        self.outputs, self.half = outputs, half
        dims = [output.table.embedding_dim for output in outputs]
        *self.columns, self.width = accumulate(dims, initial=0)

        is_row_wise = [output.table_plan.sharding == "row_wise" for output in outputs]
        is_mean = [output.table.pooling == "mean" for output in outputs]
        narrows_later = [
            half and (cut or mean) for cut, mean in zip(is_row_wise, is_mean, strict=True)
        ]
        sum_dims = [dim * late for dim, late in zip(dims, narrows_later, strict=True)]
        *sum_columns, self.sums_width = accumulate(sum_dims, initial=0)
        spans = zip(self.columns, sum_dims, strict=True)
        self.narrowing_copies = _join_spans((column, dim) for column, dim in spans if dim)

        self.means: list[tuple[SelectedOutput, slice]] = []
        calls: dict[_Shared, list[_PieceLookup]] = defaultdict(list)
        for i, output in enumerate(outputs):
            column = sum_columns[i] if narrows_later[i] else self.columns[i]
            if is_mean[i]:
                self.means.append((output, slice(column, column + dims[i])))
            seen = Counter[int]()
            for piece in pieces[output.name]:
                shared = _Shared(
                    piece.shard,
                    seen[piece.shard],
                    output.part,
                    output.table.is_weighted or bool(output.position_weights),
                    output.table.id_policy.mapped_by == "shard",
                    narrows_later[i],
                    dims[i] if is_row_wise[i] else None,
                )
                calls[shared].append(_PieceLookup(output, piece, plan.positions[piece], column))
                seen[piece.shard] += 1
        in_order = sorted(calls, key=lambda key: (key.shard, key.nth_piece))
        self.kernel_calls = [KernelCall(index, key, calls[key], half) for key in in_order]


def _join_spans(spans: Iterable[tuple[int, int]]) -> list[ColumnCopy]:
    """The fewest copies that take consecutive source columns to these (start, width) targets.

    The spans (0, 4), (4, 4) and (16, 2) give source 0:8 to target 0:8, and 8:10 to 16:18.
    """
    copies: list[ColumnCopy] = []
    source = 0
    for start, width in spans:
        first_target, first_source = start, source
        if copies and copies[-1].target.stop == start:
            first_target, first_source = (span.start for span in copies.pop())
        source += width
        copies.append(ColumnCopy(slice(first_target, start + width), slice(first_source, source)))
    return copies
