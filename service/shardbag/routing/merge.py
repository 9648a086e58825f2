"""Put the shards' sums together into the answer."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shardbag.base.errors import InvalidRequest
from shardbag.request.pooled import Floats, Group, Pooled, SequenceOutput
from shardbag.routing.output_group import Leg, Pane
from shardbag.routing.prepare import Prepared
from shardbag.routing.route import Route
from shardbag.routing.split import Work

Block = tuple[Work, Floats]


def block_layout(work: Work) -> tuple[int, int, np.dtype[Any]]:
    """The rows, columns and dtype of the block with which a shard answers this work."""
    leg, bags = work
    if leg.partial_dim is not None:
        return int(np.count_nonzero(bags.lengths)), leg.partial_dim, np.dtype("<f4")
    return bags.batch_size, leg.width, np.dtype("<f2" if leg.half else "<f4")


def merge(
    route: Route, request: Prepared, blocks: Sequence[Block], version: int, missing: list[str]
) -> Pooled:
    """The outputs named in `missing` are all zeros."""
    by_pane: list[list[Block]] = [[] for _ in route.panes]
    for block in blocks:
        by_pane[block[0].leg.pane].append(block)
    filled = [_fill(*each, request, missing) for each in zip(route.panes, by_pane, strict=True)]

    pooled = Pooled(route.keys[:], route.dims[:], filled[0], version, missing, {})
    num_pooled = len(filled) - len(route.sequences)
    for i, (lengths, inverse) in enumerate(request.sequences):
        rows = filled[num_pooled + i]
        rows = rows if inverse is None else rows.take(inverse, axis=0)
        pooled.sequences[route.sequences[i].name] = SequenceOutput(rows, lengths)
    if route.is_variable:
        position = {name: i for i, name in enumerate(route.keys)}
        pooled._groups = [
            Group(
                [position[o.name] for o in pane.outputs], [o.feature for o in pane.outputs], values
            )
            for pane, values in zip(route.panes[:num_pooled], filled, strict=False)
        ]
    return pooled


def _fill(pane: Pane, blocks: list[Block], request: Prepared, missing: list[str]) -> Floats:
    """Place whole sums, add partial ones in shard order, then divide each MEAN once."""
    size = request.parts[pane.outputs[0].part].batch_size if pane.outputs else request.batch_size
    placed = sum([work.leg.width for work, _ in blocks if work.leg.partial_dim is None])
    allocate = np.empty if placed == pane.width else np.zeros
    values: Floats = allocate((size, pane.width), np.float16 if pane.half else np.float32)
    sums = allocate((size, pane.sums_width), np.float32) if pane.sums_width else values

    added: set[str] = set()
    for work, block in blocks:
        leg = work.leg
        if leg.partial_dim is None:
            _place(sums if leg.unfinished else values, leg, block)
        else:
            _add_partial(sums, work, block, is_first=added.isdisjoint(leg.outputs))
            added.update(leg.outputs)

    for output, columns in pane.means:
        lengths = request.parts[output.part]._lengths_of(output.key)
        sums[:, columns] /= np.maximum(lengths, 1).astype(np.float32)[:, None]
    for copy in pane.narrowing:
        with np.errstate(over="ignore"):
            values[:, copy.target] = sums[:, copy.source]
    for output, start in zip(pane.outputs, pane.columns, strict=True) if missing else ():
        if output.name in missing:
            values[:, start : start + output.table.embedding_dim] = 0
    if pane.half and values.size:
        _refuse_overflow(pane, values)
    return values


def outputs_touched(work: Work) -> list[str]:
    """The outputs to which this work adds at least one row."""
    has_ids = work.bags.lengths.reshape(len(work.bags.pieces), -1).any(axis=1)
    return [work.leg.outputs[position] for position in np.flatnonzero(has_ids)]


def _place(target: Floats, leg: Leg, block: Floats) -> None:
    if (dim := leg.scatter_dim) is None:
        for copy in leg.copies:
            target[:, copy.target] = block[:, copy.source]
        return
    # Item [i, j] of this view is the `dim` values from column j of row i, as one opaque item.
    vector, shape = f"V{dim * block.itemsize}", (len(target), target.shape[1] - dim + 1)
    np.ndarray(shape, vector, target, strides=target.strides)[:, leg.columns] = block.view(vector)


def _add_partial(sums: Floats, work: Work, block: Floats, is_first: bool) -> None:
    samples, pieces = work.bags.lengths.reshape(len(work.bags.pieces), -1).T.nonzero()
    starts = samples * sums.shape[1] + work.leg.columns.take(pieces)
    # Row i of this view is the `dim` floats from flat position i, so any mix of dims is indexable.
    dim = block.shape[1]
    windows = np.ndarray((sums.size - dim + 1, dim), np.float32, sums, strides=(4, 4))
    if is_first:
        windows[starts] = block
    else:
        with np.errstate(over="ignore", invalid="ignore"):
            windows[starts] += block


def _refuse_overflow(pane: Pane, values: Floats) -> None:
    # As integers, infinities and NaNs are the largest values of each sign. That is far quicker
    # to find than with isfinite, which NumPy does not vectorize for fp16.
    if values.view(np.int16).max() < 0x7C00 and values.view(np.uint16).max() < 0xFC00:
        return
    sample, column = np.argwhere(~np.isfinite(values))[0]
    output = pane.outputs[int(np.searchsorted(pane.columns, column, "right")) - 1]
    where = "" if output.table.pooling == "none" else f" (sample {sample})"
    raise InvalidRequest(
        f"output {output.name!r}{where} does not fit in fp16, whose largest value is 65504; "
        "ask for fp32"
    )
