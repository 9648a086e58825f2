"""Which rows of which table each shard holds."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from shardbag.base.errors import InvalidModel
from shardbag.model.keys import KEY_RANGE
from shardbag.model.schema import Schema, Sharding, Table

# Rows are sent to shards, and read by the CUDA kernels, as int32.
MAX_PIECE_ROWS = 2**31 - 1


@dataclass(frozen=True)
class Piece:
    """Rows `start` up to, but not including, `stop` of one table, on one shard.

    For a keyed table, it is the keys whose mixes have their top 32 bits in that range.
    """

    table: str
    start: int
    stop: int
    shard: int

    @property
    def rows(self) -> int:
        return self.stop - self.start


class TablePlan(NamedTuple):
    """How a plan holds one table. Its pieces are ranges within `Table.span`, never of raw ids."""

    sharding: Sharding
    """What the plan does, so never `auto`. `Table.sharding` is only what the owner asked for."""
    pieces: list[Piece]


@dataclass(frozen=True)
class Plan:
    """The pieces that each shard holds.

    A table is either whole on one or more shards, or cut into ranges that are each held once.
    """

    num_shards: int
    pieces: tuple[Piece, ...]

    @cached_property
    def id(self) -> str:
        """Processes that agree on this agree on every piece, and on their order."""
        pieces = [(piece.table, piece.start, piece.stop, piece.shard) for piece in self.pieces]
        return hashlib.sha256(json.dumps([self.num_shards, pieces]).encode()).hexdigest()[:16]

    @cached_property
    def by_shard(self) -> list[list[Piece]]:
        """Each shard's pieces. Requests to a shard name a piece by its position here."""
        held: list[list[Piece]] = [[] for _ in range(self.num_shards)]
        for piece in self.pieces:
            held[piece.shard].append(piece)
        return held

    @cached_property
    def positions(self) -> dict[Piece, int]:
        return {piece: i for held in self.by_shard for i, piece in enumerate(held)}

    @cached_property
    def tables(self) -> dict[str, TablePlan]:
        """How each table is held, by name. Plan files and messages carry only the pieces."""
        held: dict[str, list[Piece]] = {}
        for piece in self.pieces:
            held.setdefault(piece.table, []).append(piece)
        return {name: TablePlan(_sharding_of(pieces), pieces) for name, pieces in held.items()}

    def check(self, schema: Schema) -> None:
        """Refuse a plan that would lose a row of this schema, or count one twice."""
        if self.num_shards < 1:
            raise InvalidModel(f"a plan needs at least one shard, not {self.num_shards}")
        for piece in self.pieces:
            if piece.table not in schema.by_name:
                raise InvalidModel(f"the plan places table {piece.table!r}, which the model lacks")
            if not 0 <= piece.shard < self.num_shards:
                raise InvalidModel(
                    f"the plan puts table {piece.table!r} on shard {piece.shard}, "
                    f"but its shards are 0 to {self.num_shards - 1}"
                )
            most = KEY_RANGE if schema.by_name[piece.table].keyed else MAX_PIECE_ROWS
            if not 0 < piece.rows <= most:
                raise InvalidModel(
                    f"the plan has a piece of table {piece.table!r} with {piece.rows} rows; "
                    f"a piece holds 1 to {most}"
                )
        for table in schema.tables:
            held = self.tables.get(table.name)
            _check_cover(table, held.pieces if held else [])


def _sharding_of(pieces: list[Piece]) -> Sharding:
    if len({piece.start for piece in pieces}) > 1:
        return "row_wise"
    return "table_wise" if len(pieces) == 1 else "data_parallel"


def _check_cover(table: Table, pieces: list[Piece]) -> None:
    ranges = sorted((piece.start, piece.stop) for piece in pieces)
    copies = set(ranges) == {(0, table.span)} and len(set(pieces)) == len(pieces)
    starts, stops = [start for start, _ in ranges], [stop for _, stop in ranges]
    cuts = [*starts, table.span] == [0, *stops]
    if not (copies or table.id_policy.can_be_cut):
        raise InvalidModel(f"the plan must hold ZCH table {table.name!r} whole, not as {ranges}")
    if not (copies or cuts) and table.keyed:
        raise InvalidModel(
            f"the pieces of keyed table {table.name!r} must cover 0 to {KEY_RANGE} once, or be "
            f"copies of all of that, but their ranges are {ranges}"
        )
    if not (copies or cuts):
        raise InvalidModel(
            f"the plan must hold each of the {table.num_embeddings} rows of table {table.name!r} "
            f"once, or the whole table on several shards, but its row ranges are {ranges}"
        )
