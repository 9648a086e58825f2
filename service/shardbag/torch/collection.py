"""What one embedding module computes, as tables, or why that cannot be served exactly.

TorchRec's classes are recognised by name, so that it is never imported for a model without it.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from shardbag.base.errors import InvalidModel, error_prefix
from shardbag.base.names import first_repeated
from shardbag.model.schema import Table
from shardbag.torch.overrides import check_methods, check_weight, plain_part
from shardbag.torch.quantized import QuantizedRows, quantized_rows


@dataclass(frozen=True)
class Collection:
    """A module's tables, under the names that it gives them. A plain module has one table."""

    path: str
    module: Any
    tables: tuple[Table, ...]
    holder: Any
    """The module that has the rows: `module`, or one that it wraps."""
    is_pooled: bool
    zch: dict[str, Any] = field(default_factory=dict)
    """The managed-collision module of each ZCH table."""
    quantized: dict[str, QuantizedRows] = field(default_factory=dict)
    """The rows of each table of a quantized collection."""
    subclass: Any = None
    """A module whose own `forward` does more than the lookup. `module` is then its plain part."""

    @property
    def is_plain(self) -> bool:
        return isinstance(self.module, nn.Embedding | nn.EmbeddingBag)

    @property
    def padding_idx(self) -> int | None:
        return self.module.padding_idx if self.is_plain else None

    def weights(self) -> dict[str, Any]:
        """Each table's tensor. Only the state dict shows a sharded one, and flushes its caches.

        A quantized collection has none: its rows are in `quantized`.
        """
        if self.quantized:
            return {}
        if self.is_plain:
            return {self.tables[0].name: self.holder.weight}
        group = "embedding_bags" if self.is_pooled else "embeddings"
        if not is_sharded(self.holder):
            return {name: inner.weight for name, inner in getattr(self.holder, group).items()}
        state = self.holder.state_dict()
        return {table.name: state[f"{group}.{table.name}.weight"] for table in self.tables}

    def tensors(self) -> list[Tensor]:
        """All that the module keeps in memory."""
        packed = [rows.packed for rows in self.quantized.values()]
        return packed or [*self.module.parameters(), *self.module.buffers()]


def describe(path: str, module: nn.Module) -> Collection | None:
    """None for a module that is not an embedding module, though it may contain some."""
    with refusing(path, module):
        for name, kind in lineage(module).items():
            if name in _EXTENSIBLE and type(module).forward is not kind.forward:
                return replace(_READERS[name](path, plain_part(module, kind)), subclass=module)
        return _describe(path, module)


@contextmanager
def refusing(path: str, module: nn.Module) -> Iterator[None]:
    """Gives a refusal the module's name, and the way around it."""
    try:
        yield
    except InvalidModel as error:
        advice = f". To keep it in the model, pass exclude=[{path!r}]" if path else ""
        raise InvalidModel(
            f"cannot serve {label(path, module)}: {error}{advice}"
        ) from error.__cause__


def label(path: str, module: nn.Module) -> str:
    return f"{path!r} ({type(module).__name__})" if path else f"this {type(module).__name__}"


def is_sharded(module: nn.Module) -> bool:
    return "torchrec.distributed.types.ShardedModule" in lineage(module)


def lineage(module: object) -> dict[str, Any]:
    """A module's classes by their full names, the most derived first."""
    return {f"{kind.__module__}.{kind.__name__}": kind for kind in type(module).__mro__}


def _describe(path: str, module: nn.Module) -> Collection | None:
    for name, kind in lineage(module).items():
        if read := _READERS.get(name):
            check_methods(module, kind)
            return read(path, module)
        if name.startswith(_UNSERVED):
            raise InvalidModel(
                "its rows alone do not give its results; what can be served is TorchRec's "
                "collections (plain, position-weighted, ZCH or quantized), nn.EmbeddingBag and "
                "nn.Embedding"
            )
    return None


def _plain(path: str, module: Any) -> Collection:
    _check_options(module)
    name, is_pooled = path or "embedding", isinstance(module, nn.EmbeddingBag)
    pooling = module.mode if is_pooled else "none"
    table = Table(name, module.num_embeddings, module.embedding_dim, (name,), pooling)  # type: ignore[arg-type]
    return Collection(path, module, (table,), module, is_pooled)


def _check_options(module: Any) -> None:
    if module.max_norm is not None:
        raise InvalidModel("max_norm rescales rows as they are read")
    check_weight(module)
    if isinstance(module, nn.EmbeddingBag) and module.mode == "max":
        raise InvalidModel("mode='max' is not served; sum and mean are")


def _bags(path: str, module: Any) -> Collection:
    tables = tuple(
        _table(config, config.pooling.value.lower(), module._is_weighted)
        for config in module._embedding_bag_configs
    )
    return _torchrec(path, module, tables, is_pooled=True)


def _sequences(path: str, module: Any) -> Collection:
    tables = tuple(_table(config, "none", False) for config in module._embedding_configs)
    return _torchrec(path, module, tables, is_pooled=False)


def _torchrec(path: str, module: Any, tables: tuple[Table, ...], is_pooled: bool) -> Collection:
    if not is_sharded(module):
        inner = module.embedding_bags if is_pooled else module.embeddings
        # TorchRec pairs modules with features by position, whatever their names.
        if list(inner) != (names := [table.name for table in tables]):
            raise InvalidModel(f"it has modules for {list(inner)}, but configs for {names}")
        for table, features in zip(tables, module._feature_names, strict=True):
            with error_prefix(f"in table {table.name!r},"):
                _check_against_config(inner[table.name], table, tuple(features))
    return Collection(path, module, tables, module, is_pooled)


def _check_against_config(inner: Any, table: Table, features: tuple[str, ...]) -> None:
    if (found := _describe(table.name, inner)) is None or not found.is_plain:
        raise InvalidModel(f"the module differs from its config: it is a {type(inner).__name__}")
    for fact, actual, configured in (
        ("pooling", found.tables[0].pooling, table.pooling),
        ("shape", tuple(inner.weight.shape), (table.num_embeddings, table.embedding_dim)),
        ("features", features, table.feature_names),
        ("padding_idx", inner.padding_idx if found.is_pooled else None, None),
        ("include_last_offset", getattr(inner, "include_last_offset", True), True),
    ):
        if actual != configured:
            raise InvalidModel(
                f"the module differs from its config: it has {fact} = {actual}, not {configured}"
            )


def _table(config: Any, pooling: Any, is_weighted: bool) -> Table:
    for option in ("use_virtual_table", "num_embeddings_post_pruning"):
        if getattr(config, option, None):
            raise InvalidModel(f"table {config.name!r} sets {option}, so its ids are not its rows")
    shape = config.num_embeddings, config.embedding_dim
    return Table(config.name, *shape, tuple(config.feature_names), pooling, is_weighted)


def _quantized(path: str, module: Any) -> Collection:
    is_pooled = hasattr(module, "embedding_bags")
    # It groups its tables by kernel, and gives its outputs in that order.
    configs = [config for group in module._key_to_tables.values() for config in group]
    tables = [
        _table(config, config.pooling.value.lower(), module._is_weighted)
        if is_pooled
        else _table(config, "none", False)
        for config in configs
    ]
    rows = quantized_rows(module)
    stored = tuple(replace(table, dtype=rows[table.name].layout.dtype) for table in tables)
    return Collection(path, module, stored, module, is_pooled, quantized=rows)


def _wrapped(path: str, module: Any, inner: nn.Module) -> Collection:
    with error_prefix(f"in its {type(inner).__name__},"):
        collection = _describe(path, inner)
    if collection is None:
        raise InvalidModel(f"it wraps a {type(inner).__name__}, which is no embedding collection")
    if collection.quantized:
        raise InvalidModel("it wraps a quantized collection, which is served only on its own")
    return replace(collection, module=module)


def _position_weighted(path: str, module: Any) -> Collection:
    collection = _wrapped(path, module, module._embedding_bag_collection)
    processors = module._feature_processors
    if isinstance(processors, nn.ModuleDict):
        for processor in processors.values():
            _require(processor, "PositionWeightedModule")
        weights: dict[str, Any] = {key: each.position_weight for key, each in processors.items()}
    else:
        _require(processors, "PositionWeightedModuleCollection")
        weights = processors.position_weights_dict
    tables = tuple(
        replace(
            table,
            is_weighted=False,
            position_weights=tuple(_numbers(weights.get(key)) for key in table.feature_names),
        )
        for table in collection.tables
    )
    return replace(collection, tables=tables)


def _numbers(weights: Tensor | None) -> tuple[float, ...]:
    if weights is None:
        return ()
    return (math.nan,) * len(weights) if weights.is_meta else tuple(weights.tolist())


def _zch(path: str, module: Any) -> Collection:
    collection = _wrapped(path, module, module._embedding_module)
    if twice := first_repeated(key for table in collection.tables for key in table.feature_names):
        raise InvalidModel(f"feature {twice!r} has two ZCH tables, whose maps TorchRec mixes up")
    maps = module._managed_collision_collection
    if (kind := lineage(maps).get(f"{_LOCAL}mc_modules.ManagedCollisionCollection")) is None:
        raise InvalidModel(f"its maps are in a {type(maps).__name__}, which is not TorchRec's")
    with error_prefix(f"in its {type(maps).__name__},"):
        check_methods(maps, kind)
    # TorchRec pairs tables with maps by position, whatever their names.
    remappers = maps._managed_collision_modules.values()
    zch = {table.name: each for table, each in zip(collection.tables, remappers, strict=False)}
    collection = _with_maps(
        collection, {table.name: zch[table.name] for table in collection.tables}
    )
    for table in collection.tables:
        remapper = zch[table.name]
        if remapper._output_global_offset or remapper._zch_size != table.num_embeddings:
            raise InvalidModel(f"the ZCH map of table {table.name!r} does not span its rows")
    return collection


def _sharded_zch(path: str, module: Any) -> Collection:
    """Each rank has the part of each map that gives its own rows."""
    collection = _wrapped(path, module, module._embedding_module)
    remappers = module._managed_collision_collection._managed_collision_modules
    return _with_maps(
        collection, {table.name: remappers[table.name] for table in collection.tables}
    )


def _with_maps(collection: Collection, zch: dict[str, Any]) -> Collection:
    for name, remapper in zch.items():
        _require(remapper, "MCHManagedCollisionModule")
        if remapper._input_hash_func is not None:
            raise InvalidModel(f"table {name!r} has an input_hash_func, which is Python code")
    tables = tuple(replace(table, ids="zch") for table in collection.tables)
    return replace(collection, tables=tables, zch=zch)


def _require(module: nn.Module, name: str) -> None:
    kind = type(module)
    if kind.__name__ != name or not kind.__module__.startswith("torchrec.modules."):
        raise InvalidModel(f"it uses a {kind.__name__}, and only TorchRec's {name} is served")
    with error_prefix(f"in its {name},"):
        check_methods(module, kind)


_LOCAL, _SHARDED = "torchrec.modules.", "torchrec.distributed."

# A subclass of one of these may have a `forward` of its own, around the plain lookup.
_EXTENSIBLE: dict[str, Callable[[str, Any], Collection]] = {
    "torch.nn.modules.sparse.Embedding": _plain,
    "torch.nn.modules.sparse.EmbeddingBag": _plain,
    f"{_LOCAL}embedding_modules.EmbeddingBagCollection": _bags,
    f"{_LOCAL}embedding_modules.EmbeddingCollection": _sequences,
}

_READERS = _EXTENSIBLE | {
    "torchrec.quant.embedding_modules.EmbeddingBagCollection": _quantized,
    "torchrec.quant.embedding_modules.EmbeddingCollection": _quantized,
    f"{_LOCAL}fp_embedding_modules.FeatureProcessedEmbeddingBagCollection": _position_weighted,
    f"{_LOCAL}mc_embedding_modules.BaseManagedCollisionEmbeddingCollection": _zch,
    f"{_SHARDED}embeddingbag.ShardedEmbeddingBagCollection": _bags,
    f"{_SHARDED}embedding.ShardedEmbeddingCollection": _sequences,
    f"{_SHARDED}fp_embeddingbag.ShardedFeatureProcessedEmbeddingBagCollection": _position_weighted,
    f"{_SHARDED}mc_embedding_modules.BaseShardedManagedCollisionEmbeddingCollection": _sharded_zch,
}

# These hold tables too. Passing over them would export half a model and call it whole.
_UNSERVED = (
    f"{_LOCAL}embedding_modules.EmbeddingBagCollectionInterface",
    f"{_LOCAL}embedding_modules.EmbeddingCollectionInterface",
    f"{_LOCAL}itep_embedding_modules.",
    f"{_LOCAL}pec_embedding_modules.",
    f"{_SHARDED}embedding_types.ShardedEmbeddingModule",
    f"{_SHARDED}quant_state.ShardedQuantEmbeddingModuleState",
    "fbgemm_gpu.split_table_batched_embeddings_ops",
    "torch.ao.nn.quantized.modules.embedding_ops.",
)
