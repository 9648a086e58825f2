"""Says why a model does not fit its shards, and what would make it fit."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import get_args

from shardbag.base.sizes import format_bytes, parse_bytes
from shardbag.model.cost import held_bytes, held_row_bytes, stays_whole
from shardbag.model.schema import Dtype, Table, row_bytes

Fits = Callable[[Sequence[Table], int, int], bool]
"""Whether the planner can place these tables on so many shards of so many bytes."""

NAMES_SHOWN = 3


def least_memory(tables: Sequence[Table], num_shards: int) -> int:
    """No plan needs less on its fullest shard."""
    even_share = -(-_bytes_needed(tables, num_shards) // num_shards)
    return max(even_share, _replicated_bytes(tables) + max(map(_least_piece, tables), default=0))


def explain_shortfall(tables: Sequence[Table], num_shards: int, memory: int, fits: Fits) -> str:
    """One line. Each remedy has been tried on the planner, and is enough alone."""
    searches = (_more_memory, _more_shards, _smaller_dtype, _row_wise)
    remedies = [search(tables, num_shards, memory, fits) for search in searches]
    needed, available = _bytes_needed(tables, num_shards), num_shards * memory
    return (
        f"the model does not fit: it needs {_exactly(needed)}, and {_exactly(available)} are "
        f"available as {num_shards} x {format_bytes(memory)}{_obstacle(tables, num_shards, memory)}"
        f". Remedies: {'; or '.join(filter(None, remedies))}"
    )


def _exactly(count: int) -> str:
    return f"{format_bytes(count)} ({count:,} bytes)" if count >= 1024 else f"{count} bytes"


def _replicated_bytes(tables: Sequence[Table]) -> int:
    return sum(held_bytes(table) for table in tables if table.sharding == "data_parallel")


def _bytes_needed(tables: Sequence[Table], num_shards: int) -> int:
    return sum(held_bytes(table) for table in tables) + (num_shards - 1) * _replicated_bytes(tables)


def _least_piece(table: Table) -> int:
    """The bytes of a table that must lie together, beside the replicas."""
    if table.sharding == "data_parallel":
        return 0
    return held_bytes(table) if stays_whole(table) else held_row_bytes(table)


def _obstacle(tables: Sequence[Table], num_shards: int, memory: int) -> str:
    replicated, largest = _replicated_bytes(tables), max(tables, key=_least_piece)
    if stays_whole(largest) and held_bytes(largest) > memory:
        kind = "table_wise" if largest.id_policy.can_be_cut else "ZCH"
        return f"; {kind} table {largest.name!r} takes {format_bytes(held_bytes(largest))} on one"
    if replicated:
        return f"; data_parallel tables take {format_bytes(replicated)} on each"
    if _bytes_needed(tables, num_shards) <= num_shards * memory:
        whole = "tables" if stays_whole(largest) else "rows"
        return f"; no way was found to divide whole {whole} that evenly"
    return ""


def _more_memory(tables: Sequence[Table], num_shards: int, memory: int, fits: Fits) -> str | None:
    least = max(least_memory(tables, num_shards), memory + 1)
    # Sizes are tried as they are printed, which may round down. Twice the least always fits.
    sizes = [format_bytes(least * permille // 1000) for permille in range(1000, 2500)]
    found = _fewest(0, len(sizes) - 1, lambda i: fits(tables, num_shards, parse_bytes(sizes[i])))
    return None if found is None else f"give each shard {sizes[found]}"


def _more_shards(tables: Sequence[Table], num_shards: int, memory: int, fits: Fits) -> str | None:
    replicated = _replicated_bytes(tables)
    if memory <= replicated:
        return None
    least = -(-(_bytes_needed(tables, 1) - replicated) // (memory - replicated))
    least = max(least, num_shards + 1)
    # Packing whole tables can waste half of the room, but no more.
    enough = _fewest(least, 2 * least, lambda count: fits(tables, count, memory))
    return f"use {enough} shards" if enough else None


def _smaller_dtype(tables: Sequence[Table], num_shards: int, memory: int, fits: Fits) -> str | None:
    for dtype in get_args(Dtype)[1:]:
        narrowed = [
            replace(table, dtype=dtype)
            if row_bytes(dtype, table.embedding_dim) < table.row_bytes
            else table
            for table in tables
        ]
        if fits(narrowed, num_shards, memory):
            needed = format_bytes(_bytes_needed(narrowed, num_shards))
            return f"store the tables as {dtype}, which needs {needed}"
    return None


def _row_wise(tables: Sequence[Table], num_shards: int, memory: int, fits: Fits) -> str | None:
    """Which of the tables that may not be cut would have to be, taking the largest first."""
    by_size = sorted((t for t in tables if t.id_policy.can_be_cut), key=lambda table: -table.nbytes)
    uncut = [table.name for table in by_size if table.sharding in ("table_wise", "data_parallel")]

    def fits_with(count: int) -> bool:
        names = set(uncut[:count])
        cut = [replace(t, sharding="row_wise") if t.name in names else t for t in tables]
        return fits(cut, num_shards, memory)

    if not (count := _fewest(1, len(uncut), fits_with)):
        return None
    shown = ", ".join(map(repr, uncut[: min(count, NAMES_SHOWN)]))
    more = f" and the next {count - NAMES_SHOWN} in size" if count > NAMES_SHOWN else ""
    return f"use row_wise for {shown}{more}"


def _fewest(low: int, high: int, enough: Callable[[int], bool]) -> int | None:
    """Bisect for a count in `low..high` that was seen to be enough."""
    if low > high:
        return None
    if enough(low):
        return low
    if not enough(high):
        return None
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if enough(middle) else (middle, high)
    return high
