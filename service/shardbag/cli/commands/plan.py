"""`shardbag plan`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from shardbag.base.errors import InvalidModel
from shardbag.cli.options.planner import MemoryOption, ShardingOption
from shardbag.cli.render.plan import print_plan
from shardbag.model.schema import Dtype, Schema
from shardbag.planner.planner import make_plan
from shardbag.planner.report import describe_plan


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
        from shardbag.planner.traffic import with_traffic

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
