"""A plan as JSON-ready data, with what each shard holds and is expected to do."""

from dataclasses import replace
from typing import Any

from shardbag.model.cost import expected_ids, expected_rows, expected_work, held_row_bytes
from shardbag.model.plan import Piece, Plan
from shardbag.model.schema import Schema, Table


def describe_plan(schema: Schema, plan: Plan) -> dict[str, Any]:
    """The shares are estimates, for requests that have every key."""
    pieces: list[list[dict[str, Any]]] = [
        [
            {
                "table": piece.table,
                "start": piece.start,
                "stop": piece.stop,
                "sharding": plan.tables[piece.table].sharding,
                "bytes": _bytes_of(schema.by_name[piece.table], piece),
            }
            for piece in held
        ]
        for held in plan.by_shard
    ]
    lookup_shares, work_shares = map(_shares, _expected_load(schema, plan))
    shards: list[dict[str, Any]] = [
        {
            "shard": shard,
            "bytes": sum(piece["bytes"] for piece in held),
            "lookup_share": lookup_shares[shard],
            "work_share": work_shares[shard],
            "pieces": held,
        }
        for shard, held in enumerate(pieces)
    ]
    return {
        "id": plan.id,
        "num_shards": plan.num_shards,
        "bytes": sum(shard["bytes"] for shard in shards),
        "shards": shards,
    }


def _bytes_of(table: Table, piece: Piece) -> int:
    return expected_rows(table, piece) * held_row_bytes(table)


def _as_rows(table: Table, piece: Piece) -> tuple[Table, int, int]:
    """Lookups fall evenly on a keyed table's range, however few keys it has."""
    return replace(table, num_embeddings=table.span), piece.rows, piece.start


def _expected_load(schema: Schema, plan: Plan) -> tuple[list[float], list[float]]:
    """Each shard's ids and work for one sample."""
    ids, work = [0.0] * plan.num_shards, [0.0] * plan.num_shards
    called: set[int] = set()
    for table in sorted(
        schema.tables, key=lambda t: plan.tables[t.name].sharding == "data_parallel"
    ):
        (sharding, pieces), copies = plan.tables[table.name], 1
        if sharding != "data_parallel":
            called.update(piece.shard for piece in pieces)
        elif at_hand := [piece for piece in pieces if piece.shard in called]:
            # As the router chooses: a shard that is called anyway, and has the least to do.
            pieces = [min(at_hand, key=lambda piece: work[piece.shard])]
        else:
            copies = len(pieces)
        for piece in pieces:
            ids[piece.shard] += expected_ids(*_as_rows(table, piece)) / copies
            work[piece.shard] += expected_work(*_as_rows(table, piece)) / copies
    return ids, work


def _shares(amounts: list[float]) -> list[float]:
    total = sum(amounts) or 1.0
    return [round(amount / total, 6) for amount in amounts]
