"""`shardbag prune`."""

from typing import Annotated

import typer

from shardbag.cli.render.text import command


def prune_command(
    model_dir: Annotated[str, typer.Argument(help="A model directory, or its s3:// URL.")],
    keep: Annotated[int, typer.Option(help="How many of the newest versions to keep.")] = 3,
) -> None:
    """Remove old versions, but never a pinned one or one that a kept version builds on."""
    from shardbag.store.directory import ModelDirectory
    from shardbag.store.prune import prune

    directory = ModelDirectory(model_dir)
    removed = prune(directory, keep)
    typer.echo(f"Removed: {_as_runs(removed)}. Kept: {_as_runs(directory.versions())}.")
    if (updates := len(directory.chain(directory.newest().version)) - 1) >= keep:
        typer.echo(
            f"The newest version needs a full one and {updates} more; "
            f"{command('compact', model_dir)} folds them into one."
        )


def _as_runs(numbers: list[int]) -> str:
    """[1, 2, 3, 7] reads "1-3, 7"."""
    members = set(numbers)
    firsts = [number for number in numbers if number - 1 not in members]
    lasts = [number for number in numbers if number + 1 not in members]
    runs = (f"{a}" if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))
    return ", ".join(runs) or "none"
