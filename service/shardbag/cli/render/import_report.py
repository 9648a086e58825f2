"""Prints what an import did."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import typer

from shardbag.base.sizes import format_bytes
from shardbag.checkpoints.importer import ImportedTable, ImportReport, Loss
from shardbag.checkpoints.keys import ColumnKeys, ZchKeys
from shardbag.checkpoints.matching import unusable
from shardbag.checkpoints.tensors import Tensor
from shardbag.cli.render.model import print_tables
from shardbag.cli.render.text import command, printable
from shardbag.store.directory import ModelDirectory


def print_import(report: ImportReport, model_dir: str | Path) -> None:
    manifest = report.manifest
    errors = [_describe_loss(item.loss) for item in report.tables]
    print_tables(
        manifest.schema, {name: manifest.row_count(name) for name in manifest.data.keys}, errors
    )
    for item in report.tables:
        for note in _notes(item):
            typer.echo(f"Note: table {item.table.name!r} {note}.")
    for note in report.notes:
        typer.echo(f"Note: {note}.")
    for tensor in report.skipped_tables:
        why = "not in a config" + (f"; it {problem}" if (problem := unusable(tensor)) else "")
        typer.echo(f"Skipped {printable(tensor.name)} {list(tensor.shape)}: {printable(why)}.")
    if report.skipped_others:
        typer.echo(printable(_describe_others(report.skipped_others)))
    typer.echo(
        f"Imported version {manifest.version} of {manifest.name!r} into {model_dir} "
        f"({format_bytes(manifest.data.size)})."
    )
    wanted = ModelDirectory(model_dir).wanted()
    if wanted.is_pinned:
        typer.echo(
            f"Version {wanted.version} is pinned, so version {manifest.version} is not served "
            f"until {command('activate', model_dir, 'latest')}."
        )


def _notes(item: ImportedTable) -> Iterator[str]:
    table = item.table
    if isinstance(item.keys, ColumnKeys):
        yield f"has its keys from {item.keys.name!r}, and its rows from {item.source.name!r}"
    if table.pooling != "none" and item.source.name.split(".")[-3:-2] == ["embeddings"]:
        yield (
            "seems to be from an EmbeddingCollection, whose row per id is 'pooling: none'; "
            "here its rows are pooled"
        )
    if table.id_policy.has_id_map or isinstance(item.keys, ZchKeys):
        yield (
            "maps raw ids by ZCH. No checkpoint records an input_hash_func: "
            "if the model has one, callers must apply it to the ids that they send"
        )
    if table.position_weights:
        yield "applies the model's position weights itself, so callers send no weights for it"


def _describe_loss(loss: Loss) -> str:
    if not loss.max_error:
        return "exact"
    return f"max {loss.max_error:.2g}, rms {100 * loss.relative_error:.2g}%"


def _describe_others(tensors: Sequence[Tensor]) -> str:
    names = ", ".join(tensor.name for tensor in tensors[:2]) + (", ..." if tensors[2:] else "")
    return f"Skipped other tensors: {len(tensors)} ({names})."
