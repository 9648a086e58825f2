"""Finds the position weights that a model applies to its features."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache

import numpy as np

from shardbag.base.errors import InvalidModel
from shardbag.checkpoints.matching import TensorCatalog, owners
from shardbag.checkpoints.tensors import FLOAT_LAYOUTS, Tensor
from shardbag.model.schema import Table

# FeatureProcessedEmbeddingBagCollection's attribute, and that of its quantized form.
_PROCESSORS = ("_feature_processors.", "feature_processor.")
# As a PositionWeightedModuleCollection names them, and a dict of PositionWeightedModules.
_WEIGHTS = re.compile(r"(?<![^.])(?:position_weights\.([^.]+)|([^.]+)\.position_weight)\Z")


class PositionWeights:
    """The position weights in a checkpoint. Each collection's are gathered only once."""

    def __init__(self, catalog: TensorCatalog) -> None:
        self.catalog = catalog
        self._gathered = cache(self._gather)

    def around(self, table: Tensor) -> Mapping[str, Tensor]:
        """By feature, those of the collection that the table is in."""
        weights, other = self._gathered(_processors(table))
        if other:
            raise InvalidModel(
                f"{table.name!r} is behind a feature processor that is not plain position weights "
                f"({other.name!r}), which cannot be served"
            )
        return weights

    def _gather(self, prefixes: tuple[str, ...]) -> tuple[dict[str, Tensor], Tensor | None]:
        """The weights, and the first tensor that is something else."""
        weights: dict[str, Tensor] = {}
        for tensor in self.catalog.names.starting_with(*prefixes):
            if (feature := _feature(tensor)) is None or feature in weights:
                return weights, tensor
            weights[feature] = tensor
        return weights, None


def read_weights(tensor: Tensor) -> tuple[float, ...]:
    with np.errstate(over="ignore"):
        weights = tensor.vector(FLOAT_LAYOUTS).astype(np.float32)
    if not np.isfinite(weights).all():
        raise InvalidModel(f"{tensor.name!r} holds a NaN or an infinity")
    return tuple(weights.tolist())


def refuse_dropped_weights(
    served: Sequence[tuple[Table, Tensor]], weights: PositionWeights
) -> None:
    """Without its weights, a feature would give plausible wrong scores."""
    tensors, names = weights.catalog.tensors, weights.catalog.names
    found = {tensor.name: feature for tensor in tensors if (feature := _feature(tensor))}
    if not found:
        return
    applied = set()
    for table, rows in served:
        around = weights.around(rows)
        applied |= {around[name].name for name in table.feature_names if name in around}

    def in_processors(tables: Iterable[Tensor]) -> set[str]:
        prefixes = {prefix for table in tables for prefix in _processors(table)}
        return {tensor.name for tensor in names.starting_with(*prefixes)}

    dropped = in_processors(rows for _, rows in served) - applied
    wrapped = in_processors(tensors)
    sent = {name for table, _ in served if table.is_weighted for name in table.feature_names}
    for name, feature in found.items():
        if name in dropped:
            raise InvalidModel(
                f"the checkpoint has position weights for the feature {feature!r} ({name!r}), "
                "but no table of their collection serves it; list it in 'feature_names' in a config"
            )
        if name not in wrapped and feature not in sent:
            raise InvalidModel(
                f"the checkpoint has position weights for the feature {feature!r} ({name!r}) "
                "outside any FeatureProcessedEmbeddingBagCollection, so callers must apply them; "
                "list the feature under a table with 'is_weighted: true' in a config"
            )


def _processors(table: Tensor) -> tuple[str, ...]:
    return tuple(owner + name for owner in owners(table) for name in _PROCESSORS)


def _feature(tensor: Tensor) -> str | None:
    match = _WEIGHTS.search(tensor.name) if len(tensor.shape) == 1 else None
    return match and (match[1] or match[2])
