"""`publish_update`: a version that holds only the rows that changed."""

import shlex
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import InvalidModel
from shardbag.model.keys import mix
from shardbag.model.schema import Schema, Table
from shardbag.store.arrays.given import GivenKeys, given_row_ids, given_rows
from shardbag.store.changes import TableChange, Update
from shardbag.store.datafile import update_tensors
from shardbag.store.directory import Lineage, ModelDirectory
from shardbag.store.lines import check_base
from shardbag.store.manifest import Manifest
from shardbag.store.packing import pack_rows


class _SchemaChanged(Exception):
    """An import finished first, so the rows have to be checked and packed again."""


def publish_update(
    model_dir: str | Path,
    tables: Mapping[str, tuple[Any, Any]] = {},
    *,
    delete: Mapping[str, Any] = {},
    base: int | None = None,
) -> int:
    """Change some rows of the newest version, and return the number of the new one.

    `tables` maps a table's name to its `[n]` row ids and their `[n, embedding_dim]` values, as
    NumPy arrays, torch tensors or lists. A keyed table takes keys, and inserts those that are new.
    `delete` maps a keyed table's name to keys that it is to lose, whether or not it has them.
    With `base`, the newest version must be in the line of that version.
    The update is durable on return, or refused whole.
    """
    directory = ModelDirectory(model_dir)
    while True:
        with suppress(_SchemaChanged):
            return _publish(directory, tables, delete, base).version


def _publish(
    directory: ModelDirectory,
    tables: Mapping[str, tuple[Any, Any]],
    delete: Mapping[str, Any],
    base: int | None,
) -> Manifest:
    schema = _parent(directory, base).schema

    def lineage() -> Lineage:
        parent = _parent(directory, base)
        if parent.schema != schema:
            raise _SchemaChanged
        return Lineage(parent)

    return directory.append(schema, update_tensors(_pack_update(schema, tables, delete)), lineage)


def _parent(directory: ModelDirectory, base: int | None) -> Manifest:
    if (pinned := directory.records.latest().pinned) is not None:
        raise InvalidModel(
            f"{directory} is pinned to version {pinned}, so it takes no row updates; "
            f"run `shardbag activate {shlex.quote(str(directory))} latest` first"
        )
    parent = directory.newest()
    directory.check_size(parent)
    if base is not None:
        check_base(directory, parent, base)
    return parent


def _pack_update(
    schema: Schema, tables: Mapping[str, tuple[Any, Any]], delete: Mapping[str, Any]
) -> Update:
    if not isinstance(tables, Mapping):
        raise InvalidModel("an update is a dict from table names to (row ids, rows)")
    if not isinstance(delete, Mapping):
        raise InvalidModel("delete is a dict from table names to keys")
    update: Update = {}
    for name in {**tables, **delete}:
        table, pair = _updatable(schema, name), tables.get(name, ([], []))
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InvalidModel(f"table {name!r}: give a pair of (row ids, rows)")
        if table.keyed:
            change = _keyed_change(table, *pair, delete.get(name, []))
        elif name in delete:
            raise InvalidModel(f"table {name!r} is not keyed, so its rows cannot be deleted")
        else:
            change = _row_change(table, *pair)
        if len(change.touched):
            update[name] = change
    return update


def _updatable(schema: Schema, name: str) -> Table:
    if (table := schema.by_name.get(name)) is None:
        known = ", ".join(map(repr, schema.by_name))
        raise InvalidModel(f"the model has no table {name!r}; it has {known:.400}")
    if not table.id_policy.takes_updates:
        raise InvalidModel(
            f"table {name!r} is a ZCH table, whose rows mean nothing without their id map; "
            "publish a full version instead"
        )
    return table


def _row_change(table: Table, row_ids: Any, rows: Any) -> TableChange:
    ids = given_row_ids(table.name, table.num_embeddings, row_ids)
    packed = _packed(table, rows, len(ids), lambda at: f"row {ids[at]}")
    order = ids.argsort()
    rising = ids[order]
    if len(twice := rising[1:][rising[1:] == rising[:-1]]):
        raise InvalidModel(f"table {table.name!r}: row {twice[0]} is given twice")
    return TableChange(rising, packed[order], rising[:0])


def _keyed_change(table: Table, keys: Any, rows: Any, delete: Any) -> TableChange:
    assert table.keyed
    written, deleted = GivenKeys(table.name, keys), GivenKeys(table.name, delete, in_order=False)
    written.check_type(table.keyed.key_type)
    deleted.check_type(table.keyed.key_type)
    if len(both := np.flatnonzero(np.isin(written.values, deleted.values))):
        raise InvalidModel(
            f"table {table.name!r}: {written.name(int(both[0]))} is both written and deleted"
        )
    packed, mixed = _packed(table, rows, len(written.values), written.name), mix(written.values)
    order = mixed.argsort()
    rising = mixed[order]
    if len(twice := order[1:][rising[1:] == rising[:-1]]):
        raise written.repeated(written.values[twice[0]])
    return TableChange(rising, packed[order], np.unique(mix(deleted.values)))


def _packed(
    table: Table, given: Any, count: int, name_row: Callable[[int], str]
) -> NDArray[np.uint8]:
    rows, shape = given_rows(table.name, given), (count, table.embedding_dim)
    if rows.shape != shape and (count or rows.size):
        raise InvalidModel(
            f"table {table.name!r}: {count} {'keys' if table.keyed else 'row ids'} need rows of "
            f"shape {shape}, not {rows.shape}"
        )
    return pack_rows(rows.reshape(shape), table.dtype, table=table.name, name_row=name_row)
