"""`shardbag bench`: load a running service, or write a random model for one to serve."""

import json
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

import typer

from shardbag.base.errors import InvalidRequest, Unavailable
from shardbag.base.sizes import format_bytes
from shardbag.cli.options.client import ClientOptions
from shardbag.cli.options.server import size_parser
from shardbag.loadgen.search import SearchGoal
from shardbag.loadgen.shapes import SHAPES, Shape
from shardbag.model.schema import Dtype, Schema

if TYPE_CHECKING:
    from shardbag.loadgen.find_rate import RateFinder
    from shardbag.loadgen.tally import Tally

T = TypeVar("T")

_WORKLOAD, _LOAD, _MODEL = "Workload", "Load", "Writing a model"
_SEARCH = "Finding the highest rate"
_DAY = 86_400
_MAX_RATE = 1e9


def _option(panel: str, text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **settings)


def bench_command(
    context: typer.Context,
    connection: ClientOptions,
    address: Annotated[
        str | None, typer.Argument(metavar="ADDRESS", help="A router's gRPC address, as HOST:PORT.")
    ] = None,
    batch_size: Annotated[
        int, _option(_WORKLOAD, "Samples in a request. For history, 1 unless given.", min=1)
    ] = 32,
    shape: Annotated[
        Literal["dlrm", "criteo", "history"] | None,
        _option(_WORKLOAD, "Use this model's ids per bag and, when writing one, its tables."),
    ] = None,
    ids_per_bag: Annotated[
        str | None,
        _option(
            _WORKLOAD,
            "The pooling factor: one number, or one for each feature, as 3,2,1. "
            "By default, the model's own hints.",
        ),
    ] = None,
    alpha: Annotated[
        float,
        _option(
            _WORKLOAD, "0: one bag repeated. Up to 0.5: ids in order. Up to 1: uniform. More: Zipf."
        ),
    ] = 1.0,
    trace: Annotated[
        Path | None,
        _option(
            _WORKLOAD,
            "Replay a torch.save file: (indices, offsets, lengths), or indices with --offsets.",
            "--trace",
            "--indices",
        ),
    ] = None,
    offsets: Annotated[Path | None, _option(_WORKLOAD, "The trace's offsets.")] = None,
    weights: Annotated[Path | None, _option(_WORKLOAD, "The trace's weights.")] = None,
    seed: Annotated[int, _option(_WORKLOAD, "For ids, weights, arrivals and rows.", min=0)] = 0,
    callers: Annotated[
        int | None,
        _option(_LOAD, "Closed loop: concurrent callers, 4 by default.", min=1, max=100_000),
    ] = None,
    rate: Annotated[
        float | None, _option(_LOAD, "Open loop: Poisson arrivals, in requests a second.")
    ] = None,
    max_in_flight: Annotated[
        int, _option(_LOAD, "Open loop: arrivals past this many are not sent.", min=1)
    ] = 10_000,
    seconds: Annotated[float, _option(_LOAD, "How long to measure.")] = 10.0,
    warmup: Annotated[float, _option(_LOAD, "Seconds of load before measuring.")] = 1.0,
    timeout: Annotated[float, _option(_LOAD, "Seconds that a request may take.")] = 5.0,
    direct: Annotated[bool, _option(_LOAD, "Call the shards, not the router.", "--direct")] = False,
    local_bytes: Annotated[
        int | None,
        _option(
            _LOAD,
            "The client's room for local tables. 0 turns them off.",
            parser=size_parser(0),
            metavar="SIZE",
        ),
    ] = None,
    dtype: Annotated[
        Dtype | None,
        typer.Option(
            help="Of replies: fp32 (default) or fp16. Of a model's rows: int8 by default. "
            "For history, both are fp16 by default."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    find_rate: Annotated[
        bool, _option(_SEARCH, "Search for the highest rate that meets --p99.", "--find-rate")
    ] = False,
    p99: Annotated[
        float | None, _option(_SEARCH, "The bound on p99 latency, in milliseconds.", metavar="MS")
    ] = None,
    min_rate: Annotated[
        float | None, _option(_SEARCH, "The lowest rate to try, 10 by default.")
    ] = None,
    max_rate: Annotated[float | None, _option(_SEARCH, "The highest rate to try.")] = None,
    max_seconds: Annotated[
        float | None, _option(_SEARCH, "How long the whole search may take, 600 by default.")
    ] = None,
    write_model: Annotated[
        Path | None, _option(_MODEL, "Write a random model to this directory, and send no load.")
    ] = None,
    tables: Annotated[int | None, _option(_MODEL, "Number of tables.", min=1, max=65_536)] = None,
    rows: Annotated[int | None, _option(_MODEL, "Rows in each table.", min=1)] = None,
    dim: Annotated[
        int | None, _option(_MODEL, "Row length: the shape's, or 128.", min=1, max=65_536)
    ] = None,
    max_rows: Annotated[int | None, _option(_MODEL, "Cap on each table's rows.", min=1)] = None,
    weighted: Annotated[bool, _option(_MODEL, "Make every table weighted.", "--weighted")] = False,
) -> None:
    """Measure a service's throughput and latency, or write a random model to serve."""
    _not_both(shape=shape, ids_per_bag=ids_per_bag)
    factors = SHAPES[shape].ids_per_bag if shape else _parse_factors(ids_per_bag)
    if not find_rate:
        _needs(
            "--find-rate", p99=p99, min_rate=min_rate, max_rate=max_rate, max_seconds=max_seconds
        )
    for other in ({"rate": rate}, {"callers": callers}, {"write_model": write_model}):
        _not_both(find_rate=find_rate or None, **other)
    if write_model is not None and address is None:
        _not_both(write_model=write_model, trace=trace)
        _not_both(shape=shape, tables=tables)
        _not_both(shape=shape, rows=rows)
        base = SHAPES[shape] if shape else _even_shape(tables, rows, factors)
        sized = replace(base, dim=dim or base.dim)
        sized = sized.capped(max_rows) if max_rows else sized
        _write(write_model, sized.schema(dtype, weighted), seed, as_json)
        return
    if address is None or write_model is not None:
        raise InvalidRequest("give either a router's ADDRESS to load, or --write-model DIR")

    _needs("--write-model", tables=tables, rows=rows, dim=dim, max_rows=max_rows, weighted=weighted)
    if trace is None:
        _needs("--trace", offsets=offsets, weights=weights)
    _not_both(trace=trace, shape=shape)
    _not_both(trace=trace, ids_per_bag=ids_per_bag)
    _not_both(callers=callers, rate=rate)
    _check_range("--seconds", seconds, 0.001, _DAY)
    _check_range("--warmup", warmup, 0, _DAY)
    _check_range("--timeout", timeout, 0.001, _DAY)
    if rate is not None:
        _check_range("--rate", rate, 0.001, _MAX_RATE)
    goal = _goal(p99, min_rate, max_rate, max_seconds) if find_rate else None
    if goal:
        _check_times(goal, seconds, warmup, timeout)
    if dtype not in (None, "fp32", "fp16"):
        raise InvalidRequest(f"replies are fp32 or fp16, not {dtype}")
    if shape == "history":  # One sample's reply is already 12.6 MB.
        source = context.get_parameter_source("batch_size")
        batch_size = 1 if source and source.name == "DEFAULT" else batch_size
        dtype = dtype or "fp16"

    import uvloop

    from shardbag import AsyncClient
    from shardbag.loadgen.find_rate import RateFinder
    from shardbag.loadgen.keys import sample_keys
    from shardbag.loadgen.run import Pace, describe, run, summarize
    from shardbag.loadgen.trace import read_trace, replay
    from shardbag.loadgen.workload import RequestArrays, features_of, synthesize

    recorded = None if trace is None else read_trace(trace, offsets, weights)
    pace = Pace(callers or 4, rate, max_in_flight, seconds, warmup, timeout, seed)

    def progress(second: int, tally: "Tally") -> None:
        counts = f"{tally.answered:,} answered, {tally.errors.total():,} errors"
        typer.echo(f"{second}/{seconds:g} s: {counts}", err=True)

    async def measure(load: Callable[[AsyncClient, Sequence[RequestArrays]], Awaitable[T]]) -> T:
        async with AsyncClient(
            address,
            timeout=timeout,
            direct=direct,
            dtype="fp16" if dtype == "fp16" else "fp32",
            local_bytes=local_bytes,
            **connection.client_options(),
        ) as client:
            model = await client.model()
            if recorded is None:
                keys = await sample_keys(client._connected().routers, model)
                features = features_of(model.schema, factors, keys)
                requests = synthesize(features, batch_size, alpha, seed)
            else:
                requests = replay(recorded, features_of(model.schema, factors), batch_size)
            return await load(client, requests)

    if goal:
        finder = RateFinder(goal, pace, partial(typer.echo, err=True))
        with suppress(KeyboardInterrupt):  # The steps so far are still worth reporting.
            uvloop.run(measure(finder.search))
        _report_search(finder, batch_size, as_json)
        return

    tally = uvloop.run(measure(partial(run, pace=pace, progress=progress)))
    summary = summarize(tally, pace, batch_size)
    typer.echo(json.dumps(summary, indent=2) if as_json else "\n".join(describe(summary)))
    if summary["errors"] and not summary["answered"]:
        raise Unavailable("no request was answered")


def _goal(
    p99: float | None, min_rate: float | None, max_rate: float | None, max_seconds: float | None
) -> SearchGoal:
    if p99 is None:
        raise InvalidRequest("--find-rate needs --p99 MS, the bound on latency")
    max_rate = _MAX_RATE if max_rate is None else max_rate
    min_rate = min(10.0, max_rate) if min_rate is None else min_rate
    max_seconds = 600.0 if max_seconds is None else max_seconds
    _check_range("--p99", p99, 0.001, 1000 * _DAY)
    _check_range("--max-rate", max_rate, 0.001, _MAX_RATE)
    _check_range("--min-rate", min_rate, 0.001, max_rate)
    _check_range("--max-seconds", max_seconds, 0.001, _DAY)
    return SearchGoal(p99, min_rate, max_rate, max_seconds)


def _check_times(goal: SearchGoal, seconds: float, warmup: float, timeout: float) -> None:
    if goal.p99_ms >= 1000 * timeout:
        raise InvalidRequest(f"--p99 of {goal.p99_ms:g} ms must be under --timeout, {timeout:g} s")
    needed = warmup + goal.seconds_at(goal.first_rate, seconds)
    if needed >= goal.max_seconds:
        raise InvalidRequest(
            f"the first step, at {goal.first_rate:g} requests/s, needs {needed:g} s to measure "
            f"a p99, but --max-seconds is {goal.max_seconds:g}"
        )


def _report_search(finder: "RateFinder", batch_size: int, as_json: bool) -> None:
    summary, lines = finder.summarize(batch_size), finder.describe(batch_size)
    typer.echo(json.dumps(summary, indent=2) if as_json else "\n".join(lines))
    if finder.ending == "interrupted":
        raise typer.Exit(130)
    if finder.ending == "unavailable" or summary["highest_rate"] is None:
        raise typer.Exit(1)


def _write(directory: Path, schema: Schema, seed: int, as_json: bool) -> None:
    from shardbag.loadgen.random_model import write_random_model

    nbytes = sum(table.nbytes for table in schema.tables)
    typer.echo(f"Writing {len(schema.tables)} tables, {format_bytes(nbytes)}", err=True)
    version = write_random_model(directory, schema, seed)
    written = {"version": version, "tables": len(schema.tables), "bytes": nbytes}
    typer.echo(json.dumps(written) if as_json else f"Wrote version {version} of {directory}")


def _even_shape(tables: int | None, rows: int | None, factors: Sequence[int]) -> Shape:
    if tables is None or rows is None:
        raise InvalidRequest("--write-model needs --shape, or both --tables and --rows")
    if len(factors) not in (0, 1, tables):
        raise InvalidRequest(f"--ids-per-bag has {len(factors)} numbers for {tables} tables")
    each = tuple(factors) if len(factors) == tables else tuple(factors or [1]) * tables
    return Shape((rows,) * tables, each, dim=128)


def _parse_factors(text: str | None) -> tuple[int, ...]:
    parts = [] if text is None else [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and len(part) < 10 for part in parts):
        raise InvalidRequest(f"--ids-per-bag takes counts, like 20 or 3,2,1, not {text!r}")
    return tuple(map(int, parts))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _not_both(**options: object) -> None:
    if all(value is not None for value in options.values()):
        raise InvalidRequest(f"give {' or '.join(map(_flag, options))}, not both")


def _needs(flag: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None and value is not False:
            raise InvalidRequest(f"{_flag(name)} only applies with {flag}")


def _check_range(flag: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:  # NaN fails both comparisons, and so is refused too.
        raise InvalidRequest(f"{flag} must be from {low:g} to {high:g}, not {value:g}")
