"""Put the shards' sums together into one `[batch size, sum of dims]` array."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardbag.core.errors import InvalidRequest
from shardbag.core.request import Request
from shardbag.core.route import Route
from shardbag.core.split import Work

Floats = NDArray[np.floating[Any]]


def block_layout(work: Work) -> tuple[int, int, np.dtype[Any]]:
    """The rows, columns and dtype of the block with which a shard answers this work."""
    leg, bags = work
    if leg.partial_dim is not None:
        return int(np.count_nonzero(bags.lengths)), leg.partial_dim, np.dtype("<f4")
    return bags.batch_size, leg.width, np.dtype("<f2" if leg.half else "<f4")


def merge(
    route: Route,
    request: Request,
    answered: Sequence[tuple[Work, Floats]],
    missing: Sequence[str] = (),
) -> Floats:
    """Place whole sums, add partial ones in shard order, then divide each MEAN once.

    The outputs named in `missing` are all zeros.
    """
    size = request.batch_size
    placed = sum([work.leg.width for work, _ in answered if work.leg.partial_dim is None])
    allocate = np.empty if placed == route.width else np.zeros
    values: Floats = allocate((size, route.width), np.float16 if route.half else np.float32)
    sums = allocate((size, route.sums_width), np.float32) if route.sums_width else values

    added: set[str] = set()
    for work, block in answered:
        leg = work.leg
        if leg.partial_dim is None:
            target = sums if leg.unfinished else values
            for copy in leg.copies:
                target[:, copy.target] = block[:, copy.source]
        else:
            _add_partial(sums, work, block, is_first=added.isdisjoint(leg.outputs))
            added.update(leg.outputs)

    for output, columns in route.means:
        lengths = request.parts[output.part].lengths[output.key * size : (output.key + 1) * size]
        sums[:, columns] /= np.maximum(lengths, 1).astype(np.float32)[:, None]
    for copy in route.narrowing:
        with np.errstate(over="ignore"):
            values[:, copy.target] = sums[:, copy.source]
    for name in missing:
        position = route.keys.index(name)
        values[:, route.columns[position] : route.columns[position] + route.dims[position]] = 0
    if route.half and values.size:
        _refuse_overflow(route, values)
    return values


def outputs_touched(work: Work) -> list[str]:
    """The outputs to which this work adds at least one row."""
    has_ids = work.bags.lengths.reshape(len(work.bags.pieces), -1).any(axis=1)
    return [work.leg.outputs[position] for position in np.flatnonzero(has_ids)]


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


def _refuse_overflow(route: Route, values: Floats) -> None:
    # As integers, infinities and NaNs are the largest values of each sign. That is far quicker
    # to find than with isfinite, which NumPy does not vectorize for fp16.
    if values.view(np.int16).max() < 0x7C00 and values.view(np.uint16).max() < 0xFC00:
        return
    sample, column = np.argwhere(~np.isfinite(values))[0]
    name = route.keys[int(np.searchsorted(route.columns, column, "right")) - 1]
    raise InvalidRequest(
        f"output {name!r} (sample {sample}) does not fit in fp16, whose largest value is 65504; "
        "ask for fp32"
    )
