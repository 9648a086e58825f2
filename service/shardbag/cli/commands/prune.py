"""`shardbag prune`."""

from typing import Annotated

import typer

from shardbag.cli.render.text import command


def prune_command(
    model_dir: Annotated[
        str, typer.Argument(help="A model directory, or its s3://, gs:// or az:// URL.")
    ],
    keep: Annotated[int, typer.Option(help="How many of the newest versions to keep.")] = 3,
    grace_seconds: Annotated[
        float | None,
        typer.Option(
            help="Also keep versions that were replaced less than this long ago. "
            "By default 900 on NFS, SMB and FUSE mounts, and otherwise 0."
        ),
    ] = None,
) -> None:
    """Remove old versions, but never a pinned one or one that a kept version builds on."""
    from shardbag.store.directory import ModelDirectory
    from shardbag.store.prune import default_grace_seconds, prune

    directory = ModelDirectory(model_dir)
    grace = default_grace_seconds(directory) if grace_seconds is None else grace_seconds
    removed = prune(directory, keep, grace)
    typer.echo(f"Removed: {_as_runs(removed)}. Kept: {_as_runs(directory.versions())}.")
    if grace:
        typer.echo(
            f"Versions replaced in the last {grace:g} s stay, as shards may still be reading them; "
            "--grace-seconds sets that time."
        )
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
