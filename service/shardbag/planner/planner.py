"""Decides which tables to keep whole, to cut and to replicate, from shapes and traffic."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import pairwise
from math import ceil
from typing import NamedTuple, get_args

from shardbag.base.errors import InvalidModel
from shardbag.model.cost import expected_work, held_bytes, held_row_bytes, stays_whole
from shardbag.model.plan import MAX_PIECE_ROWS, Plan
from shardbag.model.schema import Schema, Sharding, Table
from shardbag.planner.cuts import cut_by_traffic
from shardbag.planner.placement import Placement
from shardbag.planner.remedies import explain_shortfall, least_memory

MAX_SHARDS = 4096
MAX_TABLE_ROWS = 2**40

# What a cut table costs against a whole one: its ids are bucketed, and its replies added up.
ROW_WISE_COST = Fraction(3, 2)
# When no memory is stated, a shard gets this much of an even share, and always the small amount.
HEADROOM = Fraction(5, 4)
SMALL_SHARD_BYTES = 64 * 2**20
# Which tables are replicated unasked: each is tiny, and together they are within the rest.
TINY_TABLE_BYTES = 2**20
TINY_TABLES = 64
TINY_SHARE_OF_SHARD = Fraction(1, 10)
TINY_SHARE_OF_WORK = Fraction(3, 4)


def make_plan(
    schema: Schema, num_shards: int, *, sharding: Sharding = "auto", memory: int | None = None
) -> Plan:
    """Place every table, within `memory` bytes a shard. A table's own sharding wins.

    The same arguments give the same plan on every machine, so shards need not talk to agree.
    """
    if not 1 <= num_shards <= MAX_SHARDS:
        raise InvalidModel(f"the number of shards must be 1 to {MAX_SHARDS}, not {num_shards}")
    if sharding not in get_args(Sharding):
        raise InvalidModel(f"sharding is {sharding!r}; use one of {', '.join(get_args(Sharding))}")
    if memory is not None and memory < 0:
        raise InvalidModel(f"a shard's memory cannot be {memory} bytes")
    tables = [_with_default(_enough_keys(table, num_shards), sharding) for table in schema.tables]
    for table in tables:
        _check_rows(table)
        _check_traffic(table)

    if memory is None:
        memory = max(ceil(HEADROOM * least_memory(tables, num_shards)), SMALL_SHARD_BYTES)
        while not (placement := _Planner(tables, num_shards, memory).best()):
            memory = ceil(HEADROOM * memory)
    elif not (placement := _Planner(tables, num_shards, memory).best()):
        raise InvalidModel(explain_shortfall(tables, num_shards, memory, _fits))
    return placement.plan()


def _enough_keys(table: Table, num_shards: int) -> Table:
    """However few keys a table starts with, it can be cut for every shard."""
    if table.keyed and table.num_embeddings < num_shards:
        return replace(table, num_embeddings=num_shards)
    return table


def _with_default(table: Table, sharding: Sharding) -> Table:
    if table.sharding != "auto":
        return table
    if sharding == "auto" and table.keyed and not table.keyed.is_size_stated:
        return replace(table, sharding="row_wise")  # It may grow to any size.
    cannot_be_cut = sharding == "row_wise" and not table.id_policy.can_be_cut
    return replace(table, sharding="table_wise" if cannot_be_cut else sharding)


def _check_rows(table: Table) -> None:
    # A replica or a ZCH table is one piece. Any other can be several, even on one shard.
    is_one_piece = table.sharding == "data_parallel" or not table.id_policy.can_be_cut
    most = MAX_PIECE_ROWS if is_one_piece else MAX_TABLE_ROWS
    if table.num_embeddings > most:
        kind = f"sharding {table.sharding}" if table.id_policy.can_be_cut else "ZCH ids"
        raise InvalidModel(
            f"table {table.name!r} has {table.num_embeddings} rows; "
            f"with {kind} a table can have {most}"
        )


def _check_traffic(table: Table) -> None:
    for before, point in pairwise([(0, 0.0), *table.traffic, (table.num_embeddings, 1.0)]):
        if not (before == point or (before[0] < point[0] and before[1] <= point[1])):
            raise InvalidModel(
                f"table {table.name!r}: its traffic must rise from (0, 0) to "
                f"({table.num_embeddings}, 1), but {point} follows {before}"
            )


def _fits(tables: Sequence[Table], num_shards: int, memory: int) -> bool:
    if num_shards > MAX_SHARDS or memory < least_memory(tables, num_shards):
        return False
    return _Planner(tables, num_shards, memory).tightest() is not None


class _Attempt(NamedTuple):
    packed: Sequence[Table]
    """Placed first, whole, wherever they fit."""
    balanced: Sequence[Table]
    """Placed next, in this order, each on the least loaded shards."""
    tiny: Sequence[Table]
    """Placed last, and replicated if there is room."""
    cut_to_fit: bool = False
    uneven_bytes: bool = False
    """Where there is room, a table with traffic is cut into one range a shard."""


class _Planner:
    """Tries the most even placement first, and gives up balance only as memory demands."""

    def __init__(self, tables: Sequence[Table], num_shards: int, memory: int) -> None:
        self.tables, self.num_shards, self.memory = tables, num_shards, memory
        self.replicas = [table for table in tables if table.sharding == "data_parallel"]
        self.others = [table for table in tables if table.sharding != "data_parallel"]
        self.work = {table.name: expected_work(table, table.num_embeddings) for table in tables}
        self.total_work = sum(self.work.values())
        self.total_bytes = sum(held_bytes(table) for table in self.others)
        self.free_bytes = memory - sum(held_bytes(table) for table in self.replicas)
        self.parts = {table.name: self._parts(table) for table in self.others}

    def best(self) -> Placement | None:
        if self.memory < least_memory(self.tables, self.num_shards):
            return None
        return next(filter(None, map(self._run, self._attempts())), None) or self.tightest()

    def tightest(self) -> Placement | None:
        """Cut whatever may be cut. Wide rows go first, since narrow ones can fill their gaps."""
        pinned = [table for table in self.others if stays_whole(table)]
        free = [table for table in self.others if not stays_whole(table)]
        free.sort(key=lambda table: (-held_row_bytes(table), -held_bytes(table)))
        return self._run(_Attempt(pinned, free, [], cut_to_fit=True))

    def _attempts(self) -> Iterator[_Attempt]:
        tiny = self._tiny_tables()
        names = {table.name for table in tiny}
        rest = [table for table in self.others if table.name not in names]
        heaviest_first = sorted(rest, key=self._weight, reverse=True)
        if any(table.traffic for table in rest):
            yield _Attempt([], heaviest_first, tiny, uneven_bytes=True)
        yield _Attempt([], heaviest_first, tiny)

        rest.sort(key=lambda table: -held_bytes(table))
        yield _Attempt([], rest, tiny)

        whole = [table for table in rest if self.parts[table.name] == 1]
        yield _Attempt(whole, [table for table in rest if self.parts[table.name] > 1], tiny)

        rest.sort(key=lambda table: not stays_whole(table))
        yield _Attempt([], rest, tiny, cut_to_fit=True)

    def _run(self, attempt: _Attempt) -> Placement | None:
        placement = Placement(self.tables, self.num_shards, self.memory)

        def place(table: Table) -> bool:
            parts = self.parts[table.name]
            if attempt.uneven_bytes and placement.spread_by_traffic(table, parts):
                return True
            if placement.spread(table, parts):
                return True
            if stays_whole(table) or (parts == 1 and not attempt.cut_to_fit):
                return False
            # Equal parts leave every shard some room for the tables still to come.
            finest = min(self.num_shards, table.num_embeddings)
            while parts < finest:
                parts = min(2 * parts, finest)
                if placement.spread(table, parts):
                    return True
            return placement.pour(table)

        fitted = (
            placement.replicate(self.replicas)
            and placement.pack(attempt.packed)
            and all(map(place, attempt.balanced))
            and (placement.replicate(attempt.tiny) or all(map(place, attempt.tiny)))
        )
        return placement if fitted else None

    def _weight(self, table: Table) -> int:
        """The larger of a part's shares of bytes and of work, over a common denominator."""
        share = max(held_bytes(table) * self.total_work, self.work[table.name] * self.total_bytes)
        return share // self.parts[table.name]

    def _parts(self, table: Table) -> int:
        if stays_whole(table):
            return 1
        if table.sharding == "row_wise":
            return min(self.num_shards, table.num_embeddings)
        return max(self._parts_by_size(table), self._parts_by_work(table))

    def _parts_by_size(self, table: Table) -> int:
        """Cut a table that no shard can hold into half shares; larger parts do not deal evenly."""
        if held_bytes(table) <= self.free_bytes:
            return 1
        parts = ceil(Fraction(2 * held_bytes(table) * self.num_shards, self.total_bytes))
        return min(max(parts, 2), self.num_shards, table.num_embeddings)

    def _parts_by_work(self, table: Table) -> int:
        """Cut a table that would make its shard the bottleneck, if that repays the cost."""
        work = self.work[table.name]
        shares = Fraction(work * self.num_shards, self.total_work)
        if shares <= ROW_WISE_COST:
            return 1
        parts = min(ceil(shares), table.num_embeddings)
        part_work = expected_work(table, ceil(Fraction(table.num_embeddings, parts)))
        if table.traffic:
            ranges = [rows for [rows] in cut_by_traffic(table, parts)]
            part_work = max(expected_work(table, len(rows), rows.start) for rows in ranges)
        return parts if ROW_WISE_COST * part_work < work else 1

    def _tiny_tables(self) -> list[Table]:
        """The smallest tables. Some work must stay put, or no request would reach most shards."""
        bytes_left = TINY_SHARE_OF_SHARD * self.total_bytes / self.num_shards
        work_left = TINY_SHARE_OF_WORK * self.total_work
        free = [t for t in self.others if t.sharding == "auto" and self.parts[t.name] == 1]
        tiny = []
        for table in sorted(free, key=lambda table: held_bytes(table))[:TINY_TABLES]:
            bytes_left -= held_bytes(table)
            work_left -= self.work[table.name]
            if held_bytes(table) > TINY_TABLE_BYTES or bytes_left < 0 or work_left < 0:
                break
            tiny.append(table)
        return tiny
