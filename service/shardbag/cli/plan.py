"""`shardbag plan`, and the planning options that the servers share."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from shardbag.core.errors import InvalidModel
from shardbag.core.plan import Plan
from shardbag.core.plan_cost import held_bytes
from shardbag.core.plan_report import describe_plan
from shardbag.core.planner import make_plan
from shardbag.core.schema import Dtype, Schema, Sharding
from shardbag.core.sizes import format_bytes, parse_bytes

PIECES_SHOWN = 30


def _parse_memory(text: str) -> int:
    try:
        return parse_bytes(text)
    except (ValueError, OverflowError):
        raise typer.BadParameter(f"{text!r} is not a size; write it like 512MiB or 80GiB") from None


ShardingOption = Annotated[
    Sharding,
    typer.Option(
        "--sharding",
        envvar="SHARDBAG_SHARDING",
        help="How to place the tables that state no sharding of their own.",
    ),
]
MemoryOption = Annotated[
    int | None,
    typer.Option(
        "--memory",
        envvar="SHARDBAG_MEMORY",
        parser=_parse_memory,
        metavar="SIZE",
        help="The most table bytes that one shard may hold, such as 80GiB.",
    ),
]


def plan_command(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL_DIR|CONFIG",
            help="A model directory, local or s3://, or a config that gives each table's shape.",
        ),
    ],
    shards: Annotated[int, typer.Option("--shards", help="The number of shards.")],
    sharding: ShardingOption = "auto",
    memory: MemoryOption = None,
    dtype: Annotated[
        Dtype | None,
        typer.Option("--dtype", help="For a config: the dtype of the tables that state none."),
    ] = None,
    requests: Annotated[
        Path | None,
        typer.Option(
            "--requests",
            metavar="FILE",
            help="Plan for the traffic in this sample of requests: JSON, JSON Lines, .npz or .pt.",
        ),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the plan as JSON, which --plan reads.")
    ] = False,
) -> None:
    """Show how a model would be divided among shards. No rows are read."""
    schema = _read_schema(model, dtype)
    if requests is not None:
        from shardbag.checkpoints.sample import read_sample
        from shardbag.core.traffic import with_traffic

        schema = with_traffic(schema, read_sample(requests))
    plan = make_plan(schema, shards, sharding=sharding, memory=memory)
    if as_json:
        print(json.dumps(describe_plan(schema, plan), indent=2))
    else:
        print_plan(schema, plan)


def _read_schema(model: str, dtype: Dtype | None) -> Schema:
    path = Path(model)
    if "://" not in model and not path.is_dir():
        if not path.exists():
            raise InvalidModel(f"{path} does not exist; give a model directory or a config")
        from shardbag.checkpoints.config import config_schema, load_config

        return config_schema(load_config(path), dtype=dtype)
    if dtype:
        raise InvalidModel(f"--dtype is for a config; the dtypes in {model} were set at import")
    from shardbag.store.directory import ModelDirectory

    return ModelDirectory(model).newest().schema


def print_plan(schema: Schema, plan: Plan) -> None:
    """One row a shard. Tables that every shard holds are named once, below."""
    report = describe_plan(schema, plan)
    everywhere = {
        table.name: table
        for table in schema.tables
        if plan.sharding(table) == "data_parallel"
        and len(plan.by_table[table.name]) == plan.num_shards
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
            Text(_listed(own) or ("replicas only" if everywhere else "none")),
        )

    console = Console()
    size = format_bytes(sum(held_bytes(table) for table in schema.tables))
    tables, shards = _counted(len(schema.tables), "table"), _counted(plan.num_shards, "shard")
    console.print(Text(f"Plan {plan.id}: {tables}, {size}, on {shards}", style="bold"))
    console.print(grid)
    if everywhere:
        size = format_bytes(sum(held_bytes(table) for table in everywhere.values()))
        replicas = [p for p in report["shards"][0]["pieces"] if p["table"] in everywhere]
        console.print(Text(f"Replicated on every shard ({size}): {_listed(replicas)}"))


def _listed(pieces: list[dict[str, Any]]) -> str:
    """The largest first, a cut table with its rows: `user, item[0:500]`."""
    labels = []
    for piece in sorted(pieces, key=lambda piece: -piece["bytes"])[:PIECES_SHOWN]:
        name = piece["table"] if piece["table"].isprintable() else repr(piece["table"])
        is_cut = piece["sharding"] == "row_wise"
        labels.append(f"{name}[{piece['start']}:{piece['stop']}]" if is_cut else name)
    if len(pieces) > PIECES_SHOWN:
        labels.append(f"and {len(pieces) - PIECES_SHOWN} more")
    return ", ".join(labels)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
