"""What a table is expected to cost the shards that hold it: memory, and work for one sample.

Work is an integer, since sums of floats differ between Python releases and every process must
derive the same plan. Its unit is one byte of a stored row, read once.
"""

from bisect import bisect_right
from dataclasses import replace
from operator import itemgetter

from shardbag.base.errors import InvalidModel
from shardbag.model.plan import Piece
from shardbag.model.schema import Table

# Rough weights. An id is checked, sent and likely to miss the cache. A reply is copied a few times.
ID_WORK = 64
REPLY_FLOAT_WORK = 16
# An id map has a raw id and a row number for each row.
ID_MAP_BYTES = 16
# A mixed key, and at most this much of the directory.
KEY_INDEX_BYTES = 8 + 2

MAX_IDS_PER_BAG = 10**9
# The unit in which shares of one table's lookups are counted.
ALL_LOOKUPS = 2**50


def held_row_bytes(table: Table) -> int:
    if table.keyed:
        return table.row_bytes + KEY_INDEX_BYTES
    return table.row_bytes + (ID_MAP_BYTES if table.id_policy.has_id_map else 0)


def held_bytes(table: Table) -> int:
    return table.num_embeddings * held_row_bytes(table)


def expected_rows(table: Table, piece: Piece) -> int:
    """The piece's rows, or its share of a keyed table's expected keys."""
    return -(-table.num_embeddings * piece.rows // table.span)


def stays_whole(table: Table) -> bool:
    """Whether the table must fit on one shard, beside the `data_parallel` ones."""
    if table.sharding == "auto":
        return not table.id_policy.can_be_cut
    return table.sharding == "table_wise"


def lookups_before(table: Table, row: int) -> int:
    """Of `ALL_LOOKUPS`, those that go to earlier rows. Between two points, rows count alike."""
    points = table.traffic
    at = bisect_right(points, row, key=itemgetter(0))
    low_row, low_share = points[at - 1] if at else (0, 0.0)
    high_row, high_share = points[at] if at < len(points) else (table.num_embeddings, 1.0)
    low, high = round(low_share * ALL_LOOKUPS), round(high_share * ALL_LOOKUPS)
    return low + (high - low) * (row - low_row) // max(high_row - low_row, 1)


def expected_ids(table: Table, rows: int, start: int | None = None) -> float:
    """The ids of one sample that fall in `rows` rows from `start`, or in as many average rows."""
    if not 0 <= table.ids_per_bag <= MAX_IDS_PER_BAG:
        raise InvalidModel(
            f"table {table.name!r}: ids_per_bag is {table.ids_per_bag}; "
            f"it must be 0 to {MAX_IDS_PER_BAG}"
        )
    share = rows / table.num_embeddings
    if table.traffic and start is not None:
        share = (lookups_before(table, start + rows) - lookups_before(table, start)) / ALL_LOOKUPS
    return len(table.feature_names) * table.ids_per_bag * share


def as_rows(table: Table, piece: Piece) -> tuple[Table, int, int]:
    """Lookups fall evenly on a keyed table's range, however few keys it has."""
    return replace(table, num_embeddings=table.span), piece.rows, piece.start


def expected_lookups(table: Table, piece: Piece) -> float:
    return expected_ids(*as_rows(table, piece))


def expected_work(table: Table, rows: int, start: int | None = None) -> int:
    """The work of one piece. Cutting divides the ids, but each piece sends its own pooled reply."""
    ids, reply = expected_ids(table, rows, start), table.embedding_dim * REPLY_FLOAT_WORK
    if table.pooling == "none":
        return max(round(ids * (ID_WORK + table.row_bytes + reply)), 1)
    return round(ids * (ID_WORK + table.row_bytes)) + len(table.feature_names) * reply
