"""`shardbag compact`."""

from typing import Annotated

import typer

from shardbag.cli.render.text import command


def compact_command(
    model_dir: Annotated[
        str, typer.Argument(help="A model directory, or its s3://, gs:// or az:// URL.")
    ],
) -> None:
    """Fold the row updates into a new full version. Publishers may carry on meanwhile."""
    from shardbag.store.compact import compact
    from shardbag.store.directory import ModelDirectory

    directory = ModelDirectory(model_dir)
    if (manifest := compact(directory)) is None:
        typer.echo("The newest version is a full one already.")
        return
    typer.echo(f"Wrote the full version {directory.chain(manifest.version)[0].version}.")
    if manifest.parent is not None:
        typer.echo(f"Version {manifest.version} adds the row updates that arrived meanwhile.")
    if (wanted := directory.wanted()).is_pinned:
        unpin = command("activate", model_dir, "latest")
        typer.echo(f"Version {wanted.version} stays pinned until {unpin}.")
