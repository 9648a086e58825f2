"""`Pooled`: the answer to a lookup."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardbag.model.schema import Dtype

Floats = NDArray[np.floating[Any]]
UnknownKeys = dict[str, NDArray[np.int32]]
"""For each output whose table lacks some keys: how many of them each bag has."""


class SequenceOutput(NamedTuple):
    """One row for each id, in the ids' order, and how many of them each sample has."""

    values: Floats
    lengths: NDArray[np.int32]


class Group(NamedTuple):
    """Some pooled outputs that have the same number of bags, side by side."""

    outputs: list[int]
    """Positions in `Pooled.keys`."""
    features: list[str]
    """Needed only in a variable batch."""
    values: NDArray[Any]
    stored: Dtype | None = None
    """If set, `values` has bytes: for each output, a stored row of this dtype."""


class StoredForm(NamedTuple):
    """How to read a sequence whose `values` are still the bytes of stored rows."""

    dtype: Dtype
    dim: int


@dataclass(slots=True, eq=False)
class Pooled:
    """The outputs side by side, like TorchRec's KeyedTensor, and the version that gave them."""

    keys: list[str]
    dims: list[int]
    values: Floats
    """`[batch size, sum(dims)]`."""
    version: int
    missing: list[str]
    """With `allow_partial`, the outputs that are all zeros because a shard is lost."""
    sequences: dict[str, SequenceOutput]
    """The outputs of tables with no pooling. They are not part of `values`."""
    _groups: list[Group] | None = field(default=None, repr=False)
    """The pooled outputs, until they are assembled or expanded into `values` for the caller."""
    _version_uid: str = field(default="", repr=False)
    """Tells apart two versions that had one number. Older routers do not send it."""
    _stored: dict[str, StoredForm] | None = field(default=None, repr=False)
    """The sequences that have yet to be unpacked."""
    _copies_used: bytes = field(default=b"", repr=False)
    """The content ids of the tables whose outputs were left for the holder of the copies."""
    _line_uid: str = field(default="", repr=False)
    _unknown: UnknownKeys | None = field(default=None, repr=False)
    timings: dict[str, Any] | None = field(default=None, repr=False, kw_only=True)
    """Where the lookup's time went, if it asked with `timings=True`."""

    @property
    def unknown(self) -> dict[str, int]:
        """How many of the request's keys were not in their table, for the outputs that had any."""
        counts = {name: int(in_bags.sum()) for name, in_bags in (self._unknown or {}).items()}
        return {name: count for name, count in counts.items() if count}

    def __getitem__(self, key: str) -> Floats:
        """One pooled output: a `[batch size, dim]` view of `values`."""
        if key not in self.keys:
            others = f", and in .sequences {list(self.sequences)}" if self.sequences else ""
            raise KeyError(f"there is no pooled output {key!r}; there are {self.keys}{others}")
        position = self.keys.index(key)
        start = sum(self.dims[:position])
        return self.values[:, start : start + self.dims[position]]

    def __contains__(self, key: object) -> bool:
        return key in self.keys
