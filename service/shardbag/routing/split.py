"""Cut a request into each shard's work."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardbag.base.jagged import Integers, as_unsigned, offsets_of
from shardbag.request.batch import JaggedBatch
from shardbag.routing.bags import Bags
from shardbag.routing.output_group import KernelCall
from shardbag.routing.prepare import Prepared
from shardbag.routing.route import Route


class Work(NamedTuple):
    kernel_call: KernelCall
    bags: Bags


def split(route: Route, request: Prepared) -> list[Work]:
    """The kernel calls that have at least one id, in shard order, with their bags."""
    work = []
    for kernel_call in route.kernel_calls:
        if len((batch := request.parts[kernel_call.part]).values):
            bags = _bags_for(kernel_call, batch, request.bounds[kernel_call.part])
            if len(bags.ids):
                work.append(Work(kernel_call, bags))
    return work


def _bags_for(kernel_call: KernelCall, batch: JaggedBatch, bounds: list[int]) -> Bags:
    spans = [slice(bounds[keys.start], bounds[keys.stop]) for keys in kernel_call.segments]
    lengths = batch.lengths.reshape(-1, batch.batch_size).take(kernel_call.keys, axis=0).ravel()
    segments, weights = [batch.values[span] for span in spans], None
    if kernel_call.weighted and batch.weights is not None:
        weights = np.concatenate([batch.weights[span] for span in spans])
    if kernel_call.partial_dim is not None:
        return _keep_own_rows(kernel_call, lengths, np.concatenate(segments), weights)
    ids: Integers = np.concatenate(segments, dtype="i8" if kernel_call.is_raw else "i4")
    lengths32 = lengths.astype(np.int32, copy=False)
    return Bags(
        kernel_call.pieces, lengths32, ids, weights, kernel_call.half, False, kernel_call.is_raw
    )


def _keep_own_rows(
    kernel_call: KernelCall, lengths: Integers, ids: Integers, weights: NDArray[np.float32] | None
) -> Bags:
    """Keep the ids in each piece's row range, counted from the start of the piece.

    For rows 4 to 7, the bags [[1, 5], [6], [2]] become [[1], [2], []].
    """
    offsets = offsets_of(lengths)
    bounds = offsets[:: len(lengths) // len(kernel_call.pieces)]
    counts = bounds[1:] - bounds[:-1]
    rows = ids - kernel_call.first_rows.repeat(counts)
    (kept,) = (as_unsigned(rows) < kernel_call.num_rows.repeat(counts)).nonzero()
    ends = kept.searchsorted(offsets)
    return Bags(
        kernel_call.pieces,
        (ends[1:] - ends[:-1]).astype(np.int32),
        rows.take(kept).astype(np.int32),
        None if weights is None else weights.take(kept),
        sparse=True,
    )
