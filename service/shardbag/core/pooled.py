"""`Pooled`: the answer to a lookup."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(slots=True, eq=False)
class Pooled:
    """The outputs side by side, like TorchRec's KeyedTensor, and the version that gave them."""

    keys: list[str]
    dims: list[int]
    values: NDArray[np.floating[Any]]
    """`[batch size, sum(dims)]`."""
    version: int
    missing: list[str]
    """With `allow_partial`, the outputs that are all zeros because a shard is lost."""

    def __getitem__(self, key: str) -> NDArray[np.floating[Any]]:
        """One output: a `[batch size, dim]` view of `values`."""
        if key not in self.keys:
            raise KeyError(f"there is no output {key!r}; the outputs are {self.keys}")
        position = self.keys.index(key)
        start = sum(self.dims[:position])
        return self.values[:, start : start + self.dims[position]]

    def __contains__(self, key: object) -> bool:
        return key in self.keys
