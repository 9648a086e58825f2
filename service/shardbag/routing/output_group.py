"""One matrix of results, and the kernel calls that fill it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from shardbag import native
from shardbag.model.keys import RANGE_BITS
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
    is_keyed: bool
    narrows_later: bool
    is_row_wise: bool
    sparse_dim: int | None


class _PieceLookup(NamedTuple):
    """One output, looked up in one piece."""

    output: SelectedOutput
    piece: Piece
    position: int
    """Of the piece among its shard's, which is how a request names it."""
    column: int
    """Where its sums start in the group's matrix."""
    width: int


class KernelCall:
    """Lookups that one shard does at once: some keys of one part, each in one piece.

    It tells `split` which ids to send, and `merge` where the reply goes, and holds no ids itself.
    `outputs`, `pieces`, `starts`, `picks` and `columns` have an entry for each lookup, in order.
    """

    def __init__(
        self, group: int, shared: _Shared, lookups: list[_PieceLookup], half: bool, stored: bool
    ) -> None:
        self.group, self.shard, self.part = group, shared.shard, shared.part
        self.weighted, self.is_raw = shared.weighted, shared.is_raw
        self.narrows_later = shared.narrows_later
        """The answer is fp16, but this reply is fp32, since it has yet to be added or divided."""
        self.half = half and not shared.narrows_later
        self.stored, self.is_row_wise = stored, shared.is_row_wise
        self.sparse_dim = shared.sparse_dim
        """If the reply has a row for each bag with an id, and not for each sample: its width."""
        self.dtype = np.dtype("u1" if stored else "<f2" if self.half else "<f4")
        self.outputs = [lookup.output.name for lookup in lookups]
        self.pieces = tuple(lookup.position for lookup in lookups)
        self.starts = [lookup.piece.start for lookup in lookups]
        self.picks = np.array([_pick(lookup, shared.is_row_wise) for lookup in lookups])
        """For `native.take_bags`."""
        self.key_runs = [
            run.target for run in _join_spans((each.output.key, 1) for each in lookups)
        ]
        """The keys, as runs of neighbours. The ids of a run are one slice of the part."""
        self.columns = np.array([lookup.column for lookup in lookups])
        dims = [lookup.width for lookup in lookups]
        self.width = sum(dims)
        size, copies = (
            self.dtype.itemsize,
            _join_spans(zip(self.columns.tolist(), dims, strict=True)),
        )
        self.spans = np.array(
            [
                (c.source.start * size, c.source.stop - c.source.start, c.target.start)
                for c in copies
            ]
        )
        """For `native.place`: from the reply's columns to the group's."""


class OutputGroup:
    """Outputs with the same number of bags, side by side in one matrix, and the calls that fill it.

    Output `i` starts at column `columns[i]`. An fp16 value is rounded only once, so the outputs
    that `merge` must add up or divide are first kept in an fp32 matrix, `sums_width` wide, from
    which `narrowing_copies` moves them. In an fp32 group that width is 0.

    If the group is `stored`, its matrix has bytes, and each output is as wide as a stored row.
    """

    def __init__(
        self,
        index: int,
        outputs: list[SelectedOutput],
        plan: Plan,
        pieces: Mapping[str, list[Piece]],
        half: bool,
        stored: bool,
    ) -> None:
        self.outputs, self.half = outputs, half and not stored
        self.names = [output.name for output in outputs]
        self.features = [output.feature for output in outputs]
        self.stored = outputs[0].table.dtype if stored else None
        self.dtype = np.dtype("u1" if stored else "<f2" if half else "<f4")
        tables = [output.table for output in outputs]
        self.dims = dims = [table.row_bytes if stored else table.embedding_dim for table in tables]
        *self.columns, self.width = accumulate(dims, initial=0)

        is_row_wise = [output.table_plan.sharding == "row_wise" for output in outputs]
        is_mean = [table.pooling == "mean" and not stored for table in tables]
        narrows_later = [
            self.half and (cut or mean) for cut, mean in zip(is_row_wise, is_mean, strict=True)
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
                    output.table.keyed is not None,
                    narrows_later[i],
                    is_row_wise[i],
                    dims[i] if is_row_wise[i] or stored else None,
                )
                position = plan.positions[piece]
                calls[shared].append(_PieceLookup(output, piece, position, column, dims[i]))
                seen[piece.shard] += 1
        in_order = sorted(calls, key=lambda key: (key.shard, key.nth_piece))
        self.kernel_calls = [
            KernelCall(index, key, calls[key], self.half, stored) for key in in_order
        ]


def _pick(lookup: _PieceLookup, is_row_wise: bool) -> tuple[int, int, int]:
    output, piece = lookup.output, lookup.piece
    if not is_row_wise:
        return output.key, piece.start, native.ALL_ROWS
    if not output.table.keyed:
        return output.key, piece.start, piece.rows
    # Mixed keys are unsigned, and travel in int64 arrays.
    start, count = np.array([piece.start << RANGE_BITS, piece.rows << RANGE_BITS], "u8").view("i8")
    return output.key, int(start), int(count)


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
