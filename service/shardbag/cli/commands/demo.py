"""`shardbag demo`: the whole service on a generated model, checked against torch."""

import asyncio
import signal
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
import typer
import uvloop
from numpy.typing import NDArray

from shardbag.base.errors import Error, Unavailable
from shardbag.cli.render.plan import print_plan
from shardbag.client.async_client import AsyncClient
from shardbag.model.schema import Schema, Table
from shardbag.process.children import keep_running
from shardbag.process.scratch import scratch_directory
from shardbag.request.pooled import Pooled
from shardbag_shards.kernels.open import check_installed

SCHEMA = Schema(
    (
        Table("user", 50_000, 32, ("user_id",), "sum", sharding="table_wise"),
        Table("item", 100_000, 32, ("history",), "mean", sharding="row_wise", ids_per_bag=10),
        Table("country", 200, 8, ("country",), "sum", sharding="data_parallel"),
        Table("tag", 5_000, 16, ("tags",), "sum", True, sharding="table_wise", ids_per_bag=4),
    )
)
_BATCH_SIZE, _TIMED_LOOKUPS, _TOLERANCE = 32, 200, 1e-5

_Rows = dict[str, NDArray[np.float32]]
_Bags = dict[str, list[Any]]


def demo_command() -> None:
    """Serve a generated model on two shards, check its answers against torch, and exit."""
    from shardbag.store.write import write_model

    check_installed("auto", "auto")
    random = np.random.default_rng(0)
    rows = {
        table.name: random.standard_normal((table.num_embeddings, table.embedding_dim), np.float32)
        for table in SCHEMA.tables
    }
    with scratch_directory() as scratch:
        write_model(directory := scratch / "demo", SCHEMA, rows)
        typer.echo("Generated a small recommendation model. Its rows are random, not trained.")
        typer.echo("Starting a router and two shards...\n")
        uvloop.run(_serve_and_show(directory, rows, random))


async def _serve_and_show(directory: Path, rows: _Rows, random: np.random.Generator) -> None:
    ports: asyncio.Queue[int] = asyncio.Queue()
    options = ["--shards=2", "--port=0", "--http-port=0", "--log-level=error"]
    server = asyncio.create_task(
        keep_running("the demo's server", ["serve", *options, str(directory)], ports.put_nowait)
    )
    show = asyncio.create_task(_show(ports, rows, random))
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, show.cancel)
    try:
        done, _ = await asyncio.wait([server, show], return_when=asyncio.FIRST_COMPLETED)
        if show.cancelled():
            raise typer.Exit(128 + signal.SIGTERM)
        done.pop().result()
    finally:
        server.cancel()
        show.cancel()
        await asyncio.gather(server, show, return_exceptions=True)


async def _show(ports: asyncio.Queue[int], rows: _Rows, random: np.random.Generator) -> None:
    async with AsyncClient(f"127.0.0.1:{await ports.get()}", timeout=30) as client:
        while True:
            try:
                model = await client.model()
                break
            except Unavailable:
                await asyncio.sleep(0.1)
        print_plan(model.schema, model.plan)

        features, weights = _random_request(random)
        unweighted = {key: features[key] for key in model.id_list_features}
        typer.echo()
        _compare("sparse", await client.lookup(unweighted), rows, unweighted, {})
        _compare("weighted", await client.lookup(features, weights), rows, features, weights)
        _compare("dense-only", await client.lookup({}, batch_size=_BATCH_SIZE), rows, {}, {})

        millis = []
        for _ in range(_TIMED_LOOKUPS):
            started = time.perf_counter()
            await client.lookup(features, weights)
            millis.append(1000 * (time.perf_counter() - started))
    percentiles = statistics.quantiles(millis, n=100)
    typer.echo(
        f"\nLatency of {_TIMED_LOOKUPS} lookups of {_BATCH_SIZE} samples through the router: "
        f"p50 {percentiles[49]:.2f} ms, p99 {percentiles[98]:.2f} ms"
    )
    typer.echo("Serve your own model with: shardbag serve model.pt --config tables.yaml --shards 2")


def _random_request(random: np.random.Generator) -> tuple[_Bags, _Bags]:
    features: _Bags = {}
    for output in SCHEMA.outputs:
        table = output.table
        lengths = random.poisson(table.ids_per_bag, _BATCH_SIZE)
        lengths = lengths if table.ids_per_bag > 1 else np.ones_like(lengths)
        features[output.feature] = [
            random.integers(table.num_embeddings, size=length).tolist() for length in lengths
        ]
    return features, {"tags": [random.random(len(bag)).tolist() for bag in features["tags"]]}


def _compare(name: str, pooled: Pooled, rows: _Rows, features: _Bags, weights: _Bags) -> None:
    expected = _with_torch(rows, features, weights)
    if pooled.values.shape != expected.shape:
        raise Error(f"the {name} lookup has shape {pooled.values.shape}, not {expected.shape}")
    difference = float(np.abs(pooled.values - expected).max(initial=0))
    if not difference <= _TOLERANCE:
        raise Error(f"the {name} lookup differs from torch by {difference:.1e}")
    typer.echo(
        f"{name:<10}  {list(expected.shape)!s:<8}  matches local torch "
        f"(largest difference {difference:.1e})  {', '.join(pooled.keys)}".rstrip()
    )


def _with_torch(rows: _Rows, features: _Bags, weights: _Bags) -> NDArray[np.float32]:
    import torch

    def flat(bags: list[Any]) -> torch.Tensor:
        return torch.tensor([item for bag in bags for item in bag])

    columns = [torch.empty(_BATCH_SIZE, 0)]
    for output in SCHEMA.outputs:
        if (bags := features.get(output.feature)) is not None:
            pooled = torch.nn.functional.embedding_bag(
                flat(bags),
                torch.from_numpy(rows[output.table.name]),
                torch.tensor([0, *map(len, bags)]).cumsum(0)[:-1],
                mode=output.table.pooling,
                per_sample_weights=flat(weights[output.feature])
                if output.table.is_weighted
                else None,
            )
            columns.append(pooled)
    return torch.cat(columns, dim=1).numpy()
