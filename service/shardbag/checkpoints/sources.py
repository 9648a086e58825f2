"""What a config and a checkpoint say together: each table, its rows, and how ids reach them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from shardbag.base.errors import InvalidModel, error_prefix
from shardbag.checkpoints.config import Config, TableConfig
from shardbag.checkpoints.keys import ColumnKeys, SourceKeys, ZchKeys
from shardbag.checkpoints.matching import (
    TensorCatalog,
    check_shape,
    find_keys,
    find_tensor,
    is_quantized,
)
from shardbag.checkpoints.positions import PositionWeights, read_weights, refuse_dropped_weights
from shardbag.checkpoints.quantized import RecordedLayouts, dequantized
from shardbag.checkpoints.tensors import Tensor
from shardbag.checkpoints.zch import map_prefix, read_id_map, refuse_stray_maps, sharded_keys
from shardbag.model.id_map import IdMap
from shardbag.model.keyed import Keyed, UnknownPolicy
from shardbag.model.schema import Dtype, Pooling, Table


@dataclass(frozen=True)
class Source:
    """A table to serve, with the tensor that holds its rows."""

    table: Table
    rows: Tensor
    id_map: IdMap | None
    tensor_names: tuple[str, ...]
    """Every tensor that is part of the table."""
    keys: SourceKeys | None = None


class Defaults(NamedTuple):
    """The settings of the tables that do not state their own."""

    pooling: Pooling | None = None
    dtype: Dtype | None = None
    unknown: UnknownPolicy | None = None
    input_hash_size: int | None = None


def find_sources(config: Config, tensors: Sequence[Tensor], defaults: Defaults) -> list[Source]:
    """One for each of the config's tables. Refuses whatever would not be served exactly."""
    refuse_stray_maps(tensors)
    for tensor in tensors:
        if tensor.name.endswith("_itp_address_lookup"):
            raise InvalidModel(
                f"the checkpoint uses in-training pruning (it holds {tensor.name!r}), which is "
                "not served: its rows alone give wrong scores"
            )
    catalog = TensorCatalog(tensors)
    positions, layouts = PositionWeights(catalog), RecordedLayouts(catalog)
    sources = [
        _source(config, entry, defaults, catalog, positions, layouts) for entry in config.tables
    ]
    refuse_dropped_weights([(source.table, source.rows) for source in sources], positions)
    return sources


def _source(
    config: Config,
    entry: TableConfig,
    defaults: Defaults,
    catalog: TensorCatalog,
    positions: PositionWeights,
    layouts: RecordedLayouts,
) -> Source:
    rows = find_tensor(entry, catalog)
    if f"{rows.name}_id" in catalog.by_name:
        raise InvalidModel(
            f"table {entry.name!r}: {rows.name!r} is a virtual table, whose rows are not in the "
            "order of their ids; it cannot be served"
        )
    if is_quantized(rows):
        rows = dequantized(entry, rows, layouts)
    elif entry.checkpoint_dtype:
        raise InvalidModel(
            f"table {entry.name!r}: 'checkpoint_dtype' is for a quantized table, and "
            f"{rows.name!r} is {rows.dtype}; 'dtype' says how to store it"
        )
    check_shape(entry, rows)
    kept = rows.packed.dtype if rows.packed else "fp16" if rows.dtype == "float16" else "fp32"
    weights = positions.around(rows)
    if weights:
        # TorchRec calls such a collection weighted, but the weights are its own, not the caller's.
        entry = entry.model_copy(update={"is_weighted": False})
    column = find_keys(entry, rows, catalog)
    keys = None if column is None else ColumnKeys(column)
    keyed = entry.keyed(keys.key_type, defaults.unknown) if keys else None
    prefix = map_prefix(rows, catalog)
    if entry.ids == "keyed" and not keys:
        if not prefix:
            raise InvalidModel(f"table {entry.name!r}: say which tensor has its keys, with 'keys'")
        entry = entry.model_copy(update={"ids": "exact"})
    shape = rows.shape[0], rows.shape[1] or entry.embedding_dim or 0
    table = config.table(entry, shape, defaults.pooling, defaults.dtype or kept, keyed)

    own = {name: weights[name] for name in table.feature_names if name in weights}
    if own:
        by_feature = (read_weights(own[n]) if n in own else () for n in table.feature_names)
        table = replace(table, position_weights=tuple(by_feature))
    starts = filter(None, [f"{rows.name}_q", prefix])
    parts = [rows, column, *own.values(), *catalog.names.starting_with(*starts)]
    source = Source(table, rows, None, tuple(part.name for part in parts if part), keys)
    size = defaults.input_hash_size if entry.input_hash_size is None else entry.input_hash_size
    with error_prefix(f"table {table.name!r}:"):
        if prefix:
            return _with_id_map(source, *read_id_map(prefix, shape[0], catalog), size)
        if table.id_policy.has_id_map:
            raise InvalidModel("the config says 'ids: zch', but the checkpoint has no map for it")
    return source


def _with_id_map(source: Source, id_map: IdMap, cuts: list[int], hash_size: int | None) -> Source:
    """A ZCH table or, if it was sharded, a keyed one with a default row for each rank."""
    table = source.table
    if table.id_policy.mapped_by == "router" or table.keyed:
        raise InvalidModel(f"its ZCH map takes any id, so it cannot have 'ids: {table.ids}'")
    if len(cuts) == 2:
        return replace(source, table=replace(table, ids="zch"), id_map=id_map)
    keys, read = ZchKeys(sharded_keys(id_map, cuts, hash_size)), source.rows.open()
    last_rows = np.concatenate([read(stop - 1, stop) for stop in cuts[1:]])
    keyed = Keyed.of_sharded_zch(last_rows, hash_size or 0)
    return replace(source, table=replace(table, ids="keyed", keyed=keyed), keys=keys)
