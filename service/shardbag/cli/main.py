"""The `shardbag` command: its subcommands, and how errors end it."""

import os
import sys
import threading
from contextlib import suppress
from importlib import metadata
from typing import Annotated

import typer

from shardbag.cli.bench import bench_command
from shardbag.cli.demo import demo_command
from shardbag.cli.groups import with_groups
from shardbag.cli.import_ import import_command
from shardbag.cli.inspect import inspect_command
from shardbag.cli.lookup import lookup_command
from shardbag.cli.plan import plan_command
from shardbag.cli.router import router_command
from shardbag.cli.serve import serve_command
from shardbag.cli.shard import shard_command
from shardbag.cli.status import status_command
from shardbag.core.errors import Error

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

for command in (
    demo_command,
    inspect_command,
    import_command,
    plan_command,
    serve_command,
    shard_command,
    router_command,
    lookup_command,
    status_command,
    bench_command,
):
    app.command(command.__name__.removesuffix("_command"))(with_groups(command))


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"shardbag {metadata.version('shardbag')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Serves the embedding tables of TorchRec models from many processes and machines."""


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # Its failures reach us as errors anyway.
    _drop_service_links()
    try:
        app(prog_name="shardbag")
    except Error as error:
        typer.echo(f"error: {error}", err=True)
        _exit(1)
    except SystemExit as ending:
        _exit(ending.code if isinstance(ending.code, int) else int(ending.code is not None))


def _drop_service_links() -> None:
    """For a Service named shardbag, Kubernetes gives every pod SHARDBAG_PORT=tcp://IP:PORT."""
    for name, value in list(os.environ.items()):
        if name.startswith("SHARDBAG_") and value.startswith(("tcp://", "udp://", "sctp://")):
            del os.environ[name]


def _exit(code: int) -> None:
    if threading.active_count() == 1:
        sys.exit(code)
    # Python would wait for its threads, and one may be minutes from done with a model's rows.
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(code)
