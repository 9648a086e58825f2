"""`publish`: a full version from arrays in memory. Needs no torch."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import InvalidModel
from shardbag.model.id_policy import IdPolicyName
from shardbag.model.keyed import KeyType, UnknownPolicy
from shardbag.model.keys import mix
from shardbag.model.schema import Dtype, Pooling, Schema, Sharding, Table
from shardbag.store.arrays.given import GivenKeys, given_rows
from shardbag.store.arrays.options import tables_for
from shardbag.store.directory import ModelDirectory
from shardbag.store.keyed.sorting import Chunk, DuplicateKey, KeySorter
from shardbag.store.packing import chunk_ranges, pack_rows

T = TypeVar("T")
PerTable: TypeAlias = T | Mapping[str, T] | None


def publish(
    model_dir: str | Path,
    tables: Mapping[str, Any],
    *,
    pooling: PerTable[Pooling] = None,
    feature_names: PerTable[list[str]] = None,
    is_weighted: PerTable[bool] = None,
    dtype: PerTable[Dtype] = None,
    sharding: PerTable[Sharding] = None,
    ids_per_bag: PerTable[float] = None,
    ids: PerTable[IdPolicyName] = None,
    unknown: PerTable[UnknownPolicy] = None,
    default_row: PerTable[Any] = None,
    expected_keys: PerTable[int] = None,
    key_type: PerTable[KeyType] = None,
    short_updates: bool = False,
) -> int:
    """Add a full version with these tables, and return its number.

    A table is `[n, dim]` rows, or for a keyed table a tuple of `[n]` keys and their rows, as NumPy
    arrays, torch tensors, lists or a dataframe's columns. Each option means what it does in a
    config, and is one value for all the tables that it applies to, or a dict by table. Only
    `pooling` is required. With `short_updates`, the row updates that follow leave their unchanged
    tables out of the manifest, and release 0.1.0 cannot read them.
    The version is durable on return, or refused whole.
    """
    if not isinstance(tables, Mapping):
        raise InvalidModel("tables is a dict from names to rows, or to pairs of (keys, rows)")
    keys = {name: GivenKeys(name, each[0]) for name, each in tables.items() if _is_pair(each)}
    rows = {name: _matrix(name, each[1] if name in keys else each) for name, each in tables.items()}
    options = {
        "pooling": pooling,
        "feature_names": feature_names,
        "is_weighted": is_weighted,
        "dtype": dtype,
        "sharding": sharding,
        "ids_per_bag": ids_per_bag,
        "ids": ids,
        "unknown": unknown,
        "default_row": default_row,
        "expected_keys": expected_keys,
        "key_type": key_type,
    }
    schema = Schema(tables_for(rows, keys, options))

    def packed(table: Table) -> Iterator[NDArray[np.uint8]]:
        own = rows[table.name]
        name_row = keys[table.name].name if table.keyed else "row {}".format
        for start, stop in chunk_ranges(table, len(own)):
            chunk = given_rows(table.name, own[start:stop])
            yield pack_rows(
                chunk, table.dtype, table=table.name, first_row=start, name_row=name_row
            )

    def with_keys(table: Table) -> Iterator[Chunk]:
        own = keys[table.name].values
        for (start, stop), chunk in zip(chunk_ranges(table, len(own)), packed(table), strict=True):
            yield mix(own[start:stop]), chunk

    keyed = {
        t.name: KeySorter(t.name, len(rows[t.name]), t.row_bytes, partial(with_keys, t))
        for t in schema.tables
        if t.keyed
    }
    try:
        directory = ModelDirectory(model_dir)
        return directory.publish(schema, packed, keyed=keyed, short_updates=short_updates).version
    except DuplicateKey as error:
        raise keys[error.table].repeated(error.key) from None


def _is_pair(given: Any) -> bool:
    """A tuple of two always is. A list of two may also be a plain table's two rows."""
    if not isinstance(given, tuple | list) or len(given) != 2:
        return False
    if isinstance(given, tuple):
        return True
    if isinstance(rows := given[1], tuple | list):
        return not rows or isinstance(rows[0], tuple | list) or getattr(rows[0], "ndim", 0) > 0
    return len(getattr(rows, "shape", ())) > 1


def _matrix(name: str, given: Any) -> Any:
    """A dense tensor stays as it is, and is copied from its device a chunk at a time."""
    is_dense = str(getattr(given, "layout", "")) == "torch.strided" and not given.is_nested
    rows = given if is_dense else given_rows(name, given)
    if rows.ndim != 2:
        advice = (
            "for a keyed table that starts empty, give rows of shape (0, dim)"
            if 0 in rows.shape
            else "reshape them to (n, dim), as with reshape(-1, 1) if each row is one value"
        )
        raise InvalidModel(
            f"the rows of table {name!r} have shape {list(rows.shape)}, but need two dimensions; "
            + advice
        )
    return rows
