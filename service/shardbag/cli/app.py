"""The subcommands of `shardbag`."""

from typing import Annotated

import typer

import shardbag
from shardbag.cli.commands.activate import activate_command
from shardbag.cli.commands.bench import bench_command
from shardbag.cli.commands.compact import compact_command
from shardbag.cli.commands.demo import demo_command
from shardbag.cli.commands.import_ import import_command
from shardbag.cli.commands.inspect import inspect_command
from shardbag.cli.commands.lines import keep_command, revert_command
from shardbag.cli.commands.lookup import lookup_command
from shardbag.cli.commands.plan import plan_command
from shardbag.cli.commands.prune import prune_command
from shardbag.cli.commands.router import router_command
from shardbag.cli.commands.serve import serve_command
from shardbag.cli.commands.shard import shard_command
from shardbag.cli.commands.status import status_command
from shardbag.cli.commands.verify import verify_command
from shardbag.cli.options.groups import with_groups

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

for command in (
    *(demo_command, inspect_command, import_command, plan_command),
    *(serve_command, shard_command, router_command),
    *(lookup_command, status_command, bench_command, verify_command),
    *(activate_command, keep_command, revert_command, compact_command, prune_command),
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
