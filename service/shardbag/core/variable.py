"""Variable batches: keys with their own number of bags, which inverse indices spread out."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import numpy as np

from shardbag.core.errors import InvalidRequest
from shardbag.core.jagged import Integers, as_unsigned
from shardbag.core.numbers import as_integers
from shardbag.core.pooled import Pooled

InverseIndices = dict[str, Integers]
"""For some keys: which of the key's bags each sample has."""


def as_inverse_indices(given: Any, bags_per_key: Mapping[str, int]) -> InverseIndices:
    """A checked copy of a mapping from keys, or of one row for each key."""
    if not isinstance(given, Mapping):
        has_rows = isinstance(given, list | tuple) or getattr(given, "ndim", None) == 2
        rows = list(given) if has_rows else []
        if len(rows) != len(bags_per_key):
            raise InvalidRequest(
                f"inverse_indices must map features to indices, or have {len(bags_per_key)} rows"
            )
        given = dict(zip(bags_per_key, rows, strict=True))
    if not given:
        return {}
    rows = [as_integers(row, f"the inverse indices of {key!r}") for key, row in given.items()]
    for key, row in zip(given, rows, strict=True):
        if key not in bags_per_key:
            raise InvalidRequest(f"there are inverse indices for feature {key!r}, but no ids")
        if len(row) != len(rows[0]):
            raise InvalidRequest(
                f"feature {key!r} has {len(row)} inverse indices, but another has {len(rows[0])}"
            )
    indices = np.array(rows, np.int64)
    limits = np.array([bags_per_key[key] for key in given], np.uint64)
    if (outside := as_unsigned(indices) >= limits[:, None]).any():
        position, sample = np.argwhere(outside)[0]
        raise InvalidRequest(
            f"feature {list(given)[position]!r}: inverse index {indices[position, sample]} "
            f"(sample {sample}) is outside its {limits[position]} bags"
        )
    return dict(zip(given, indices, strict=True))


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
