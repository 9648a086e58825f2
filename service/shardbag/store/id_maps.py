"""Checks the maps of ZCH tables. A search in a bad one would give another id's row."""

from collections.abc import Mapping

import numpy as np

from shardbag.base.errors import InvalidModel
from shardbag.model.id_map import IdMap
from shardbag.model.schema import Schema, Table


def check_id_maps(schema: Schema, id_maps: Mapping[str, IdMap]) -> None:
    mapped = {table.name: table for table in schema.tables if table.id_policy.has_id_map}
    for name in id_maps:
        if name not in mapped:
            raise InvalidModel(f"there is an id map for {name!r}, which is not a ZCH table")
    for name, table in mapped.items():
        if name not in id_maps:
            raise InvalidModel(f"table {name!r} is a ZCH table, but has no id map")
        check_id_map(table, id_maps[name])


def check_id_map(table: Table, id_map: IdMap) -> None:
    count, subject = table.num_embeddings, f"the id map of table {table.name!r}"
    for array in id_map:
        if array.dtype not in (np.int64, np.int32) or array.shape != (count,):
            raise InvalidModel(
                f"{subject} needs {count} integers, one for each row, "
                f"not {array.dtype} of shape {array.shape}"
            )
    if (id_map.raw_ids[1:] < id_map.raw_ids[:-1]).any():
        raise InvalidModel(f"{subject} is not sorted by raw id")
    for row in int(id_map.rows.min()), int(id_map.rows.max()):
        if not 0 <= row < count:
            raise InvalidModel(f"{subject} points to row {row}, but the table has {count} rows")
