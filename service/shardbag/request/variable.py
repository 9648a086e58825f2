"""Variable batches: keys with their own number of bags, which inverse indices spread out."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import numpy as np

from shardbag.base.errors import InvalidRequest
from shardbag.base.jagged import Integers, as_unsigned
from shardbag.base.numbers import as_integers, flat_rows
from shardbag.request.pooled import Pooled

InverseIndices = dict[str, Integers]
"""For some keys: which of the key's bags each sample has."""


def as_inverse_indices(given: Any, bags_per_key: Mapping[str, int]) -> InverseIndices:
    """A checked copy of a mapping from keys, or of one row for each key."""
    keys = list(given if isinstance(given, Mapping) else bags_per_key)
    for key in keys:
        if key not in bags_per_key:
            raise InvalidRequest(f"there are inverse indices for feature {key!r}, but no ids")
    indices = _as_matrix(list(given.values()) if isinstance(given, Mapping) else given, keys)
    limits = np.array([bags_per_key[key] for key in keys], np.uint64)
    if indices.size and (as_unsigned(indices).max(axis=1) >= limits).any():
        position, sample = np.argwhere(as_unsigned(indices) >= limits[:, None])[0]
        raise InvalidRequest(
            f"feature {keys[position]!r}: inverse index {indices[position, sample]} "
            f"(sample {sample}) is outside its {limits[position]} bags"
        )
    return dict(zip(keys, indices, strict=True))


def _as_matrix(given: Any, keys: list[str]) -> Integers:
    is_array = getattr(given, "ndim", None) == 2
    if not (is_array or isinstance(given, list | tuple)) or len(given) != len(keys):
        raise InvalidRequest(
            f"inverse_indices must map features to indices, or have {len(keys)} rows"
        )
    if is_array:
        flat = as_integers(flat_rows(given, "inverse_indices"), "inverse_indices")
        return flat.astype(np.int64).reshape(tuple(given.shape))
    rows = [
        as_integers(row, f"the inverse indices of {key!r}")
        for key, row in zip(keys, given, strict=True)
    ]
    for key, row in zip(keys, rows, strict=True):
        if len(row) != len(rows[0]):
            raise InvalidRequest(
                f"feature {key!r} has {len(row)} inverse indices, but another has {len(rows[0])}"
            )
    return np.array(rows, np.int64)


def expand(pooled: Pooled, inverse: InverseIndices, batch_size: int) -> None:
    """Give each sample its row of each pooled output. As in TorchRec, sequences stay as sent."""
    columns = list(accumulate(pooled.dims, initial=0))
    values = np.empty((batch_size, columns[-1]), pooled.values.dtype)
    in_order = np.arange(batch_size).tobytes()
    for group in pooled._groups or ():
        start = 0
        for output, feature in zip(group.outputs, group.features, strict=True):
            rows = group.values[:, start : start + pooled.dims[output]]
            start += pooled.dims[output]
            if (indices := inverse.get(feature)) is None:
                if len(rows) != batch_size:
                    raise InvalidRequest(
                        f"feature {feature!r} has {len(rows)} bags for a batch of {batch_size}, "
                        "and no inverse indices"
                    )
            elif len(rows) > 1 and (len(rows) != batch_size or indices.tobytes() != in_order):
                rows = rows[indices]
            values[:, columns[output] : columns[output + 1]] = rows  # One row is broadcast.
    pooled.values, pooled._groups = values, None
