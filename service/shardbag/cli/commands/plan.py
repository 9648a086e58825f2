"""`shardbag plan`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from shardbag.base.errors import Error, InvalidModel
from shardbag.cli.options.planner import GpuMemoryOption, MemoryOption, ShardingOption
from shardbag.cli.render.plan import print_plan, print_totals
from shardbag.model.plan import Plan
from shardbag.model.schema import Dtype, Schema, Sharding
from shardbag.planner.planner import make_plan
from shardbag.planner.report import describe_plan, describe_shared_gpus
from shardbag.planner.sharing import left_out, rotated


def plan_command(
    shards: Annotated[int, typer.Option("--shards", help="The number of shards.")],
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="MODEL_DIR|CONFIG",
            help="A model directory or its bucket URL, or a config that gives each table's shape.",
        ),
    ] = None,
    root: Annotated[
        str | None,
        typer.Option(
            "--root", metavar="DIR", help="Plan every model in this folder, and total them."
        ),
    ] = None,
    sharding: ShardingOption = "auto",
    memory: MemoryOption = None,
    gpu_memory: GpuMemoryOption = None,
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
    if root is not None and (model, dtype, requests) == (None, None, None):
        _plan_root(root, shards, sharding, memory, gpu_memory, as_json)
        return
    if root is not None or model is None:
        raise InvalidModel(
            "give a model directory or a config, or else --root with no --dtype or --requests"
        )
    schema = _read_schema(model, dtype)
    if requests is not None:
        from shardbag.checkpoints.sample import read_sample
        from shardbag.planner.traffic import with_traffic

        schema = with_traffic(schema, read_sample(requests))
    plan = make_plan(schema, shards, sharding=sharding, memory=memory)
    if as_json:
        print(json.dumps(describe_plan(schema, plan, gpu_memory), indent=2))
    else:
        print_plan(schema, plan, gpu_memory)


def _plan_root(
    path: str,
    shards: int,
    sharding: Sharding,
    memory: int | None,
    gpu_memory: int | None,
    as_json: bool,
) -> None:
    """Fails, after the report, if the shards would not serve some model."""
    from shardbag.store.lines import kept_beside_wanted
    from shardbag.store.root import Root

    plans: dict[str, tuple[Schema, Plan]] = {}

    def bytes_of(schema: Schema, name: str) -> list[int]:
        plan = rotated(make_plan(schema, shards, sharding=sharding, memory=memory), name)
        plans.setdefault(name, (schema, plan))  # The wanted version's, which gets the GPU first.
        return [shard["bytes"] for shard in describe_plan(schema, plan)["shards"]]

    root, needs, problems = Root(path), {}, {}
    root.check()
    for name in root.names():
        try:
            if (directory := root.directory(name)).numbers():
                wanted = directory.manifest(directory.wanted().version)
                sizes = [
                    bytes_of(each.schema, name) for each in (wanted, *kept_beside_wanted(directory))
                ]
                needs[name] = list(map(sum, zip(*sizes, strict=True)))
        except Error as error:
            problems[name] = str(error)
    problems |= left_out(needs, memory)
    served = {name: sizes for name, sizes in needs.items() if name not in problems}
    totals = [sum(sizes[slot] for sizes in served.values()) for slot in range(shards)]
    gpus = {}
    if gpu_memory is not None:
        gpus = describe_shared_gpus([plans[name] for name in served], gpu_memory)
    if as_json:
        report = {"models": served, "total": totals, "problems": problems, **gpus}
        print(json.dumps(report, indent=2))
    else:
        print_totals(served, totals, gpus)
    if problems:
        raise InvalidModel("; ".join(f"model {name!r}: {why}" for name, why in problems.items()))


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
