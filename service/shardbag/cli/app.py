"""The subcommands of `shardbag`."""

from typing import Annotated

import typer

import shardbag
from shardbag.cli.activate import activate_command
from shardbag.cli.bench import bench_command
from shardbag.cli.compact import compact_command
from shardbag.cli.demo import demo_command
from shardbag.cli.groups import with_groups
from shardbag.cli.import_ import import_command
from shardbag.cli.inspect import inspect_command
from shardbag.cli.lookup import lookup_command
from shardbag.cli.plan import plan_command
from shardbag.cli.prune import prune_command
from shardbag.cli.router import router_command
from shardbag.cli.serve import serve_command
from shardbag.cli.shard import shard_command
from shardbag.cli.status import status_command
from shardbag.cli.verify import verify_command

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

for command in (
    *(demo_command, inspect_command, import_command, plan_command),
    *(serve_command, shard_command, router_command),
    *(lookup_command, status_command, bench_command, verify_command),
    *(activate_command, compact_command, prune_command),
):
    app.command(command.__name__.removesuffix("_command"))(with_groups(command))


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"shardbag {shardbag.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Serves the embedding tables of TorchRec models from many processes and machines."""
