"""Prints a plan."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from shardbag.base.sizes import format_bytes
from shardbag.cli.render.text import in_columns, printable
from shardbag.model.cost import held_bytes
from shardbag.model.plan import Plan
from shardbag.model.schema import Schema
from shardbag.planner.report import describe_plan

PIECES_SHOWN = 30


def print_plan(schema: Schema, plan: Plan, gpu_memory: int | None = None) -> None:
    """One row a shard. Tables that every shard holds are named once, below."""
    report = describe_plan(schema, plan, gpu_memory)
    everywhere = {
        name: schema.by_name[name]
        for name, (sharding, pieces) in plan.tables.items()
        if sharding == "data_parallel" and len(pieces) == plan.num_shards
    }
    grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in ("Shard", "Bytes", "Lookups", "Work"):
        grid.add_column(heading, justify="right", no_wrap=True)
    grid.add_column("Pieces", overflow="fold")
    for shard in report["shards"]:
        own = [piece for piece in shard["pieces"] if piece["table"] not in everywhere]
        grid.add_row(
            str(shard["shard"]),
            format_bytes(shard["bytes"]),
            f"{shard['lookup_share']:.1%}",
            f"{shard['work_share']:.1%}",
            Text(_listed(schema, own) or ("replicas only" if everywhere else "none")),
        )

    console = Console()
    size = format_bytes(sum(held_bytes(table) for table in schema.tables))
    tables, shards = _counted(len(schema.tables), "table"), _counted(plan.num_shards, "shard")
    console.print(Text(f"Plan {plan.id}: {tables}, {size}, on {shards}", style="bold"))
    console.print(grid)
    if everywhere:
        size = format_bytes(sum(held_bytes(table) for table in everywhere.values()))
        replicas = [p for p in report["shards"][0]["pieces"] if p["table"] in everywhere]
        console.print(Text(f"Replicated on every shard ({size}): {_listed(schema, replicas)}"))
    if gpu_memory is not None:
        _print_gpu_placement(console, schema, report, gpu_memory)
    if keyed := [table for table in schema.tables if table.keyed]:
        sizes = ", ".join(f"{printable(t.name)} {t.num_embeddings:,}" for t in keyed[:PIECES_SHOWN])
        console.print(Text(f"Keys planned for, which updates do not change: {sizes}"))


def _print_gpu_placement(
    console: Console, schema: Schema, report: dict[str, Any], gpu_memory: int
) -> None:
    size, share = format_bytes(gpu_memory), report["gpu_lookup_share"]
    title = f"With {size} of GPU memory a shard, GPUs take {share:.1%} of the lookups"
    grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in ("Shard", "GPU bytes", "GPU lookups"):
        grid.add_column(heading, justify="right", no_wrap=True)
    for heading in ("On the GPU", "On the host"):
        grid.add_column(heading, overflow="fold")
    for shard in report["shards"]:
        sides = [[p for p in shard["pieces"] if p["device"] == side] for side in ("gpu", "host")]
        grid.add_row(
            str(shard["shard"]),
            format_bytes(shard["gpu_bytes"]),
            f"{shard['gpu_lookup_share']:.1%}",
            *(Text(_listed(schema, pieces) or "none") for pieces in sides),
        )
    console.print(Text(f"\n{title}", style="bold"))
    console.print(grid)


def print_totals(
    by_model: dict[str, list[int]], totals: list[int], gpus: dict[str, list[float]]
) -> None:
    """A root's bytes: one row a model, and one column a shard."""
    lines = [["model", *(f"shard {slot}" for slot in range(len(totals)))]]
    for name, sizes in [*by_model.items(), ("total", totals)]:
        lines.append([printable(name), *map(format_bytes, sizes)])
    if gpus.get("gpu_bytes"):
        lines.append(["GPU bytes", *map(format_bytes, gpus["gpu_bytes"])])
        lines.append(["GPU lookups", *(f"{share:.1%}" for share in gpus["gpu_lookup_share"])])
    print("\n".join(in_columns(lines)))


def _listed(schema: Schema, pieces: list[dict[str, Any]]) -> str:
    """The largest first, a cut table with its rows: `user, item[0:500], sku[50% of keys]`."""
    labels = []
    for piece in sorted(pieces, key=lambda piece: -piece["bytes"])[:PIECES_SHOWN]:
        name = printable(piece["table"])
        start, stop, table = piece["start"], piece["stop"], schema.by_name[piece["table"]]
        part = f"{(stop - start) / table.span:.0%} of keys" if table.keyed else f"{start}:{stop}"
        labels.append(f"{name}[{part}]" if piece["sharding"] == "row_wise" else name)
    if len(pieces) > PIECES_SHOWN:
        labels.append(f"and {len(pieces) - PIECES_SHOWN} more")
    return ", ".join(labels)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
