"""Prints a model directory's versions and tables."""

from collections.abc import Sequence

import typer

from shardbag.core.errors import InvalidModel
from shardbag.core.plan import Piece
from shardbag.core.schema import Schema
from shardbag.core.sizes import format_bytes
from shardbag.store.directory import ModelDirectory


def show_model(directory: ModelDirectory, check: bool) -> None:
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
