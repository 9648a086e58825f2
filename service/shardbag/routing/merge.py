"""Put the shards' sums together into the answer."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shardbag.base.errors import InvalidRequest
from shardbag.request.pooled import Floats, Group, Pooled, SequenceOutput
from shardbag.routing.output_group import KernelCall, OutputGroup
from shardbag.routing.prepare import Prepared
from shardbag.routing.route import Route
from shardbag.routing.split import Work

ReplyBlock = tuple[Work, Floats]
"""A kernel call, and the matrix with which its shard answered."""


def block_layout(work: Work) -> tuple[int, int, np.dtype[Any]]:
    """The rows, columns and dtype of the block with which a shard answers this work."""
    call, bags = work
    if call.row_wise_dim is not None:
        return int(np.count_nonzero(bags.lengths)), call.row_wise_dim, np.dtype("<f4")
    return bags.batch_size, call.width, np.dtype("<f2" if call.half else "<f4")


def merge(
    route: Route, request: Prepared, blocks: Sequence[ReplyBlock], version: int, missing: list[str]
) -> Pooled:
    """Fill one matrix for each output group. The outputs named in `missing` are all zeros."""
    by_group: list[list[ReplyBlock]] = [[] for _ in route.groups]
    for block in blocks:
        by_group[block[0].kernel_call.group].append(block)
    filled = [_fill(*each, request, missing) for each in zip(route.groups, by_group, strict=True)]

    pooled = Pooled(route.keys[:], route.dims[:], filled[0], version, missing, {})
    num_pooled = len(filled) - len(route.sequences)
    for i, (lengths, inverse) in enumerate(request.sequences):
        rows = filled[num_pooled + i]
        rows = rows if inverse is None else rows.take(inverse, axis=0)
        pooled.sequences[route.sequences[i].name] = SequenceOutput(rows, lengths)
    if route.is_variable:
        position = {name: i for i, name in enumerate(route.keys)}
        pooled._groups = []
        for group, values in zip(route.groups[:num_pooled], filled, strict=False):
            positions = [position[output.name] for output in group.outputs]
            pooled._groups.append(Group(positions, [o.feature for o in group.outputs], values))
    return pooled


def _fill(
    group: OutputGroup, blocks: list[ReplyBlock], request: Prepared, missing: list[str]
) -> Floats:
    """One group's matrix.

    Sums from whole tables are copied into place. Those from row-wise tables are added up, in shard
    order so that rounding is repeatable. Only then is each MEAN divided, and fp32 narrowed.
    """
    size = request.parts[group.outputs[0].part].batch_size if group.outputs else request.batch_size
    placed = sum(
        [work.kernel_call.width for work, _ in blocks if work.kernel_call.row_wise_dim is None]
    )
    # A call with no ids was not made, so its columns need zeros, as do those that are added to.
    allocate = np.empty if placed == group.width else np.zeros
    values: Floats = allocate((size, group.width), np.float16 if group.half else np.float32)
    sums = allocate((size, group.sums_width), np.float32) if group.sums_width else values

    added: set[str] = set()
    for work, block in blocks:
        call = work.kernel_call
        if call.row_wise_dim is None:
            _copy_whole_sums(sums if call.narrows_later else values, call, block)
        else:
            _add_partial_sums(sums, work, block, is_first=added.isdisjoint(call.outputs))
            added.update(call.outputs)

    for output, columns in group.means:
        lengths = request.parts[output.part]._lengths_of(output.key)
        sums[:, columns] /= np.maximum(lengths, 1).astype(np.float32)[:, None]
    for copy in group.narrowing_copies:
        with np.errstate(over="ignore"):
            values[:, copy.target] = sums[:, copy.source]
    for output, start in zip(group.outputs, group.columns, strict=True) if missing else ():
        if output.name in missing:
            values[:, start : start + output.table.embedding_dim] = 0
    if group.half and values.size:
        _refuse_overflow(group, values)
    return values


def outputs_touched(work: Work) -> list[str]:
    """The outputs to which this work adds at least one row."""
    has_ids = work.bags.lengths.reshape(len(work.bags.pieces), -1).any(axis=1)
    return [work.kernel_call.outputs[position] for position in np.flatnonzero(has_ids)]


def _copy_whole_sums(target: Floats, call: KernelCall, block: Floats) -> None:
    """Copy the sums of whole tables to their columns."""
    if (dim := call.scatter_dim) is None:
        for copy in call.copies:
            target[:, copy.target] = block[:, copy.source]
        return
    # Item [i, j] of this view is the `dim` values from column j of row i, as one opaque item.
    vector, shape = f"V{dim * block.itemsize}", (len(target), target.shape[1] - dim + 1)
    np.ndarray(shape, vector, target, strides=target.strides)[:, call.columns] = block.view(vector)


def _add_partial_sums(sums: Floats, work: Work, block: Floats, is_first: bool) -> None:
    """Add the sums from row-wise pieces. The block has a row for each bag that has an id."""
    samples, pieces = work.bags.lengths.reshape(len(work.bags.pieces), -1).T.nonzero()
    starts = samples * sums.shape[1] + work.kernel_call.columns.take(pieces)
    # Row i of this view is the `dim` floats from flat position i, so any mix of dims is indexable.
    dim = block.shape[1]
    windows = np.ndarray((sums.size - dim + 1, dim), np.float32, sums, strides=(4, 4))
    if is_first:
        windows[starts] = block
    else:
        with np.errstate(over="ignore", invalid="ignore"):
            windows[starts] += block


def _refuse_overflow(group: OutputGroup, values: Floats) -> None:
    # As integers, infinities and NaNs are the largest values of each sign. That is far quicker
    # to find than with isfinite, which NumPy does not vectorize for fp16.
    if values.view(np.int16).max() < 0x7C00 and values.view(np.uint16).max() < 0xFC00:
        return
    sample, column = np.argwhere(~np.isfinite(values))[0]
    output = group.outputs[int(np.searchsorted(group.columns, column, "right")) - 1]
    where = "" if output.table.pooling == "none" else f" (sample {sample})"
    raise InvalidRequest(
        f"output {output.name!r}{where} does not fit in fp16, whose largest value is 65504; "
        "ask for fp32"
    )
