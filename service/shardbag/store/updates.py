"""Row updates: versions that hold only the rows that changed."""

import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import InvalidModel, InvalidRequest
from shardbag.base.numbers import as_array, as_integers
from shardbag.model.schema import Schema, Table
from shardbag.store.blocks import blocks_of, check_size
from shardbag.store.datafile import Update, update_tensors
from shardbag.store.directory import Lineage, ModelDirectory
from shardbag.store.manifest import Manifest
from shardbag.store.packing import pack_rows


class _SchemaChanged(Exception):
    """An import finished first, so the rows have to be checked and packed again."""


def publish_update(model_dir: str | Path, tables: Mapping[str, tuple[Any, Any]]) -> int:
    """Replace some rows of the newest version, and return the number of the new one.

    `tables` maps a table's name to its `[n]` row ids and their `[n, embedding_dim]` values, as
    NumPy arrays, torch tensors or lists. The update is durable on return, or refused whole.
    """
    directory = ModelDirectory(model_dir)
    while True:
        with suppress(_SchemaChanged):
            return _publish(directory, tables).version


def read_update(directory: ModelDirectory, manifest: Manifest) -> Update:
    """The rows that this version changes, checked. The arrays are the caller's own."""
    if manifest.parent is None:
        raise InvalidModel(f"version {manifest.version} is a full version, not a row update")
    path = directory.files.describe(manifest.data_path)
    content = memoryview(directory.files.read(manifest.data_path))
    check_size(manifest, len(content), path)

    def checked(part: str, table: str) -> NDArray[np.uint8]:
        for block in blocks_of(manifest, part, table):
            block.check(content[block.start : block.stop], path)
        extent = manifest.data.parts[part][table]
        return np.frombuffer(content, np.uint8, extent.size, extent.offset).copy()

    update: Update = {}
    for name in manifest.data.row_ids:
        table, ids = manifest.schema.by_name[name], checked("row_ids", name).view("<i8")
        if (ids[1:] <= ids[:-1]).any() or (ids < 0).any() or (ids >= table.num_embeddings).any():
            raise InvalidModel(f"{path}: its row ids are not rising rows of table {name!r}")
        update[name] = ids, checked("rows", name).reshape(len(ids), table.row_bytes)
    return update


def _publish(directory: ModelDirectory, tables: Mapping[str, tuple[Any, Any]]) -> Manifest:
    schema = _parent(directory).schema

    def lineage() -> Lineage:
        parent = _parent(directory)
        if parent.schema != schema:
            raise _SchemaChanged
        return Lineage(parent)

    return directory.append(schema, update_tensors(_pack_update(schema, tables)), lineage)


def _parent(directory: ModelDirectory) -> Manifest:
    if (pinned := directory.records.latest().pinned) is not None:
        raise InvalidModel(
            f"{directory} is pinned to version {pinned}, so it takes no row updates; "
            f"run `shardbag activate {shlex.quote(str(directory))} latest` first"
        )
    parent = directory.newest()
    directory.check_size(parent)
    return parent


def _pack_update(schema: Schema, tables: Mapping[str, tuple[Any, Any]]) -> Update:
    if not isinstance(tables, Mapping):
        raise InvalidModel("an update is a dict from table names to (row ids, rows)")
    update: Update = {}
    for name, pair in tables.items():
        if (table := schema.by_name.get(name)) is None:
            known = ", ".join(map(repr, schema.by_name))
            raise InvalidModel(f"the model has no table {name!r}; it has {known:.400}")
        if not table.id_policy.takes_updates:
            raise InvalidModel(
                f"table {name!r} is a ZCH table, whose rows mean nothing without their id map; "
                "publish a full version instead"
            )
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InvalidModel(f"table {name!r}: give a pair of (row ids, rows)")
        try:
            ids, rows = _row_ids(table, pair[0]), _values(table, pair[1])
        except InvalidRequest as error:
            raise InvalidModel(str(error)) from None
        if not len(ids) and not rows.size:
            continue
        if rows.shape != (len(ids), table.embedding_dim):
            raise InvalidModel(
                f"table {name!r}: {len(ids)} row ids need rows of shape "
                f"{(len(ids), table.embedding_dim)}, not {rows.shape}"
            )
        order = ids.argsort()
        ids = ids[order]
        if len(twice := ids[1:][ids[1:] == ids[:-1]]):
            raise InvalidModel(f"table {name!r}: row {twice[0]} is given twice")
        update[name] = ids, pack_rows(rows[order], table.dtype, table=name, row_ids=ids)
    return update


def _row_ids(table: Table, given: Any) -> NDArray[np.int64]:
    ids = as_integers(given, f"the row ids of table {table.name!r}").astype(np.int64)
    if len(outside := np.flatnonzero((ids < 0) | (ids >= table.num_embeddings))):
        raise InvalidModel(
            f"row {int(given[outside[0]])} is outside table {table.name!r}, "
            f"which has {table.num_embeddings} rows"
        )
    return ids


def _values(table: Table, given: Any) -> NDArray[Any]:
    subject = f"the rows of table {table.name!r}"
    rows = as_array(given, subject)
    # Bytes are most likely rows that are quantized already.
    if rows.dtype.kind not in "fi":
        raise InvalidModel(f"{subject} must be floats, not {rows.dtype}")
    return rows
