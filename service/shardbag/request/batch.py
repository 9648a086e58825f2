"""`JaggedBatch`: TorchRec's KeyedJaggedTensor, in NumPy."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardbag import native
from shardbag.base.errors import InvalidRequest
from shardbag.base.jagged import Integers, offsets_of
from shardbag.base.names import first_repeated
from shardbag.base.numbers import as_count, as_integers, as_weights
from shardbag.request.variable import InverseIndices, as_inverse_indices


class JaggedBatch:
    """One bag of ids for each key and sample, key-major.

    Keys ["a", "b"], lengths [2, 0, 1, 1] and values [7, 8, 3, 4] hold two samples: "a" has the
    bags [7, 8] and [], and "b" has [3] and [4]. Give `lengths` or `offsets`. `batch_size` is
    needed only when there are no keys. Contiguous int32 and int64 arrays are neither copied nor
    changed.

    In a variable batch, `batch_size_per_key` gives each key its own number of bags, and
    `inverse_indices`, by key or as one row for each key, says which of them each sample has.
    """

    __slots__ = (
        *("keys", "values", "lengths", "weights"),
        *("batch_size", "batch_size_per_key", "inverse_indices"),
    )

    keys: tuple[str, ...]
    values: Integers
    lengths: Integers
    weights: NDArray[np.float32] | None
    batch_size: int
    batch_size_per_key: tuple[int, ...] | None
    inverse_indices: InverseIndices | None

    def __init__(
        self,
        keys: Sequence[str],
        values: ArrayLike,
        lengths: ArrayLike | None = None,
        *,
        offsets: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        batch_size: int | None = None,
        batch_size_per_key: Sequence[int] | None = None,
        inverse_indices: Any = None,
    ) -> None:
        self.keys = _as_keys(keys)
        self.values = as_integers(values, "values")
        self.lengths = _as_lengths(lengths, offsets)
        self.weights = None if weights is None else as_weights(weights, "weights")
        self.batch_size_per_key = self.inverse_indices = None
        self.batch_size = len(self.lengths) // len(self.keys) if self.keys else 0
        if batch_size_per_key is not None or inverse_indices is not None:
            self._make_variable(batch_size_per_key, inverse_indices)
        if batch_size is not None:
            self.batch_size = as_count(batch_size, "batch_size")
        self._check()

    def _make_variable(self, batch_size_per_key: Any, inverse_indices: Any) -> None:
        sizes = [self.batch_size] * len(self.keys)
        if batch_size_per_key is not None:
            sizes = as_integers(batch_size_per_key, "batch_size_per_key").tolist()
        if len(sizes) != len(self.keys) or min(sizes, default=0) < 0:
            raise InvalidRequest(
                f"batch_size_per_key needs a count for each of {len(self.keys)} keys, "
                f"not {sizes!r:.80}"
            )
        self.batch_size_per_key, self.batch_size = tuple(sizes), max(sizes, default=0)
        if inverse_indices is not None:
            bags_per_key = dict(zip(self.keys, sizes, strict=True))
            self.inverse_indices = as_inverse_indices(inverse_indices, bags_per_key)
            self.batch_size = next(map(len, self.inverse_indices.values()), self.batch_size)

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
        batch.batch_size_per_key = batch.inverse_indices = None
        return batch

    def _check(self) -> None:
        """Refuse sizes that disagree."""
        lengths, count = self.lengths, len(self.values)
        sizes = self.batch_size_per_key
        needed = len(self.keys) * self.batch_size if sizes is None else sum(sizes)
        if len(lengths) != needed:
            batch = f"a batch of {self.batch_size}" if sizes is None else "batch_size_per_key"
            raise InvalidRequest(
                f"{_named(self.keys)}: {len(lengths)} lengths do not fit {len(self.keys)} keys; "
                f"{batch} needs {needed}"
            )
        if not native.check_bags(self.values, lengths):
            raise InvalidRequest(self._what_is_wrong_with_lengths())
        if self.weights is not None and len(self.weights) != count:
            raise InvalidRequest(
                f"{_named(self.keys)}: there are {count} ids but {len(self.weights)} weights"
            )

    def _what_is_wrong_with_lengths(self) -> str:
        if len(negative := np.flatnonzero(self.lengths < 0)):
            first_bags = self._first_bags()
            key = int(first_bags.searchsorted(negative[0], "right")) - 1
            sample, length = negative[0] - first_bags[key], self.lengths[negative[0]]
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
        first_bags, bounds = self._first_bags(), self._key_bounds()
        parts = []
        for first, last in pairwise(accumulate(counts, initial=0)):
            keys, ids = self.keys[first:last], slice(bounds[first], bounds[last])
            weights = None if self.weights is None else self.weights[ids]
            lengths = self.lengths[first_bags[first] : first_bags[last]]
            part = self._unchecked(keys, self.values[ids], lengths, weights, self.batch_size)
            if self.batch_size_per_key is not None:
                part.batch_size_per_key = self.batch_size_per_key[first:last]
            if (inverse := self.inverse_indices) is not None:
                part.inverse_indices = {key: inverse[key] for key in keys if key in inverse}
            parts.append(part)
        return parts

    def _first_bags(self) -> NDArray[np.int64]:
        """Where each key's bags start in `lengths`, and where the last end."""
        sizes = self.batch_size_per_key or [self.batch_size] * len(self.keys)
        return offsets_of(np.array(sizes, np.int64))

    def _key_bounds(self) -> NDArray[np.int64]:
        """Where each key's ids start in `values`, and where the last end."""
        if self.batch_size and self.batch_size_per_key is None:
            return self.offsets[:: self.batch_size]
        return self.offsets[self._first_bags()]

    def _lengths_of(self, key: int) -> Integers:
        """The lengths of the key at this position, in a batch that is not variable."""
        return self.lengths[key * self.batch_size : (key + 1) * self.batch_size]

    def _take(self, *groups: list[int]) -> list[Self]:
        """A copy of each group of keys, given by position. A group's keys have as many bags."""
        bags, ids = self._first_bags().tolist(), self._key_bounds().tolist()

        def join(array: NDArray[Any], bounds: list[int], keys: list[int]) -> NDArray[Any]:
            return np.concatenate([array[bounds[key] : bounds[key + 1]] for key in keys])

        return [
            self._unchecked(
                tuple([self.keys[key] for key in keys]),
                join(self.values, ids, keys),
                join(self.lengths, bags, keys),
                None if self.weights is None else join(self.weights, ids, keys),
                bags[keys[0] + 1] - bags[keys[0]],
            )
            for keys in groups
        ]

    def _keep(self, positions: Integers) -> Self:
        """A copy with only the ids at these rising positions in `values`."""
        lengths = np.diff(positions.searchsorted(self.offsets))
        weights = None if self.weights is None else self.weights[positions]
        return self._unchecked(self.keys, self.values[positions], lengths, weights, self.batch_size)

    def _by_batch_size(self) -> list[Self]:
        """The keys, in batches that are not variable."""
        if (sizes := self.batch_size_per_key) is None:
            return [self] if self.keys else []
        if len(set(sizes)) == 1:
            return [self._unchecked(self.keys, self.values, self.lengths, self.weights, sizes[0])]
        self._check()
        groups: dict[int, list[int]] = {}
        for key, size in enumerate(sizes):
            groups.setdefault(size, []).append(key)
        return self._take(*groups.values())

    def __repr__(self) -> str:
        return (
            f"JaggedBatch(keys={list(self.keys)}, batch_size={self.batch_size}, "
            f"ids={len(self.values)}, weighted={self.weights is not None})"
        )


def _as_keys(keys: Any) -> tuple[str, ...]:
    try:
        if not isinstance(keys, (str, bytes, set, frozenset)):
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
    # Not `str`, which renames an Enum's member: the equal plain name would get that verdict too.
    return tuple(map(str.__str__, keys))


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
