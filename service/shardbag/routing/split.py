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
    """A kernel call of the route with this request's bags for it, which have at least one id."""

    kernel_call: KernelCall
    bags: Bags


def split(route: Route, request: Prepared) -> list[Work]:
    """The kernel calls that have at least one id, in shard order, with their bags."""
    work = []
    for call in route.kernel_calls:
        if len((batch := request.parts[call.part]).values):
            bags = _bags_for(call, batch, request.bounds[call.part])
            if len(bags.ids):
                work.append(Work(call, bags))
    return work


def _bags_for(call: KernelCall, batch: JaggedBatch, bounds: list[int]) -> Bags:
    spans = [slice(bounds[keys.start], bounds[keys.stop]) for keys in call.key_runs]
    lengths = batch.lengths.reshape(-1, batch.batch_size).take(call.keys, axis=0).ravel()
    id_runs, weights = [batch.values[span] for span in spans], None
    if call.weighted and batch.weights is not None:
        weights = np.concatenate([batch.weights[span] for span in spans])
    if call.row_wise_dim is not None:
        return _keep_own_rows(call, lengths, np.concatenate(id_runs), weights)
    ids: Integers = np.concatenate(id_runs, dtype="i8" if call.is_raw else "i4")
    lengths32 = lengths.astype(np.int32, copy=False)
    return Bags(call.pieces, lengths32, ids, weights, call.half, False, call.is_raw)


def _keep_own_rows(
    call: KernelCall, lengths: Integers, ids: Integers, weights: NDArray[np.float32] | None
) -> Bags:
    """Keep the ids in each piece's row range, counted from the start of the piece.

    For rows 4 to 7, the bags [[1, 5], [6], [2]] become [[1], [2], []].
    """
    offsets = offsets_of(lengths)
    bounds = offsets[:: len(lengths) // len(call.pieces)]
    counts = bounds[1:] - bounds[:-1]
    rows = ids - call.first_rows.repeat(counts)
    (kept,) = (as_unsigned(rows) < call.num_rows.repeat(counts)).nonzero()
    ends = kept.searchsorted(offsets)  # The offsets of the bags among the kept ids.
    return Bags(
        call.pieces,
        (ends[1:] - ends[:-1]).astype(np.int32),
        rows.take(kept).astype(np.int32),
        None if weights is None else weights.take(kept),
        sparse=True,
    )
