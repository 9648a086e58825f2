"""`JaggedBatch`: TorchRec's KeyedJaggedTensor, in NumPy."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardbag.core.errors import InvalidRequest
from shardbag.core.jagged import Integers, are_lengths_of, offsets_of
from shardbag.core.numbers import as_count, as_integers, as_weights
from shardbag.core.schema import first_repeated


class JaggedBatch:
    """One bag of ids for each key and sample, key-major.

    Keys ["a", "b"], lengths [2, 0, 1, 1] and values [7, 8, 3, 4] hold two samples: "a" has the
    bags [7, 8] and [], and "b" has [3] and [4]. Give `lengths` or `offsets`. `batch_size` is
    needed only when there are no keys. Contiguous int32 and int64 arrays are neither copied nor
    changed.
    """

    __slots__ = ("batch_size", "keys", "lengths", "values", "weights")

    keys: tuple[str, ...]
    values: Integers
    lengths: Integers
    weights: NDArray[np.float32] | None
    batch_size: int

    def __init__(
        self,
        keys: Sequence[str],
        values: ArrayLike,
        lengths: ArrayLike | None = None,
        *,
        offsets: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        batch_size: int | None = None,
    ) -> None:
        self.keys = _as_keys(keys)
        self.values = as_integers(values, "values")
        self.lengths = _as_lengths(lengths, offsets)
        self.weights = None if weights is None else as_weights(weights, "weights")
        if batch_size is not None:
            self.batch_size = as_count(batch_size, "batch_size")
        else:
            self.batch_size = len(self.lengths) // len(self.keys) if self.keys else 0
        self._check()

    @classmethod
    def _unchecked(
        cls,
        keys: tuple[str, ...],
        values: Integers,
        lengths: Integers,
        weights: NDArray[np.float32] | None,
        batch_size: int,
    ) -> Self:
        batch = cls.__new__(cls)
        batch.keys, batch.values, batch.lengths = keys, values, lengths
        batch.weights, batch.batch_size = weights, batch_size
        return batch

    def _check(self) -> None:
        """Refuse sizes that disagree."""
        lengths, count = self.lengths, len(self.values)
        if len(lengths) != len(self.keys) * self.batch_size:
            raise InvalidRequest(
                f"{_named(self.keys)}: {len(lengths)} lengths do not fit {len(self.keys)} keys; "
                f"a batch of {self.batch_size} needs {len(self.keys) * self.batch_size}"
            )
        if not are_lengths_of(lengths, count):
            raise InvalidRequest(self._what_is_wrong_with_lengths())
        if self.weights is not None and len(self.weights) != count:
            raise InvalidRequest(
                f"{_named(self.keys)}: there are {count} ids but {len(self.weights)} weights"
            )

    def _what_is_wrong_with_lengths(self) -> str:
        if len(negative := np.flatnonzero(self.lengths < 0)):
            key, sample = divmod(int(negative[0]), self.batch_size)
            length = self.lengths[negative[0]]
            return f"feature {self.keys[key]!r}: length {length} (sample {sample}) is negative"
        return (
            f"{_named(self.keys)}: the lengths sum to {sum(self.lengths.tolist())}, "
            f"but there are {len(self.values)} ids"
        )

    @property
    def offsets(self) -> NDArray[np.int64]:
        """Where each bag starts in `values`, and where the last one ends."""
        return offsets_of(self.lengths)

    def split(self, segments: Sequence[int]) -> list[Self]:
        """Cut into runs of this many adjacent keys, which share this batch's memory.

        A segment of 0 has no keys, but keeps the batch size, the dtypes and having weights.
        """
        counts = [as_count(segment, "a segment") for segment in segments]
        if sum(counts) != len(self.keys):
            raise InvalidRequest(
                f"segments {counts} cover {sum(counts)} keys, but the batch has {len(self.keys)}"
            )
        offsets, size = self.offsets, self.batch_size
        parts = []
        for first, last in pairwise(accumulate(counts, initial=0)):
            ids = slice(offsets[first * size], offsets[last * size])
            weights = None if self.weights is None else self.weights[ids]
            lengths = self.lengths[first * size : last * size]
            parts.append(
                self._unchecked(self.keys[first:last], self.values[ids], lengths, weights, size)
            )
        return parts

    def __repr__(self) -> str:
        return (
            f"JaggedBatch(keys={list(self.keys)}, batch_size={self.batch_size}, "
            f"ids={len(self.values)}, weighted={self.weights is not None})"
        )


def _as_keys(keys: Any) -> tuple[str, ...]:
    try:
        if not isinstance(keys, str | bytes | set | frozenset):
            return _distinct_names(tuple(keys))
    except TypeError:
        pass
    raise InvalidRequest(f"keys must be a list of feature names, not {keys!r:.80}")


def _distinct_names(keys: tuple[Any, ...]) -> tuple[str, ...]:
    # Few lists of keys are in use at once, so remember the verdict, but not for huge ones.
    return _remembered(keys) if len("".join(keys)) < 16384 else _remembered.__wrapped__(keys)


@lru_cache(maxsize=64)
def _remembered(keys: tuple[str, ...]) -> tuple[str, ...]:
    if (twice := first_repeated(keys)) is not None:
        raise InvalidRequest(f"feature {twice!r} is given twice")
    return tuple(map(str, keys))


def _as_lengths(lengths: ArrayLike | None, offsets: ArrayLike | None) -> Integers:
    if offsets is None:
        if lengths is None:
            raise InvalidRequest("a JaggedBatch needs lengths or offsets")
        return as_integers(lengths, "lengths")
    bounds = as_integers(offsets, "offsets").astype(np.int64)
    if len(bounds) and bounds[0] != 0:
        raise InvalidRequest(f"offsets must start at 0, not at {bounds[0]}")
    steps = np.diff(bounds)
    if lengths is not None and not np.array_equal(as_integers(lengths, "lengths"), steps):
        raise InvalidRequest("lengths and offsets are both given, and they disagree")
    return steps


def _named(keys: tuple[str, ...]) -> str:
    if len(keys) == 1:
        return f"feature {keys[0]!r}"
    shown = [*map(repr, keys[:4]), *(["..."] if len(keys) > 4 else [])]
    return f"features [{', '.join(shown)}]"
