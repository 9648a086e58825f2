"""Check a request's ids and weights, and cut it into each shard's work."""

from typing import NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from shardbag.core.bags import Bags
from shardbag.core.batch import JaggedBatch
from shardbag.core.errors import InvalidRequest
from shardbag.core.jagged import Integers, as_unsigned, first_outside, offsets_of
from shardbag.core.request import Request
from shardbag.core.route import Leg, Route


class Work(NamedTuple):
    leg: Leg
    bags: Bags


def split(route: Route, request: Request) -> list[Work]:
    """The legs that have at least one id, in shard order, with their bags."""
    if not request.batch_size:
        return []
    bounds = [_validate(route, part, batch) for part, batch in enumerate(request.parts)]
    work = []
    for leg in route.legs:
        bags = _bags_for(leg, request.parts[leg.part], bounds[leg.part])
        if len(bags.ids):
            work.append(Work(leg, bags))
    return work


def _validate(route: Route, part: int, batch: JaggedBatch) -> list[int]:
    """Refuse bad ids and weights. Returns where each key's ids start, and where the last end."""
    batch._check()  # The arrays are the caller's, who may have reused them.
    bounds = offsets_of(batch.lengths)[:: batch.batch_size]
    if (position := first_outside(batch.values, bounds, route.row_limits[part])) is not None:
        _refuse_id(route, part, batch, position)
    if batch.weights is not None and not np.isfinite(batch.weights).all():
        position = int(np.argmin(np.isfinite(batch.weights)))
        key, sample = _locate(batch, position)
        raise InvalidRequest(
            f"feature {batch.keys[key]!r}: weight {batch.weights[position]} (sample {sample}) "
            "is not a finite 32-bit float"
        )
    as_list: list[int] = bounds.tolist()
    return as_list


def _refuse_id(route: Route, part: int, batch: JaggedBatch, position: int) -> NoReturn:
    key, sample = _locate(batch, position)
    start = f"feature {batch.keys[key]!r}: id {batch.values[position]} (sample {sample})"
    tables = [out.table for out in route.outputs if (out.part, out.key) == (part, key)]
    if not tables:
        raise InvalidRequest(f"{start} is negative")
    table = min(tables, key=lambda table: table.num_embeddings)
    raise InvalidRequest(
        f"{start} is outside table {table.name!r}, which has {table.num_embeddings} rows"
    )


def _locate(batch: JaggedBatch, position: int) -> tuple[int, int]:
    """The key and the sample of `batch.values[position]`."""
    return divmod(int(batch.offsets.searchsorted(position, "right")) - 1, batch.batch_size)


def _bags_for(leg: Leg, batch: JaggedBatch, bounds: list[int]) -> Bags:
    spans = [slice(bounds[keys.start], bounds[keys.stop]) for keys in leg.segments]
    lengths = batch.lengths.reshape(-1, batch.batch_size).take(leg.keys, axis=0).ravel()
    values, weights = batch.values, None
    if leg.weighted and batch.weights is not None:
        weights = np.concatenate([batch.weights[span] for span in spans])
    if leg.partial_dim is not None:
        return _keep_own_rows(leg, lengths, np.concatenate([values[s] for s in spans]), weights)
    ids = np.concatenate([values[span] for span in spans], dtype=np.int32)
    return Bags(leg.pieces, lengths.astype(np.int32, copy=False), ids, weights, leg.half)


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
