"""What a keyed table records beside its shape: the type of its keys, and its unknown keys' fate."""

import math
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from shardbag.base.jagged import Integers
from shardbag.model.keys import MixedKeys, unmix

KeyType = Literal["int64", "string"]
UnknownPolicy = Literal["error", "zeros", "skip", "default"]


@dataclass(frozen=True)
class Keyed:
    """The settings of a table with `ids: keyed`. They outlast updates and compactions."""

    key_type: KeyType = "int64"
    unknown: UnknownPolicy = "error"
    default_rows: tuple[tuple[float, ...], ...] = ()
    """For `unknown: default`. One, or for a ZCH table that was sharded, one for each rank."""
    input_hash_size: int = 0
    """With several default rows: TorchRec's setting, which decides an id's rank."""
    is_size_stated: bool = False
    """Whether the table's `num_embeddings` is its owner's `expected_keys`, and not a count."""

    @classmethod
    def of_sharded_zch(cls, last_rows: NDArray[Any], input_hash_size: int) -> "Keyed":
        """`last_rows` has each rank's last row. Such a table has no more keys than rows."""
        default_rows = tuple(map(tuple, last_rows.astype(float).tolist()))
        return cls("int64", "default", default_rows, input_hash_size, is_size_stated=True)

    def problem(self, dim: int) -> str | None:
        for name, kind in {"key_type": KeyType, "unknown": UnknownPolicy}.items():
            if (value := getattr(self, name)) not in get_args(kind):
                return f"{name} is {value!r:.80}; this release knows {', '.join(get_args(kind))}"
        if self.unknown == "default" and not self.default_rows:
            return "with unknown: default, it needs a default_row"
        if self.unknown != "default" and self.default_rows:
            return f"its default_row is used only with unknown: default, not {self.unknown}"
        for row in self.default_rows:
            if len(row) != dim:
                return f"its default_row has {len(row)} values, but its rows have {dim}"
            if not all(map(math.isfinite, row)):
                return "its default_row holds a NaN or an infinity"
        if not 0 <= self.input_hash_size < 2**63:
            return f"input_hash_size is {self.input_hash_size}; it must be 0 to 2^63 - 1"
        return None

    def fallback_rows(self, dim: int) -> NDArray[np.float64]:
        """What is pooled in place of unknown keys. Where they must not count, that is zeros."""
        return np.array(self.default_rows or [[0.0] * dim], np.float64)

    def fallback_of(self, keys: MixedKeys) -> NDArray[np.int64] | int:
        """Which of `fallback_rows` each of these keys gets."""
        ranks = len(self.default_rows)
        return rank_of(unmix(keys), self.input_hash_size, ranks) if ranks > 1 else 0


def rank_of(ids: Integers, input_hash_size: int, ranks: int) -> NDArray[np.int64]:
    """Where TorchRec sends the ids of a sharded ZCH table: in blocks, and past those, in turns."""
    unsigned, block = ids.astype(np.int64).view(np.uint64), -(-input_hash_size // ranks)
    in_blocks = unsigned // np.uint64(max(block, 1))
    in_turns = unsigned % np.uint64(ranks)
    return np.where(unsigned < np.uint64(block * ranks), in_blocks, in_turns).view(np.int64)
