"""The shard's own check of all work. The kernels check nothing, and a caller may be anyone."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardbag import native
from shardbag.base.errors import InvalidRequest
from shardbag.routing.bags import Bags
from shardbag_shards.kernels.interface import Job
from shardbag_shards.versions.locator import RowLocator

# Searching a ZCH map for one id takes about as long as pooling this many bytes.
_BYTES_PER_SEARCH = 512


class CheckedJob(NamedTuple):
    """A job that is safe to pool, unless it has `limits`, and what it will cost.

    Its ids are rows of their pieces or, if they are still raw, mixed keys or ZCH ids.
    """

    job: Job
    result_bytes: int
    work_bytes: int
    """About how many bytes pooling it reads and writes."""
    limits: NDArray[np.uint64] | None = None
    """Each piece's row count, if the ids are yet to be checked. `Chunk.job` does that."""


def check_bags(bags: Bags, locator: RowLocator, is_for_gpu: bool = False) -> CheckedJob:
    """Raises InvalidRequest unless the arrays fit each other, and the pieces that they name.

    Rows that are for a GPU are checked later, in the pass that copies them to pinned memory.
    """
    selection = locator.select(bags.pieces)
    lengths, count, size = bags.lengths, len(bags.ids), bags.batch_size
    if not size or len(lengths) != size * len(bags.pieces):
        raise InvalidRequest(f"{len(lengths)} lengths do not fit {len(bags.pieces)} pieces")
    offsets = np.empty(len(lengths) + 1, np.int32)
    takes_rows = not (bags.is_raw or selection.id_maps or selection.keyed)
    limits_now: NDArray[np.uint64] | None = selection.row_counts
    limits_later = None
    if is_for_gpu and takes_rows:
        limits_now, limits_later = None, limits_now
    # One pass accepts nearly every call. The rest are for ZCH or keyed tables, or are refused.
    if not (takes_rows and native.check_bags(bags.ids, lengths, limits_now, offsets)):
        if not native.check_bags(bags.ids, lengths, None, offsets):
            raise InvalidRequest(f"the lengths are negative, or do not sum to the {count} ids")
        if not (bags.is_raw and len(selection.id_maps) == len(bags.pieces)):
            bags = locator.rows_of(bags, selection, offsets[::size])
    search_bytes = _BYTES_PER_SEARCH * count if selection.id_maps else 0
    weights = bags.weights
    if weights is not None and (len(weights) != count or not np.isfinite(weights).all()):
        raise InvalidRequest(f"each of the {count} ids needs one finite weight")
    if bags.stored:
        if lengths.max() > 1 or weights is not None or not selection.has_one_row_size:
            raise InvalidRequest("stored rows are for unweighted bags of one id, and of one size")
        result_bytes = count * selection.largest_row_bytes
        return CheckedJob(
            Job(bags, offsets), result_bytes, result_bytes + search_bytes, limits_later
        )
    if bags.sparse and (bags.half or not selection.has_one_dim):
        raise InvalidRequest("a sparse block is float32, and its pieces share one dim")
    result_bytes = size * selection.width * (2 if bags.half else 4)
    work_bytes = result_bytes + count * selection.largest_row_bytes + search_bytes
    return CheckedJob(Job(bags, offsets), result_bytes, work_bytes, limits_later)
