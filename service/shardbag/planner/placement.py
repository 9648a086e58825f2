"""A plan in the making: ways to put a table on shards of limited memory."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from shardbag.model.cost import expected_work, held_bytes, held_row_bytes
from shardbag.model.plan import MAX_PIECE_ROWS, Piece, Plan
from shardbag.model.schema import Table
from shardbag.planner.cuts import RowRanges, cut_by_both, cut_by_traffic, cut_in_order, rows_in

# Bounds the search for a packing. It counts steps, not seconds, so that every machine agrees.
SEARCH_BUDGET = 100_000
# A quarter of the rows that a piece can have, which leaves room for inserts and updates.
_EXPECTED_KEYS_IN_PIECE = 2**29


class Placement:
    """The tables that have been placed so far, with no shard over its memory.

    Each way to place tables says whether they fitted, and changes nothing if they did not.
    """

    def __init__(self, tables: Sequence[Table], num_shards: int, memory: int) -> None:
        self._tables = tables
        self._shards = range(num_shards)
        self._memory = memory
        self._total_bytes = sum(held_bytes(table) for table in tables)
        self._total_work = sum(expected_work(table, table.num_embeddings) for table in tables)
        self._bytes = [0] * num_shards
        self._work = [0] * num_shards
        self._parts: dict[str, dict[int, RowRanges]] = {}
        self._replicated: set[str] = set()

    def replicate(self, tables: Sequence[Table]) -> bool:
        """Copy the tables to every shard. Their work is not counted: the router evens it out."""
        nbytes = sum(held_bytes(table) for table in tables)
        if max(self._bytes) + nbytes > self._memory:
            return False
        self._bytes = [held + nbytes for held in self._bytes]
        self._replicated.update(table.name for table in tables)
        return True

    def spread(self, table: Table, parts: int) -> bool:
        """Cut the table into equal parts, and put each on another of the least loaded shards."""
        rows, longer = divmod(table.num_embeddings, parts)
        sizes = [rows + (i < longer) for i in range(parts)]
        if table.traffic:
            return self._deal(table, cut_by_both(table, sizes))
        ranked = self._ranked(sizes[0] * held_row_bytes(table), expected_work(table, sizes[0]))
        if len(ranked) < parts:
            return False
        shards, in_order = zip(*sorted(zip(ranked, sizes, strict=False)), strict=True)
        self._hold(table, shards, cut_in_order(in_order))
        return True

    def spread_by_traffic(self, table: Table, parts: int) -> bool:
        """As `spread`, but each part is one range with an equal share of the lookups."""
        return bool(table.traffic) and self._deal(table, cut_by_traffic(table, parts))

    def pour(self, table: Table) -> bool:
        """Cut the table wherever a shard is full, starting with the shard that has most room."""
        left, row_bytes = table.num_embeddings, held_row_bytes(table)
        taken: dict[int, int] = {}
        for shard in sorted(self._shards, key=self._bytes.__getitem__):
            if rows := min(left, (self._memory - self._bytes[shard]) // row_bytes):
                taken[shard] = rows
                left -= rows
        if left:
            return False
        shards = sorted(taken)
        self._hold(table, shards, cut_by_both(table, [taken[shard] for shard in shards]))
        return True

    def pack(self, tables: Sequence[Table]) -> bool:
        """Search for any way to hold the tables whole, however uneven."""
        tables = sorted(tables, key=lambda table: -held_bytes(table))
        rooms = [self._memory - held for held in self._bytes]
        shards = _search([held_bytes(table) for table in tables], rooms)
        if shards is None:
            return False
        for table, shard in zip(tables, shards, strict=True):
            self._hold(table, [shard], [[range(table.num_embeddings)]])
        return True

    def plan(self) -> Plan:
        """The pieces by shard, then in the model's order, which is how a plan file lists them."""
        pieces = [piece for table in self._tables for piece in self._pieces(table)]
        return Plan(len(self._shards), tuple(sorted(pieces, key=lambda piece: piece.shard)))

    def _ranked(self, nbytes: int, work: int) -> list[int]:
        """The shards with room for a part of this size, the best first."""
        # The best shard adds least to the sum of the squares of the shares of bytes and of work.
        per_byte, per_work = nbytes * self._total_work**2, work * self._total_bytes**2
        ranked = sorted(
            (held * per_byte + self._work[shard] * per_work, shard)
            for shard, held in enumerate(self._bytes)
            if held + nbytes <= self._memory
        )
        return [shard for _, shard in ranked]

    def _deal(self, table: Table, parts: list[RowRanges]) -> bool:
        """One hot row can make a part heavier than the others. It goes to the best shard."""
        parts = sorted(parts, key=lambda part: -_work_of(table, part))
        nbytes = max(map(rows_in, parts)) * held_row_bytes(table)
        ranked = self._ranked(nbytes, _work_of(table, parts[0]))
        if len(ranked) < len(parts):
            return False
        self._hold(table, ranked[: len(parts)], parts)
        return True

    def _hold(self, table: Table, shards: Sequence[int], parts: Sequence[RowRanges]) -> None:
        self._parts[table.name] = dict(zip(shards, parts, strict=True))
        row_bytes = held_row_bytes(table)
        for shard, part in self._parts[table.name].items():
            self._bytes[shard] += rows_in(part) * row_bytes
            self._work[shard] += _work_of(table, part)

    def _pieces(self, table: Table) -> list[Piece]:
        if table.name in self._replicated:
            return [Piece(table.name, 0, table.span, shard) for shard in self._shards]
        if table.keyed:
            return _key_ranges(table, self._parts[table.name])
        return [
            Piece(table.name, start, min(start + MAX_PIECE_ROWS, rows.stop), shard)
            for shard, part in self._parts[table.name].items()
            for rows in part
            for start in rows[::MAX_PIECE_ROWS]
        ]


def _key_ranges(table: Table, parts: dict[int, RowRanges]) -> list[Piece]:
    """Ranges of the mix, in proportion to the expected keys that each shard was given."""
    sizes = {shard: rows_in(part) for shard, part in parts.items()}
    # One key more is a large share of a small table, and would stay so as the table grew.
    is_even = max(sizes.values()) - min(sizes.values()) <= 1
    weights = [1 if is_even else size for size in sizes.values()]
    edges = [table.span * before // sum(weights) for before in accumulate(weights, initial=0)]
    pieces = []
    for (shard, size), (start, stop) in zip(sizes.items(), pairwise(edges), strict=True):
        count = -(-size // _EXPECTED_KEYS_IN_PIECE)
        cuts = [start + (stop - start) * at // count for at in range(count + 1)]
        pieces += [
            Piece(table.name, low, high, shard) for low, high in pairwise(cuts) if low < high
        ]
    return pieces


def _work_of(table: Table, part: RowRanges) -> int:
    return sum(expected_work(table, len(rows), rows.start) for rows in part)


def _search(sizes: list[int], rooms: list[int]) -> list[int] | None:
    """A shard for each of the falling sizes: the tightest fit first, backing up at a dead end."""
    spare = sum(rooms) - sum(sizes)
    chosen: list[int] = []
    untried: list[list[int]] = []
    for _ in range(len(sizes) + 1 + SEARCH_BUDGET // (len(rooms) + 8)):
        if len(chosen) == len(sizes):
            return chosen
        size = sizes[len(chosen)]
        if len(untried) == len(chosen):
            wasted = sum(room for room in rooms if room < sizes[-1])
            untried.append(_candidates(size, rooms) if wasted <= spare else [])
        if untried[-1]:
            chosen.append(untried[-1].pop())
            rooms[chosen[-1]] -= size
        elif chosen:
            untried.pop()
            shard = chosen.pop()
            rooms[shard] += sizes[len(chosen)]
        else:
            break
    return None


def _candidates(size: int, rooms: list[int]) -> list[int]:
    """Shards with room, the tightest last. Those with equal room are alike, so one stands in."""
    first: dict[int, int] = {}
    for shard, room in enumerate(rooms):
        if room >= size:
            first.setdefault(room, shard)
    return [first[room] for room in sorted(first, reverse=True)]
