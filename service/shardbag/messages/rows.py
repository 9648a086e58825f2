"""The limits of a call for stored rows, which callers keep to and servers enforce."""

from shardbag.base.errors import InvalidRequest
from shardbag.model.model import Model
from shardbag.v1.copies_pb2 import RowsRequest

MAX_RANGES = 4096
MAX_ROW_BYTES = 4 * 2**20


def check_ranges(request: RowsRequest, model: Model) -> int:
    """Refuse ranges that are outside their pieces, or too large. Returns their rows' bytes."""
    if not 0 < len(request.ranges) <= MAX_RANGES or request.slot >= model.plan.num_shards:
        raise InvalidRequest(f"a call asks one of the plan's slots for 1 to {MAX_RANGES} ranges")
    pieces, rows, size = model.plan.by_shard[request.slot], 0, 0
    for each in request.ranges:
        if each.piece >= len(pieces) or not each.start < each.stop <= pieces[each.piece].rows:
            raise InvalidRequest(f"piece {each.piece} has no rows {each.start} to {each.stop}")
        rows += each.stop - each.start
        size += (each.stop - each.start) * model.schema.by_name[pieces[each.piece].table].row_bytes
    if size > MAX_ROW_BYTES and rows > 1:
        raise InvalidRequest(f"a call asks for {MAX_ROW_BYTES} bytes of rows at most, not {size}")
    return size
