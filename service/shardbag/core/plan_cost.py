"""What a table is expected to cost the shards that hold it, for one sample.

Work is an integer, since sums of floats differ between Python releases and every process must
derive the same plan. Its unit is one byte of a stored row, read once.
"""

from shardbag.core.errors import InvalidModel
from shardbag.core.schema import Table

# Rough weights. An id is checked, sent and likely to miss the cache. A reply is copied a few times.
ID_WORK = 64
REPLY_FLOAT_WORK = 16

MAX_IDS_PER_BAG = 10**9


def expected_ids(table: Table, rows: int) -> float:
    """The ids of one sample that fall in `rows` of the table's rows, if all are equally popular."""
    if not 0 <= table.ids_per_bag <= MAX_IDS_PER_BAG:
        raise InvalidModel(
            f"table {table.name!r}: ids_per_bag is {table.ids_per_bag}; "
            f"it must be 0 to {MAX_IDS_PER_BAG}"
        )
    return len(table.feature_names) * table.ids_per_bag * (rows / table.num_embeddings)


def expected_work(table: Table, rows: int) -> int:
    """The work of a shard that holds `rows` of the table. Cutting divides ids, but not replies."""
    lookups = round(expected_ids(table, rows) * (ID_WORK + table.row_bytes))
    return lookups + len(table.feature_names) * table.embedding_dim * REPLY_FLOAT_WORK
