"""Cut a request into each shard's work."""

from typing import NamedTuple

import numpy as np

from shardbag import native
from shardbag.base.jagged import Integers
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
            bags = _bags_for(call, batch, request.offsets[call.part])
            if len(bags.ids):
                work.append(Work(call, bags))
    return work


def _bags_for(call: KernelCall, batch: JaggedBatch, offsets: Integers) -> Bags:
    """A whole table gets all of its key's ids, and a row-wise piece those in its range."""
    size, start_of = batch.batch_size, offsets.item
    room = sum([start_of(keys.stop * size) - start_of(keys.start * size) for keys in call.key_runs])
    ids: Integers = np.empty(room, "i8" if call.is_raw else "i4")
    lengths = np.empty(len(call.pieces) * size, np.int32)
    weights = np.empty(room, np.float32) if call.weighted and batch.weights is not None else None
    kept = native.take_bags(
        batch.values, offsets, batch.weights, call.picks, (ids, lengths, weights)
    )
    if kept < room:
        ids, weights = ids[:kept], None if weights is None else weights[:kept]
    sparse = call.is_row_wise and not call.stored
    return Bags(call.pieces, lengths, ids, weights, call.half, sparse, call.is_raw, call.stored)
