"""A plan in the making: ways to put a table on shards of limited memory."""

from collections.abc import Sequence

from shardbag.core.plan import MAX_PIECE_ROWS, Piece, Plan
from shardbag.core.plan_cost import expected_work
from shardbag.core.schema import Table

# Bounds the search for a packing. It counts steps, not seconds, so that every machine agrees.
SEARCH_BUDGET = 100_000


class Placement:
    """Each way to place tables says whether they fitted, and changes nothing if they did not."""

    def __init__(self, tables: Sequence[Table], num_shards: int, memory: int) -> None:
        self._tables = tables
        self._shards = range(num_shards)
        self._memory = memory
        self._total_bytes = sum(table.nbytes for table in tables)
        self._total_work = sum(expected_work(table, table.num_embeddings) for table in tables)
        self._bytes = [0] * num_shards
        self._work = [0] * num_shards
        self._rows: dict[str, dict[int, int]] = {}
        self._replicated: set[str] = set()

    def replicate(self, tables: Sequence[Table]) -> bool:
        """Copy the tables to every shard. Their work is not counted: the router evens it out."""
        nbytes = sum(table.nbytes for table in tables)
        if max(self._bytes) + nbytes > self._memory:
            return False
        self._bytes = [held + nbytes for held in self._bytes]
        self._replicated.update(table.name for table in tables)
        return True

    def spread(self, table: Table, parts: int) -> bool:
        """Cut the table into equal parts, and put each on another of the least loaded shards."""
        rows, longer = divmod(table.num_embeddings, parts)
        most = rows + bool(longer)
        nbytes, work = most * table.row_bytes, expected_work(table, most)
        # The best shard adds least to the sum of the squares of the shares of bytes and of work.
        per_byte, per_work = nbytes * self._total_work**2, work * self._total_bytes**2
        ranked = sorted(
            (held * per_byte + self._work[shard] * per_work, shard)
            for shard, held in enumerate(self._bytes)
            if held + nbytes <= self._memory
        )
        if len(ranked) < parts:
            return False
        self._hold(table, {ranked[i][1]: rows + (i < longer) for i in range(parts)})
        return True

    def pour(self, table: Table) -> bool:
        """Cut the table wherever a shard is full, starting with the shard that has most room."""
        left, row_bytes = table.num_embeddings, table.row_bytes
        taken: dict[int, int] = {}
        for shard in sorted(self._shards, key=self._bytes.__getitem__):
            if rows := min(left, (self._memory - self._bytes[shard]) // row_bytes):
                taken[shard] = rows
                left -= rows
        if left:
            return False
        self._hold(table, taken)
        return True

    def pack(self, tables: Sequence[Table]) -> bool:
        """Search for any way to hold the tables whole, however uneven."""
        tables = sorted(tables, key=lambda table: -table.nbytes)
        rooms = [self._memory - held for held in self._bytes]
        shards = _search([table.nbytes for table in tables], rooms)
        if shards is None:
            return False
        for table, shard in zip(tables, shards, strict=True):
            self._hold(table, {shard: table.num_embeddings})
        return True

    def plan(self) -> Plan:
        """The pieces by shard, then in the model's order, which is how a plan file lists them."""
        pieces = [piece for table in self._tables for piece in self._pieces(table)]
        return Plan(len(self._shards), tuple(sorted(pieces, key=lambda piece: piece.shard)))

    def _hold(self, table: Table, rows_by_shard: dict[int, int]) -> None:
        self._rows[table.name] = rows_by_shard
        work = {rows: expected_work(table, rows) for rows in set(rows_by_shard.values())}
        row_bytes = table.row_bytes
        for shard, rows in rows_by_shard.items():
            self._bytes[shard] += rows * row_bytes
            self._work[shard] += work[rows]

    def _pieces(self, table: Table) -> list[Piece]:
        if table.name in self._replicated:
            return [Piece(table.name, 0, table.num_embeddings, shard) for shard in self._shards]
        pieces, stop = [], 0
        for shard, rows in sorted(self._rows[table.name].items()):
            first, stop = stop, stop + rows
            for start in range(first, stop, MAX_PIECE_ROWS):
                pieces.append(Piece(table.name, start, min(start + MAX_PIECE_ROWS, stop), shard))
        return pieces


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
