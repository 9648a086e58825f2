"""`shardbag activate`."""

from typing import Annotated

import typer

from shardbag.base.errors import InvalidModel
from shardbag.cli.render.text import command


def activate_command(
    model_dir: Annotated[
        str, typer.Argument(help="A model directory, or its s3://, gs:// or az:// URL.")
    ],
    version: Annotated[
        str, typer.Argument(help="The version to pin, or `latest` to follow the newest again.")
    ],
) -> None:
    """Roll back or forward: choose the version that is served."""
    from shardbag.store.backends.failures import DiskFull
    from shardbag.store.directory import ModelDirectory

    if version != "latest" and not (version.isdecimal() and len(version) < 20):
        raise InvalidModel(f"VERSION must be a version's number or `latest`, not {version!r:.80}")
    try:
        activation = ModelDirectory(model_dir).activate(
            None if version == "latest" else int(version)
        )
    except DiskFull as error:
        advice = f"{command('prune', model_dir)} frees space; choose a --keep that spares {version}"
        raise InvalidModel(f"{error}; {advice}") from None
    if activation.is_pinned:
        typer.echo(
            f"Pinned version {activation.version}. New versions wait, and row updates are "
            f"refused, until {command('activate', model_dir, 'latest')}."
        )
    else:
        typer.echo(f"Following the newest version, which is {activation.version}.")
