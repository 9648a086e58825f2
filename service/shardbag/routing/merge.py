"""Put the shards' sums together into the answer."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardbag import native
from shardbag.base.jagged import count_by_bag
from shardbag.request.assemble import check_fits_fp16, refuse_overflow
from shardbag.request.pooled import Floats, Group, Pooled, SequenceOutput, UnknownKeys
from shardbag.routing.output_group import OutputGroup
from shardbag.routing.prepare import Prepared
from shardbag.routing.route import Route
from shardbag.routing.split import Work
from shardbag.routing.unknown_keys import NotFoundIn, count_unknown

ReplyBlock = tuple[Work, Floats]
"""A kernel call, and the matrix with which its shard answered."""


def block_layout(work: Work) -> tuple[int, int, np.dtype[Any]]:
    """The rows, columns and dtype of the block with which a shard answers this work."""
    call, bags = work
    if call.sparse_dim is not None:
        return int(np.count_nonzero(bags.lengths)), call.sparse_dim, call.dtype
    return bags.batch_size, call.width, call.dtype


def merge(
    route: Route,
    request: Prepared,
    blocks: Sequence[ReplyBlock],
    version: int,
    missing: list[str],
    not_found: Sequence[NotFoundIn] = (),
) -> Pooled:
    """Make one matrix for each output group. The outputs named in `missing` are all zeros."""
    unknown = count_unknown(route, request, not_found) if not_found else {}
    by_group: list[list[ReplyBlock]] = [[] for _ in route.groups]
    for block in blocks:
        by_group[block[0].kernel_call.group].append(block)
    filled = [
        _matrix(*each, request, missing, unknown)
        for each in zip(route.groups, by_group, strict=True)
    ]

    if route.has_groups:
        values = np.empty((request.batch_size, 0), np.float16 if route.half else np.float32)
        groups = [
            Group(positions, group.features, matrix, group.stored)
            for positions, group, matrix in zip(route.positions, route.groups, filled, strict=False)
        ]
    else:
        values, groups = filled[0], None
    pooled = Pooled(route.keys[:], route.dims[:], values, version, missing, {}, groups)
    pooled._stored = route.stored_sequences or None
    for i, (lengths, inverse, count) in enumerate(request.sequences):
        if route.stacks_sequences:
            column, dim = route.groups[-1].columns[i], route.groups[-1].dims[i]
            rows = filled[-1][:count, column : column + dim].copy()
        else:
            rows = filled[len(route.positions) + i]
            rows = rows if inverse is None else rows.take(inverse, axis=0)
        output, sequence = route.sequences[i], SequenceOutput(rows, lengths)
        if (by_key := unknown.get(output.name)) is not None:
            is_unknown = (by_key[: len(rows)] if inverse is None else by_key[inverse]) > 0
            unknown[output.name] = in_bags = count_by_bag(is_unknown, lengths)
            if output.table.drops_ids:
                sequence = SequenceOutput(rows[~is_unknown], lengths - in_bags)
        pooled.sequences[output.name] = sequence
    if unknown:
        pooled._unknown = {name: unknown[name] for name in route.keyed_outputs if name in unknown}
    return pooled


def _matrix(
    group: OutputGroup,
    blocks: list[ReplyBlock],
    request: Prepared,
    missing: list[str],
    unknown: UnknownKeys,
) -> Floats:
    """One group's matrix, which is a shard's block itself if that needs nothing done to it."""
    size = request.parts[group.outputs[0].part].batch_size if group.outputs else request.batch_size
    if len(blocks) == 1 and not missing and _is_finished(group, blocks[0][1], size):
        values = blocks[0][1].reshape(size, group.width)
        _divide_means(group, values, request, unknown)
    else:
        values = _fill(group, blocks, size, request, missing, unknown)
    if group.half and group.outputs and group.outputs[0].table.pooling == "none":
        if not native.are_finite(values):
            column = np.argmin(np.isfinite(values).all(axis=0))
            refuse_overflow(group.names[bisect_right(group.columns, column) - 1], None)
    elif group.half:
        check_fits_fp16(values, group.names, group.dims)
    return values


def _is_finished(group: OutputGroup, block: Floats, size: int) -> bool:
    """A call lists its outputs in the group's order, so a block with all of them is in place."""
    is_whole = block.size == size * group.width and not group.sums_width
    return is_whole and (block.flags.writeable or not group.means)


def _fill(
    group: OutputGroup,
    blocks: list[ReplyBlock],
    size: int,
    request: Prepared,
    missing: list[str],
    unknown: UnknownKeys,
) -> Floats:
    """Sums from whole tables are copied into place. Those from row-wise tables are added up, in
    shard order so that rounding is repeatable. Only then is each MEAN divided, and fp32 narrowed.
    """
    placed = sum([block.size for work, block in blocks if group.stored or not work.bags.sparse])
    # A call with no ids was not made, so its columns need zeros, as do those that are added to.
    allocate = np.empty if placed == size * group.width else np.zeros
    values: Floats = allocate((size, group.width), group.dtype)
    sums = allocate((size, group.sums_width), np.float32) if group.sums_width else values

    added: set[str] = set()
    for work, block in blocks:
        call = work.kernel_call
        if call.sparse_dim is None:
            target = sums if call.narrows_later else values
            native.place(block.view(np.uint8), "fp16" if call.half else "fp32", call.spans, target)
        else:
            adds = not (call.stored or added.isdisjoint(call.outputs))  # One id is in one piece.
            native.scatter(block, work.bags.lengths, call.columns, sums, adds)
            added.update(call.outputs)

    _divide_means(group, sums, request, unknown)
    for copy in group.narrowing_copies:
        with np.errstate(over="ignore"):
            values[:, copy.target] = sums[:, copy.source]
    for at, name in enumerate(group.names) if missing else ():
        if name in missing:
            values[:, group.columns[at] :][:, : group.dims[at]] = 0
    return values


def _divide_means(
    group: OutputGroup, sums: Floats, request: Prepared, unknown: UnknownKeys
) -> None:
    for output, columns in group.means:
        lengths = request.parts[output.part]._lengths_of(output.key)
        if output.name in unknown and output.table.drops_ids:
            lengths = lengths - unknown[output.name]
        sums[:, columns] /= np.maximum(lengths, 1).astype(np.float32)[:, None]


def outputs_touched(work: Work) -> list[str]:
    """The outputs to which this work adds at least one row."""
    has_ids = work.bags.lengths.reshape(len(work.bags.pieces), -1).any(axis=1)
    return [work.kernel_call.outputs[position] for position in np.flatnonzero(has_ids)]
