"""A plan as JSON-ready data, with what each shard holds and is expected to do."""

from collections.abc import Iterable, Sequence
from typing import Any

from shardbag.model.cost import (
    as_rows,
    expected_lookups,
    expected_rows,
    expected_work,
    held_row_bytes,
)
from shardbag.model.plan import Piece, Plan
from shardbag.model.schema import Schema, Table
from shardbag.planner.gpu import PieceLoad, choose_for_gpu


def describe_plan(schema: Schema, plan: Plan, gpu_memory: int | None = None) -> dict[str, Any]:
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
    lookups, work = _expected_load(schema, plan)
    by_shard = [sum(lookups[piece] for piece in held) for held in plan.by_shard]
    lookup_shares, work_shares = _shares(by_shard), _shares(work)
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
    report = {
        "id": plan.id,
        "num_shards": plan.num_shards,
        "bytes": sum(shard["bytes"] for shard in shards),
        "shards": shards,
    }
    if gpu_memory is not None:
        _add_gpu_placement(report, schema, plan, lookups, gpu_memory)
    return report


def describe_shared_gpus(
    models: Sequence[tuple[Schema, Plan]], limit: int
) -> dict[str, list[float]]:
    """For each shard of a root: the bytes on its GPU, and their share of its lookups."""
    sizes, shares = [], []
    for slot in range(models[0][1].num_shards if models else 0):
        loads = {
            (number, piece): load
            for number, (schema, plan) in enumerate(models)
            for piece, load in _loads_of(schema, plan.by_shard[slot]).items()
        }
        chosen = [loads[key] for key in choose_for_gpu(loads, limit)]
        everything = sum(load.lookups for load in loads.values()) or 1.0
        sizes.append(sum(load.nbytes for load in chosen))
        shares.append(round(sum(load.lookups for load in chosen) / everything, 6))
    return {"gpu_bytes": list(sizes), "gpu_lookup_share": shares}


def _loads_of(schema: Schema, held: list[Piece]) -> dict[Piece, PieceLoad]:
    tables = [schema.by_name[piece.table] for piece in held]
    return {
        piece: PieceLoad(
            expected_rows(table, piece) * table.row_bytes, expected_lookups(table, piece)
        )
        for table, piece in zip(tables, held, strict=True)
    }


def _add_gpu_placement(
    report: dict[str, Any], schema: Schema, plan: Plan, lookups: dict[Piece, float], limit: int
) -> None:
    def share(part: Iterable[Piece], whole: Iterable[Piece]) -> float:
        return round(sum(lookups[p] for p in part) / (sum(lookups[p] for p in whole) or 1.0), 6)

    on_gpus: list[Piece] = []
    for shard, held in zip(report["shards"], plan.by_shard, strict=True):
        loads = _loads_of(schema, held)
        on_gpus += (chosen := set(choose_for_gpu(loads, limit)))
        shard["gpu_bytes"] = sum(loads[piece].nbytes for piece in chosen)
        shard["gpu_lookup_share"] = share(chosen, held)
        for entry, piece in zip(shard["pieces"], held, strict=True):
            entry["device"] = "gpu" if piece in chosen else "host"
    report["gpu_bytes"] = sum(shard["gpu_bytes"] for shard in report["shards"])
    report["gpu_lookup_share"] = share(on_gpus, plan.pieces)


def _bytes_of(table: Table, piece: Piece) -> int:
    return expected_rows(table, piece) * held_row_bytes(table)


def _expected_load(schema: Schema, plan: Plan) -> tuple[dict[Piece, float], list[float]]:
    """Each piece's ids, and each shard's work, for one sample."""
    ids, work = dict.fromkeys(plan.pieces, 0.0), [0.0] * plan.num_shards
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
            ids[piece] = expected_lookups(table, piece) / copies
            work[piece.shard] += expected_work(*as_rows(table, piece)) / copies
    return ids, work


def _shares(amounts: list[float]) -> list[float]:
    total = sum(amounts) or 1.0
    return [round(amount / total, 6) for amount in amounts]
