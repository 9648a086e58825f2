"""Finds the position weights that a model applies to its features."""

import re
from collections.abc import Sequence

import numpy as np

from shardbag.base.errors import InvalidModel
from shardbag.checkpoints.matching import owners
from shardbag.checkpoints.tensors import FLOAT_LAYOUTS, Tensor
from shardbag.model.schema import Table

# FeatureProcessedEmbeddingBagCollection's attribute, and that of its quantized form.
_PROCESSORS = ("_feature_processors.", "feature_processor.")
# As a PositionWeightedModuleCollection names them, and a dict of PositionWeightedModules.
_WEIGHTS = re.compile(r"(?<![^.])(?:position_weights\.([^.]+)|([^.]+)\.position_weight)\Z")


def weights_around(table: Tensor, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    """By feature, the position weights of the collection that the table is in."""
    prefixes = tuple(owner + name for owner in owners(table) for name in _PROCESSORS)
    weights = {}
    for tensor in tensors:
        if not tensor.name.startswith(prefixes):
            continue
        if (feature := _feature(tensor)) is None or feature in weights:
            raise InvalidModel(
                f"{table.name!r} is behind a feature processor that is not plain position weights "
                f"({tensor.name!r}), which cannot be served"
            )
        weights[feature] = tensor
    return weights


def read_weights(tensor: Tensor) -> tuple[float, ...]:
    with np.errstate(over="ignore"):
        weights = tensor.vector(FLOAT_LAYOUTS).astype(np.float32)
    if not np.isfinite(weights).all():
        raise InvalidModel(f"{tensor.name!r} holds a NaN or an infinity")
    return tuple(weights.tolist())


def refuse_dropped_weights(
    served: Sequence[tuple[Table, Tensor]], tensors: Sequence[Tensor]
) -> None:
    """Without its weights, a feature would give plausible wrong scores."""
    found = {tensor.name: feature for tensor in tensors if (feature := _feature(tensor))}
    if not found:
        return
    applied, wanted = set(), set()
    for table, rows in served:
        around = weights_around(rows, tensors)
        wanted |= {tensor.name for tensor in around.values()}
        applied |= {around[name].name for name in table.feature_names if name in around}
    wrapped = tuple(owner + name for t in tensors for owner in owners(t) for name in _PROCESSORS)
    sent = {name for table, _ in served if table.is_weighted for name in table.feature_names}
    for name, feature in found.items():
        if name in wanted - applied:
            raise InvalidModel(
                f"the checkpoint has position weights for the feature {feature!r} ({name!r}), "
                "but no table of their collection serves it; list it in 'feature_names' in a config"
            )
        if not name.startswith(wrapped) and feature not in sent:
            raise InvalidModel(
                f"the checkpoint has position weights for the feature {feature!r} ({name!r}) "
                "outside any FeatureProcessedEmbeddingBagCollection, so callers must apply them; "
                "list the feature under a table with 'is_weighted: true' in a config"
            )


def _feature(tensor: Tensor) -> str | None:
    match = _WEIGHTS.search(tensor.name) if len(tensor.shape) == 1 else None
    return match and (match[1] or match[2])
