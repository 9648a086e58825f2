"""`shardbag inspect`. Heavy modules are imported late, so that other commands start quickly."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from shardbag.core.errors import InvalidModel
from shardbag.core.plan import Piece
from shardbag.core.schema import Schema
from shardbag.core.sizes import format_bytes
from shardbag.store.directory import ModelDirectory


def inspect_command(
    path: Annotated[str, typer.Argument(help="A checkpoint or a model directory.")],
    check: Annotated[
        bool,
        typer.Option("--check", help="Check every row of a model directory against its checksum."),
    ] = False,
) -> None:
    """Show what a model directory holds, or draft a config for a checkpoint."""
    from shardbag.checkpoints.formats import is_checkpoint, read_checkpoint

    directory = ModelDirectory(path)
    if not directory.files.exists():
        raise InvalidModel(f"there is no checkpoint or model directory at {path}")
    if not is_checkpoint(Path(path)):
        _show_model(directory, check)
    elif check:
        raise InvalidModel(f"--check is for a model directory, and {path} is not one")
    else:
        from shardbag.checkpoints.draft import draft_config

        typer.echo(draft_config(read_checkpoint(Path(path))), nl=False)


def _show_model(directory: ModelDirectory, check: bool) -> None:
    from shardbag.store.rows import map_pieces

    usable, faults = None, []
    for version in directory.versions() or [directory.newest().version]:
        try:
            manifest = directory.manifest(version)
            whole = [Piece(t.name, 0, t.num_embeddings, 0) for t in manifest.schema.tables]
            map_pieces(directory, manifest, whole if check else [])
        except InvalidModel as error:
            faults.append(str(error))
            typer.echo(f"version {version}: unusable")
            continue
        usable = manifest
        typer.echo(
            f"version {version}: {format_bytes(manifest.data.size)}, created {manifest.created}"
            + (", every row checked" if check else "")
        )
    if usable:
        typer.echo(f"\nModel {usable.name!r} (id {usable.model_id}), version {usable.version}:")
        print_tables(usable.schema)
    if faults:
        raise InvalidModel("; ".join(faults))


def print_tables(schema: Schema, errors: Sequence[str] = ()) -> None:
    """One line a table, never wrapped or cut, since names must be readable in logs too."""
    if not schema.tables:
        typer.echo("No tables.")
        return
    lines = [["table", "rows", "dim", "dtype", "size", "pooling", "features"]]
    lines += [
        [
            printable(table.name),
            f"{table.num_embeddings:,}",
            str(table.embedding_dim),
            table.dtype,
            format_bytes(table.nbytes),
            f"weighted {table.pooling}" if table.is_weighted else table.pooling,
            ", ".join(map(printable, table.feature_names)),
        ]
        for table in schema.tables
    ]
    if errors:
        for line, error in zip(lines, ["error", *errors], strict=True):
            line.insert(5, error)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        typer.echo("  ".join(map(str.ljust, line, widths)).rstrip())


def printable(name: str) -> str:
    """Keeps a name's control characters away from the terminal."""
    return name if name.isprintable() else repr(name)
