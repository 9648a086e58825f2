"""Synthetic requests, described as facebookresearch/param describes an embedding load."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import InvalidRequest
from shardbag.model.schema import Schema

# Requests are made before the clock starts, and sent in a cycle. The pool is large enough that
# its rows do not stay in a CPU cache, and small enough to make in a fraction of a second.
POOL_VALUES = 2**22
POOL_REQUESTS = 2**14
MAX_REQUEST_VALUES = 2**27


class Feature(NamedTuple):
    """One input of a model. `rows` is the size of the smallest table that it reads."""

    name: str
    rows: int
    ids_per_bag: int
    weighted: bool
    longest_bag: int | None = None
    """For a position-weighted feature, how many weights it has."""
    takes_any_id: bool = False
    """Whether all its tables map raw ids to rows."""
    keys: NDArray[np.int64] | None = None
    """For a keyed table, the key that stands for each of `rows` rows."""


class Arrays(NamedTuple):
    """The contents of one KeyedJaggedTensor."""

    keys: tuple[str, ...]
    values: NDArray[np.int64]
    lengths: NDArray[np.int32]
    weights: NDArray[np.float32] | None


RequestArrays = tuple[Arrays, ...]
"""The unweighted features, then the weighted ones. A kind that the model lacks is left out."""


def features_of(
    schema: Schema, ids_per_bag: Sequence[int] = (), keys: Mapping[str, NDArray[np.int64]] = {}
) -> list[Feature]:
    """The model's features in the order of its tables.

    `ids_per_bag` has one number for all features or one for each. Without it, the hints that
    the model was imported with are used. A position-weighted bag is cut to its weights' length.
    `keys` has some real keys for each feature of a keyed table.
    """
    tables_of = schema.tables_of
    if len(ids_per_bag) == 0:
        hints = (max(table.ids_per_bag for table in tables) for tables in tables_of.values())
        ids_per_bag = [max(1, round(hint)) for hint in hints]
    elif len(ids_per_bag) == 1:
        ids_per_bag = list(ids_per_bag) * len(tables_of)
    elif len(ids_per_bag) != len(tables_of):
        raise InvalidRequest(
            f"the workload has ids per bag for {len(ids_per_bag)} features, "
            f"but the model has {len(tables_of)}"
        )
    features = []
    for (name, tables), ids in zip(tables_of.items(), ids_per_bag, strict=True):
        positions = [len(table.position_weights_of(name)) for table in tables]
        longest = min(filter(None, positions), default=None)
        rows = len(keys[name]) if name in keys else min(table.num_embeddings for table in tables)
        weighted, any_id = schema.takes_weights(name), all(t.id_policy.takes_any_id for t in tables)
        ids = min(ids, longest or ids)
        features.append(Feature(name, rows, ids, weighted, longest, any_id, keys.get(name)))
    return features


def by_weighting(features: Sequence[Feature]) -> list[list[int]]:
    """The positions of the features that travel in each `Arrays` of a request."""
    groups = (
        [at for at, feature in enumerate(features) if feature.weighted == weighted]
        for weighted in (False, True)
    )
    return [group for group in groups if group]


def synthesize(
    features: Sequence[Feature], batch_size: int, alpha: float = 1.0, seed: int = 0
) -> list[RequestArrays]:
    """A pool of requests. The same arguments always give the same pool."""
    if not features:
        raise InvalidRequest("the model has no tables, so there is nothing to look up")
    if not (math.isfinite(alpha) and alpha >= 0):
        raise InvalidRequest(f"alpha must be 0 or more, not {alpha}")
    size = batch_size * sum(feature.ids_per_bag + 1 for feature in features)
    if size > MAX_REQUEST_VALUES:
        raise InvalidRequest(
            f"a request would hold {size:,} ids and lengths, and the most is "
            f"{MAX_REQUEST_VALUES:,}; use a smaller batch or fewer ids per bag"
        )
    count = min(POOL_REQUESTS, max(1, POOL_VALUES // size))
    rng = np.random.default_rng(seed)
    groups = [
        _draw_group([features[at] for at in group], count, batch_size, alpha, rng)
        for group in by_weighting(features)
    ]
    return list(zip(*groups, strict=True))


def _draw_group(
    features: list[Feature], count: int, batch_size: int, alpha: float, rng: np.random.Generator
) -> list[Arrays]:
    keys = tuple(feature.name for feature in features)
    lengths = np.repeat([feature.ids_per_bag for feature in features], batch_size).astype(np.int32)
    drawn = [
        (feature.keys, _draw_ids(feature, count, batch_size, alpha, rng)) for feature in features
    ]
    ids = np.hstack([rows if keys is None else keys[rows] for keys, rows in drawn])
    # Stacking broadcast arrays can give column-major order, and each row is sent as it lies.
    ids = np.ascontiguousarray(ids)
    if not features[0].weighted:
        return [Arrays(keys, values, lengths, None) for values in ids]
    weights = rng.standard_normal(ids.shape, dtype=np.float32)
    return [Arrays(keys, ids[at], lengths, weights[at]) for at in range(count)]


def _draw_ids(
    feature: Feature, count: int, batch_size: int, alpha: float, rng: np.random.Generator
) -> NDArray[np.int64]:
    """One feature's ids for each of `count` requests."""
    shape = (count, batch_size * feature.ids_per_bag)
    if alpha > 1:
        return rng.zipf(alpha, shape) % feature.rows
    if alpha > 0.5:
        return rng.integers(feature.rows, size=shape)
    position = np.arange(shape[1], dtype=np.int64)
    if alpha == 0:
        position %= max(1, feature.ids_per_bag)
    return np.broadcast_to(position % feature.rows, shape)
