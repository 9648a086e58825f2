"""The limits of a call for stored rows, which callers keep to and servers enforce."""

from shardbag.base.errors import InvalidRequest
from shardbag.model.model import Model
from shardbag.v1.copies_pb2 import ROWS_WANTED_ROWS, RowsRequest

MAX_RANGES = 4096
MAX_ROW_BYTES = 4 * 2**20


def check_ranges(request: RowsRequest, model: Model) -> int:
    """Refuse ranges that are outside their pieces, or too large. Returns their rows' bytes.

    Only its shard knows the size of a range of keys, so that counts as the most that a call gets.
    """
    if not 0 < len(request.ranges) <= MAX_RANGES or request.slot >= model.plan.num_shards:
        raise InvalidRequest(f"a call asks one of the plan's slots for 1 to {MAX_RANGES} ranges")
    pieces, rows, size, has_keys = model.plan.by_shard[request.slot], 0, 0, False
    for each in request.ranges:
        if each.piece >= len(pieces) or not each.start < each.stop <= pieces[each.piece].rows:
            raise InvalidRequest(f"piece {each.piece} has no rows {each.start} to {each.stop}")
        table = model.schema.by_name[pieces[each.piece].table]
        if table.keyed:
            has_keys = True
        elif request.wanted != ROWS_WANTED_ROWS:
            raise InvalidRequest(f"table {table.name!r} has no keys")
        else:
            rows += each.stop - each.start
            size += (each.stop - each.start) * table.row_bytes
    if size > MAX_ROW_BYTES and rows > 1:
        raise InvalidRequest(f"a call asks for {MAX_ROW_BYTES} bytes of rows at most, not {size}")
    return max(size, MAX_ROW_BYTES) if has_keys else size
