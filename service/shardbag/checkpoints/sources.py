"""What a config and a checkpoint say together: each table, its rows, and how ids reach them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from shardbag.base.errors import InvalidModel, error_prefix
from shardbag.checkpoints.config import Config, TableConfig
from shardbag.checkpoints.matching import check_shape, find_tensor, is_quantized
from shardbag.checkpoints.positions import read_weights, refuse_dropped_weights, weights_around
from shardbag.checkpoints.quantized import dequantized
from shardbag.checkpoints.tensors import Tensor
from shardbag.checkpoints.zch import map_prefix, read_id_map, refuse_stray_maps
from shardbag.model.id_map import IdMap
from shardbag.model.schema import Dtype, Pooling, Table


@dataclass(frozen=True)
class Source:
    """A table to serve, with the tensor that holds its rows."""

    table: Table
    rows: Tensor
    id_map: IdMap | None
    tensor_names: tuple[str, ...]
    """Every tensor that is part of the table."""


def find_sources(
    config: Config, tensors: Sequence[Tensor], pooling: Pooling | None, dtype: Dtype | None
) -> list[Source]:
    """One for each of the config's tables. Refuses whatever would not be served exactly."""
    refuse_stray_maps(tensors)
    for tensor in tensors:
        if tensor.name.endswith("_itp_address_lookup"):
            raise InvalidModel(
                f"the checkpoint uses in-training pruning (it holds {tensor.name!r}), which is "
                "not served: its rows alone give wrong scores"
            )
    sources = [_source(config, entry, tensors, pooling, dtype) for entry in config.tables]
    refuse_dropped_weights([(source.table, source.rows) for source in sources], tensors)
    return sources


def _source(
    config: Config,
    entry: TableConfig,
    tensors: Sequence[Tensor],
    pooling: Pooling | None,
    dtype: Dtype | None,
) -> Source:
    rows = find_tensor(entry, tensors)
    if any(tensor.name == f"{rows.name}_id" for tensor in tensors):
        raise InvalidModel(
            f"table {entry.name!r}: {rows.name!r} is a virtual table, whose rows are not in the "
            "order of their ids; it cannot be served"
        )
    if is_quantized(rows):
        rows = dequantized(entry, rows, {tensor.name: tensor for tensor in tensors})
    elif entry.checkpoint_dtype:
        raise InvalidModel(
            f"table {entry.name!r}: 'checkpoint_dtype' is for a quantized table, and "
            f"{rows.name!r} is {rows.dtype}; 'dtype' says how to store it"
        )
    check_shape(entry, rows)
    kept = rows.packed.dtype if rows.packed else "fp16" if rows.dtype == "float16" else "fp32"
    weights = weights_around(rows, tensors)
    if weights:
        # TorchRec calls such a collection weighted, but the weights are its own, not the caller's.
        entry = entry.model_copy(update={"is_weighted": False})
    table = config.table(entry, (rows.shape[0], rows.shape[1]), pooling, dtype or kept)

    own = {name: weights[name] for name in table.feature_names if name in weights}
    if own:
        by_feature = (read_weights(own[n]) if n in own else () for n in table.feature_names)
        table = replace(table, position_weights=tuple(by_feature))
    prefix = map_prefix(rows, tensors)
    id_map = _id_map(table, prefix, tensors)
    starts = (f"{rows.name}_q", prefix) if prefix else f"{rows.name}_q"
    parts = [rows, *own.values(), *(t for t in tensors if t.name.startswith(starts))]
    table = replace(table, ids="zch") if id_map else table
    return Source(table, rows, id_map, tuple(part.name for part in parts))


def _id_map(table: Table, prefix: str | None, tensors: Sequence[Tensor]) -> IdMap | None:
    with error_prefix(f"table {table.name!r}:"):
        if prefix is None:
            if table.id_policy.has_id_map:
                raise InvalidModel(
                    "the config says 'ids: zch', but the checkpoint has no map for it"
                )
            return None
        if table.id_policy.mapped_by == "router":
            raise InvalidModel(f"its ZCH map takes any id, so it cannot have 'ids: {table.ids}'")
        return read_id_map(prefix, table.num_embeddings, tensors)
