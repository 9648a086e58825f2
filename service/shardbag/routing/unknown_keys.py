"""What becomes of the keys that shards did not find.

A shard pools the table's default row for them, or else zeros, and says where they were. Here they
are refused or counted, and `merge` takes those that are skipped out of means and sequences.
"""

from collections.abc import Sequence
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import InvalidRequest
from shardbag.base.jagged import offsets_of
from shardbag.model.keys import RANGE_BITS, show_key, unmix
from shardbag.request.pooled import UnknownKeys
from shardbag.routing.prepare import Prepared
from shardbag.routing.route import Route
from shardbag.routing.selection import SelectedOutput
from shardbag.routing.split import Work

NotFoundIn = tuple[Work, NDArray[np.int32]]
"""A kernel call, and the rising positions among its ids of the keys that were not found."""


def count_unknown(route: Route, request: Prepared, reported: Sequence[NotFoundIn]) -> UnknownKeys:
    """By the bags that were sent, so for a sequence, by its looked-up keys. May refuse them."""
    unknown: UnknownKeys = {}
    for (call, bags), positions in reported:
        in_bags = offsets_of(bags.lengths).searchsorted(positions, "right") - 1
        counts = np.bincount(in_bags, minlength=len(bags.lengths)).astype(np.int32)
        lookups, firsts = np.unique(in_bags // bags.batch_size, return_index=True)
        for lookup, first in zip(lookups.tolist(), firsts.tolist(), strict=True):
            output = route.keyed_outputs[call.outputs[lookup]]
            if output.table.keyed and output.table.keyed.unknown == "error":
                start = np.uint64(call.starts[lookup] << RANGE_BITS)
                _refuse(output, request, unmix(bags.ids[[positions[first]]].view("u8") + start)[0])
            own = counts.reshape(len(bags.pieces), -1)[lookup]
            unknown[output.name] = unknown[output.name] + own if output.name in unknown else own
    return unknown


def _refuse(output: SelectedOutput, request: Prepared, key: int) -> NoReturn:
    (batch,), table = request.parts[output.part]._take([output.key]), output.table
    sample = batch.offsets.searchsorted(np.argmax(batch.values == key), "right") - 1
    raise InvalidRequest(
        f"feature {output.feature!r}: key {show_key(int(key), table.has_string_keys)} "
        f"(sample {sample}) is not in table {table.name!r}"
    )
