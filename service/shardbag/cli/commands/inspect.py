"""`shardbag inspect`. Heavy modules are imported late, so that other commands start quickly."""

from pathlib import Path
from typing import Annotated

import typer

from shardbag.base.errors import InvalidModel
from shardbag.cli.options.checkpoint import TrustOption
from shardbag.cli.render.model import show_model
from shardbag.store.directory import ModelDirectory


def inspect_command(
    path: Annotated[str, typer.Argument(help="A checkpoint or a model directory.")],
    check: Annotated[
        bool,
        typer.Option("--check", help="Check every row of a model directory against its checksum."),
    ] = False,
    trust_pickle: TrustOption = False,
) -> None:
    """Show what a model directory holds, or draft a config for a checkpoint."""
    from shardbag.checkpoints.formats.detect import is_checkpoint, open_checkpoint

    directory = ModelDirectory(path)
    if not directory.files.exists():
        raise InvalidModel(f"there is no checkpoint or model directory at {path}")
    if "://" in path or not is_checkpoint(Path(path)):
        show_model(directory, check)
    elif check:
        raise InvalidModel(f"--check is for a model directory, and {path} is not one")
    else:
        from shardbag.checkpoints.draft import draft_config

        tensors, notes = open_checkpoint(Path(path), trust_pickle=trust_pickle)
        typer.echo(draft_config(tensors, notes), nl=False)
