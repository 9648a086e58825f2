"""Cut a request into each shard's work."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardbag.base.jagged import Integers, as_unsigned, offsets_of
from shardbag.request.batch import JaggedBatch
from shardbag.routing.bags import Bags
from shardbag.routing.output_group import Leg
from shardbag.routing.prepare import Prepared
from shardbag.routing.route import Route


class Work(NamedTuple):
    leg: Leg
    bags: Bags


def split(route: Route, request: Prepared) -> list[Work]:
    """The legs that have at least one id, in shard order, with their bags."""
    work = []
    for leg in route.legs:
        if len((batch := request.parts[leg.part]).values):
            bags = _bags_for(leg, batch, request.bounds[leg.part])
            if len(bags.ids):
                work.append(Work(leg, bags))
    return work


def _bags_for(leg: Leg, batch: JaggedBatch, bounds: list[int]) -> Bags:
    spans = [slice(bounds[keys.start], bounds[keys.stop]) for keys in leg.segments]
    lengths = batch.lengths.reshape(-1, batch.batch_size).take(leg.keys, axis=0).ravel()
    segments, weights = [batch.values[span] for span in spans], None
    if leg.weighted and batch.weights is not None:
        weights = np.concatenate([batch.weights[span] for span in spans])
    if leg.partial_dim is not None:
        return _keep_own_rows(leg, lengths, np.concatenate(segments), weights)
    ids: Integers = np.concatenate(segments, dtype="i8" if leg.is_raw else "i4")
    lengths32 = lengths.astype(np.int32, copy=False)
    return Bags(leg.pieces, lengths32, ids, weights, leg.half, False, leg.is_raw)


def _keep_own_rows(
    leg: Leg, lengths: Integers, ids: Integers, weights: NDArray[np.float32] | None
) -> Bags:
    """Keep the ids in each piece's row range, counted from the start of the piece.

    For rows 4 to 7, the bags [[1, 5], [6], [2]] become [[1], [2], []].
    """
    offsets = offsets_of(lengths)
    bounds = offsets[:: len(lengths) // len(leg.pieces)]
    counts = bounds[1:] - bounds[:-1]
    rows = ids - leg.first_rows.repeat(counts)
    (kept,) = (as_unsigned(rows) < leg.num_rows.repeat(counts)).nonzero()
    ends = kept.searchsorted(offsets)
    return Bags(
        leg.pieces,
        (ends[1:] - ends[:-1]).astype(np.int32),
        rows.take(kept).astype(np.int32),
        None if weights is None else weights.take(kept),
        sparse=True,
    )
