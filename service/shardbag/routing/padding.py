"""Requests whose keys keep changing, answered on the one route that has every key."""

from collections.abc import Awaitable, Callable
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import InvalidRequest
from shardbag.base.jagged import offsets_of, take_runs
from shardbag.model.schema import Schema
from shardbag.request.batch import JaggedBatch
from shardbag.request.pooled import Pooled
from shardbag.request.request import Request

# With fewer keys, making a route costs less than the lookup does.
FEWEST_KEYS = 32
# Making a route costs about as much, for each key, as answering this many empty bags.
_BAGS_PER_KEY = 200
_KEPT_ROUTES, _FIRST_ROUTES, _REQUESTS_PER_ROUTE = 64, 8, 256


class RouteBudget:
    """Lets the usual sets of keys have routes of their own, and only a few of the others."""

    def __init__(self) -> None:
        self._allowed: dict[int, None] = {}
        self._saved = _FIRST_ROUTES * _REQUESTS_PER_ROUTE

    def allows(self, request: Request) -> bool:
        keys = hash((request.options.model, *[part.keys for part in request.parts]))
        self._saved = min(self._saved + 1, _FIRST_ROUTES * _REQUESTS_PER_ROUTE)
        if keys in self._allowed:
            del self._allowed[keys]
        elif self._saved >= _REQUESTS_PER_ROUTE:
            self._saved -= _REQUESTS_PER_ROUTE
        else:
            return False
        self._allowed[keys] = None
        if len(self._allowed) > _KEPT_ROUTES:
            del self._allowed[next(iter(self._allowed))]
        return True


class Padded(NamedTuple):
    """A request with empty bags for the keys that it left out, and with its keys in model order."""

    request: Request
    is_given: NDArray[np.bool_]
    """For each key of its parts."""


class KeyPadding:
    """Pads requests to all the features of one schema, and takes the padding off their answers."""

    def __init__(self, schema: Schema) -> None:
        plain = tuple(name for name in schema.tables_of if not schema.takes_weights(name))
        weighted = tuple(filter(schema.takes_weights, schema.tables_of))
        self._parts = [part for part in ((0, plain), (len(plain), weighted)) if part[1]]
        self._number = {name: at for at, name in enumerate(plain + weighted)}
        pooled = [output for output in schema.outputs if output.table.pooling != "none"]
        self._keys = [output.name for output in pooled]
        self._dims = [output.table.embedding_dim for output in pooled]
        self._feature_of_key = np.array([self._number[each.feature] for each in pooled], np.intp)
        self._feature_of_column = self._feature_of_key.repeat(self._dims)
        self._feature_of = {each.name: self._number[each.feature] for each in schema.outputs}

    async def lookup(
        self, request: Request, send: Callable[[Request], Awaitable[Pooled]]
    ) -> tuple[Pooled, Padded] | None:
        """None if it must be sent as it is, as a bad request must to get its own error."""
        if (padded := self.pad(request)) is None:
            return None
        try:
            pooled = await send(padded.request)
        except InvalidRequest:
            return None
        # A version with other tables may have taken over.
        is_ours = pooled.keys == self._keys and pooled.dims == self._dims
        if not (is_ours and pooled.sequences.keys() <= self._feature_of.keys()):
            return None
        return self.trim(pooled, padded.is_given), padded

    def pad(self, request: Request) -> Padded | None:
        """None unless that pays, and each part has features of one kind: weighted, or not."""
        options, size = request.options, request.batch_size
        added_bags = (len(self._number) - request.num_keys) * size
        if request.is_variable or options.tables is not None or not (size and self._parts):
            return None
        if added_bags > _BAGS_PER_KEY * request.num_keys:
            return None
        is_given, parts = np.zeros(len(self._number), np.bool_), {}
        for part in request.parts:
            numbers = np.array([self._number.get(key, -1) for key in part.keys])
            first, keys = self._parts[-1 if numbers[0] >= self._parts[-1][0] else 0]
            if first in parts or not first <= numbers.min() <= numbers.max() < first + len(keys):
                return None
            is_given[numbers] = True
            parts[first] = _with_keys(part, keys, numbers - first)
        copies = None if options.copies is None else b""
        options = options._replace(is_padded=True, accepts_blocks=False, copies=copies)
        whole = [parts.get(first) or _empty(keys, size) for first, keys in self._parts]
        padded = Request(whole, size, options)
        padded.id_kinds = request.id_kinds
        return Padded(padded, is_given) if is_given.sum() == request.num_keys else None

    def trim(self, pooled: Pooled, is_given: NDArray[np.bool_]) -> Pooled:
        keep = is_given[self._feature_of_key].tolist()
        pooled.keys, pooled.dims = (
            list(compress(self._keys, keep)),
            list(compress(self._dims, keep)),
        )
        pooled.values = pooled.values.compress(is_given[self._feature_of_column], axis=1)
        sequences = pooled.sequences.items()
        pooled.sequences = {n: rows for n, rows in sequences if is_given[self._feature_of[n]]}
        return pooled


def _empty(keys: tuple[str, ...], size: int) -> JaggedBatch:
    lengths = np.zeros(len(keys) * size, np.int32)
    return JaggedBatch._unchecked(keys, lengths[:0], lengths, None, size)


def _with_keys(part: JaggedBatch, keys: tuple[str, ...], places: NDArray[np.intp]) -> JaggedBatch:
    """`places` has the position among `keys` of each of the part's own."""
    by_key, ids, weights = part.lengths.reshape(len(places), -1), part.values, part.weights
    lengths = np.zeros((len(keys), part.batch_size), by_key.dtype)
    lengths[places] = by_key
    if (places[1:] < places[:-1]).any():
        part._check()  # A client's arrays are still its caller's.
        order, counts = places.argsort(), by_key.sum(axis=1)
        runs = offsets_of(counts)[order], counts[order]
        ids, weights = take_runs(ids, *runs), None if weights is None else take_runs(weights, *runs)
    return JaggedBatch._unchecked(keys, ids, lengths.ravel(), weights, part.batch_size)
