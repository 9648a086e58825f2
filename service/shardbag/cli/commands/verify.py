"""`shardbag verify`. Heavy modules are imported late, so that other commands start quickly."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shardbag.base.errors import Error
from shardbag.cli.options.checkpoint import (
    CheckpointArgument,
    ConfigOption,
    DtypeOption,
    PoolingOption,
    TrustOption,
)
from shardbag.cli.options.client import ClientOptions, RouterAddress
from shardbag.cli.render.text import in_columns, printable

if TYPE_CHECKING:
    from shardbag.verify.compare import Report, TableResult


def verify_command(
    connection: ClientOptions,
    address: RouterAddress,
    checkpoint: CheckpointArgument,
    config: ConfigOption = None,
    pooling: PoolingOption = None,
    dtype: DtypeOption = None,
    requests: Annotated[
        Path | None, typer.Option(help="Look up these requests' bags instead of chosen rows.")
    ] = None,
    rows: Annotated[
        int, typer.Option(min=0, help="Random rows of each piece, beside its first and last.")
    ] = 256,
    version: Annotated[
        int | None, typer.Option(min=1, help="The version to check; by default the current one.")
    ] = None,
    trust_pickle: TrustOption = False,
    direct: Annotated[bool, typer.Option("--direct", help="Call the shards themselves.")] = False,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for each answer.")] = 30.0,
) -> None:
    """Compare a running service's answers with a checkpoint, and fail if they differ."""
    from shardbag.checkpoints.config import load_config
    from shardbag.checkpoints.formats.detect import open_sources
    from shardbag.checkpoints.sample import read_sample
    from shardbag.client.sync_client import Client
    from shardbag.verify.compare import verify

    settings = None if config is None else load_config(config)
    sample = None if requests is None else read_sample(requests)
    tensors, notes = open_sources(checkpoint, trust_pickle=trust_pickle)
    for note in notes:
        typer.echo(printable(f"Note: {note}."))
    with Client(address, timeout, direct=direct, **connection.client_options()) as client:
        report = verify(
            client,
            tensors,
            settings,
            pooling=pooling,
            dtype=dtype,
            requests=sample,
            rows=rows,
            version=version,
        )
    _print_report(report)
    if not pooling and not (settings and all(entry.pooling for entry in settings.tables)):
        typer.echo("Not checked: pooling that neither --config nor --pooling states.")
    served = f"version {report.model.version} of {report.model.name!r}"
    sources = ", ".join(map(str, checkpoint))
    if failed := sum(bool(table.fault) for table in report.tables):
        count = len(report.tables)
        raise Error(f"{served} differs from {sources} in {failed} of {count} tables")
    typer.echo(f"The service's {served} matches {sources}.")


def _print_report(report: "Report") -> None:
    lines = [["table", "dtype", "ids", "error", "unexplained", "result"]]
    lines += [[printable(table.name), table.dtype, *_outcome(table)] for table in report.tables]
    typer.echo("\n".join([*in_columns(lines), *report.notes]))


def _outcome(table: "TableResult") -> list[str]:
    result = f"FAILED: {table.fault}" if table.fault else "ok"
    if not table.ids:
        return ["0", "-", "-", result if table.fault else "not in the requests"]
    return [f"{table.ids:,}", f"{table.error:.2g}", f"{table.unexplained:.2g}", result]
