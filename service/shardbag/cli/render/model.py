"""Prints a model directory's versions and tables."""

from collections.abc import Mapping, Sequence

import typer

from shardbag.base.errors import InvalidModel
from shardbag.base.sizes import format_bytes
from shardbag.cli.render.text import in_columns, printable
from shardbag.model.schema import Schema
from shardbag.store.backends.failures import StoreUnavailable
from shardbag.store.blocks import blocks_of, for_each
from shardbag.store.directory import ModelDirectory
from shardbag.store.keyed.folding import key_counts
from shardbag.store.lines import line_heads
from shardbag.store.manifest import ID_BYTES, Manifest

_MAX_FAULTS = 5


def show_model(directory: ModelDirectory, check: bool) -> None:
    wanted = directory.wanted()
    shown, faults = None, []
    usable: set[str | None] = {None}
    for version in sorted({*directory.versions(), wanted.version}):
        try:
            manifest = directory.manifest(version)
            if manifest.parent not in usable:
                raise InvalidModel(
                    f"version {version} builds on version {manifest.parent_version}, "
                    "which is missing or unusable"
                )
            if version == wanted.version and wanted.is_pinned and manifest.uid != wanted.uid:
                raise InvalidModel(
                    f"version {version} has replaced the one that was pinned under its number; "
                    "activate it, or another"
                )
            directory.check_size(manifest)
            if check:
                _check_blocks(directory, manifest)
        except StoreUnavailable:
            raise
        except InvalidModel as error:
            faults.append(str(error))
            typer.echo(f"version {version}: unusable")
            continue
        usable.add(manifest.uid)
        if shown is None or version <= wanted.version:
            shown = manifest
        notes = _notes(manifest) + (["every row checked"] if check else [])
        notes += ["pinned"] if wanted.is_pinned and version == wanted.version else []
        typer.echo(f"version {version}: {', '.join(notes)}")
    if len(heads := list(line_heads(directory))) > 1 or wanted.kept:
        for head in reversed(heads):
            kept = ", kept" if head.line.uid in wanted.kept else ""
            typer.echo(f"line of versions {head.line}: newest {head.newest.number}{kept}")
    if shown:
        typer.echo(f"\nModel {shown.name!r} (id {shown.model_id}), version {shown.version}:")
        print_tables(shown.schema, key_counts(directory, shown))
    if faults:
        more = [f"and {len(faults) - _MAX_FAULTS} more"] if len(faults) > _MAX_FAULTS else []
        raise InvalidModel("; ".join(faults[:_MAX_FAULTS] + more))


def _notes(manifest: Manifest) -> list[str]:
    notes = [format_bytes(manifest.data.size), f"created {manifest.created}"]
    if manifest.parent is not None:
        rows = sum(extent.size for extent in manifest.data.row_ids.values()) // ID_BYTES
        noun = "row" if rows == 1 else "rows"
        notes.append(f"updates {rows:,} {noun} of version {manifest.parent_version}")
        if keys := sum(extent.size for extent in manifest.data.deleted_keys.values()) // ID_BYTES:
            notes.append(f"deletes {keys:,} {'key' if keys == 1 else 'keys'}")
    elif manifest.short_updates:
        notes.append("takes short updates")
    if manifest.is_behind:
        notes.append("a step of a compaction")
    return notes


def _check_blocks(directory: ModelDirectory, manifest: Manifest) -> None:
    """Read, not mapped, so that a model in object storage does not fill the cache."""
    files, name = directory.files, manifest.data_path
    parts = manifest.data.parts
    blocks = [
        b for part in parts for table in parts[part] for b in blocks_of(manifest, part, table)
    ]
    for_each(blocks, lambda block: block.check(files.read(name, block), files.describe(name)))


def print_tables(schema: Schema, keys: Mapping[str, int], errors: Sequence[str] = ()) -> None:
    """`keys` says how many each keyed table has."""
    if not schema.tables:
        typer.echo("No tables.")
        return
    lines = [["table", "rows", "dim", "dtype", "size", "pooling", "features"]]
    lines += [
        [
            printable(table.name),
            f"{keys.get(table.name, table.num_embeddings):,}",
            str(table.embedding_dim),
            table.dtype,
            format_bytes(keys.get(table.name, table.num_embeddings) * table.row_bytes),
            f"weighted {table.pooling}" if table.is_weighted else table.pooling,
            ", ".join(map(printable, table.feature_names)),
        ]
        for table in schema.tables
    ]
    if errors:
        for line, error in zip(lines, ["error", *errors], strict=True):
            line.insert(5, error)
    typer.echo("\n".join(in_columns(lines)))
    for table in schema.tables:
        if keyed := table.keyed:
            ranks = len(keyed.default_rows)
            unknown = f"the last row of each of {ranks} ZCH ranks" if ranks > 1 else keyed.unknown
            typer.echo(
                f"Table {table.name!r} is keyed: {keyed.key_type} keys, planned for "
                f"{table.num_embeddings:,}; unknown: {unknown}."
            )
