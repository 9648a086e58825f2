"""`shardbag keep` and `shardbag revert`."""

from typing import Annotated

import typer

from shardbag.cli.render.text import command

ModelDir = Annotated[
    str, typer.Argument(help="A model directory, or its s3://, gs:// or az:// URL.")
]


def keep_command(
    model_dir: ModelDir,
    version: Annotated[int, typer.Argument(min=1, help="Any version of the line.")],
    no_longer: Annotated[bool, typer.Option("--no-longer", help="Stop keeping it.")] = False,
) -> None:
    """Keep a line of versions served for callers that name a base, also after a retrain."""
    from shardbag.store.directory import ModelDirectory
    from shardbag.store.lines import keep

    head = keep(ModelDirectory(model_dir), version, not no_longer)
    if no_longer:
        typer.echo(f"No longer keeping the line of versions {head.line}.")
    else:
        typer.echo(
            f"Keeping the line of versions {head.line}, whose newest is {head.newest.number}, "
            f"until {command('keep', model_dir, str(version), '--no-longer')}."
        )


def revert_command(
    model_dir: ModelDir,
    version: Annotated[int, typer.Argument(min=1, help="The version whose rows to serve again.")],
) -> None:
    """Publish a version's rows again as the newest version, so that row updates go on from it."""
    from shardbag.store.directory import ModelDirectory
    from shardbag.store.lines import revert

    directory = ModelDirectory(model_dir)
    typer.echo(f"Version {revert(directory, version).version} has the rows of version {version}.")
    if (wanted := directory.wanted()).is_pinned:
        unpin = command("activate", model_dir, "latest")
        typer.echo(f"Version {wanted.version} stays pinned until {unpin}.")
