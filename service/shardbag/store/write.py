"""Publishes tables that are already in memory."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import InvalidModel
from shardbag.model.id_map import IdMap
from shardbag.model.schema import Schema, Table
from shardbag.store.directory import ModelDirectory
from shardbag.store.manifest import Manifest
from shardbag.store.packing import chunk_ranges, pack_rows


def write_model(
    path: str | Path,
    schema: Schema,
    rows: Mapping[str, NDArray[Any]],
    id_maps: Mapping[str, IdMap] = {},
) -> Manifest:
    """Add the next version. `rows` has a `[num_embeddings, embedding_dim]` array for each table."""
    for table in schema.tables:
        shape = (table.num_embeddings, table.embedding_dim)
        given = rows[table.name].shape if table.name in rows else "none"
        if given != shape:
            raise InvalidModel(f"table {table.name!r} needs rows of shape {shape}, but got {given}")

    def packed(table: Table) -> Iterator[NDArray[np.uint8]]:
        for start, stop in chunk_ranges(table):
            chunk = rows[table.name][start:stop]
            yield pack_rows(chunk, table.dtype, table=table.name, first_row=start)

    return ModelDirectory(path).publish(schema, packed, id_maps)
