"""Sends the lookups of several modules as one request, and cuts its reply up again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import Error
from shardbag.model.model import Model
from shardbag.request.batch import JaggedBatch
from shardbag.request.pooled import Pooled, SequenceOutput
from shardbag.torch.remote.module import Remote, Reply
from shardbag.torch.remote.service import Service


def send_together(lookups: Sequence[tuple[Remote, JaggedBatch]]) -> list[Callable[[], Reply]]:
    """Start them all, in as few requests as can be. Each function waits for one lookup's reply.

    If a joined request fails, each of its lookups asks again alone, so its error is its own.
    """
    requests: list[_Request] = []
    waits: list[Callable[[], Reply]] = []
    for module, batch in lookups:
        if _is_ragged(module, batch):
            waits.append(module.send(batch))
            continue
        wanted = _by_feature(module, batch)
        request = next((each for each in requests if each.fits(module, wanted)), None)
        if request is None:
            requests.append(request := _Request(module.bound.service))
        waits.append(partial(request.reply, module, batch, request.add(module, wanted)))
    for request in requests:
        request.send()
    return waits


def _is_ragged(module: Remote, batch: JaggedBatch) -> bool:
    """Pooled features with unequal numbers of bags. The service says what is wrong with them."""
    if batch.batch_size_per_key is None or module.tables[0].pooling == "none":
        return False
    return batch.inverse_indices is None


@dataclass
class _Feature:
    """The bags that a request has for one feature, and the tables that look them all up."""

    tables: set[str]
    parts: list[JaggedBatch] = field(default_factory=list)

    def position_of(self, part: JaggedBatch) -> int | None:
        return next((n for n, each in enumerate(self.parts) if _are_same(each, part)), None)

    def fits(self, other: "_Feature") -> bool:
        """A table must get no ids that are meant for another, which may be outside its rows."""
        if self.tables == other.tables:
            return (self.parts[0].weights is None) == (other.parts[0].weights is None)
        return len(self.parts) == 1 and self.position_of(other.parts[0]) == 0

    def add(self, other: "_Feature") -> slice:
        """Gives the place of the other's bags."""
        (part,) = other.parts
        self.tables |= other.tables
        if (position := self.position_of(part)) is None:
            position = len(self.parts)
            self.parts.append(part)
        elif part.weights is not None:
            self.parts[position] = part
        start = sum(len(each.lengths) for each in self.parts[:position])
        return slice(start, start + len(part.lengths))


def _are_same(first: JaggedBatch, second: JaggedBatch) -> bool:
    """An unweighted table ignores weights, so a lookup with none can share the other's bags."""
    is_unweighted = first.weights is None or second.weights is None
    return (
        np.array_equal(first.values, second.values)
        and np.array_equal(first.lengths, second.lengths)
        and (is_unweighted or np.array_equal(first.weights, second.weights))  # type: ignore[arg-type]
    )


def _by_feature(module: Remote, batch: JaggedBatch) -> dict[str, _Feature]:
    parts = [batch] if len(batch.keys) == 1 else batch.split([1] * len(batch.keys))
    features = {part.keys[0]: _Feature(set(), [part]) for part in parts}
    for table in module.bound.tables:
        for name in features.keys() & table.feature_names:
            features[name].tables.add(table.name)
    return features


class _Request:
    """The lookups of one service that can share a request. Each feature's bags lie end to end."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._features: dict[str, _Feature] = {}
        self._pooled_features: set[str] = set()
        self._wait: Callable[[], tuple[Pooled, Model]] | None = None
        self._answer: tuple[Pooled, Model] | None = None
        self._columns: dict[str, NDArray[Any]] = {}

    def fits(self, module: Remote, wanted: dict[str, _Feature]) -> bool:
        return module.bound.service is self._service and all(
            self._features[name].fits(wanted[name]) for name in wanted if name in self._features
        )

    def add(self, module: Remote, wanted: dict[str, _Feature]) -> dict[str, slice]:
        if module.tables[0].pooling != "none":
            self._pooled_features.update(wanted)
        return {
            name: self._features.setdefault(name, _Feature(set())).add(feature)
            for name, feature in wanted.items()
        }

    def send(self) -> None:
        groups: dict[bool, dict[str, list[JaggedBatch]]] = {}
        for name, feature in self._features.items():
            groups.setdefault(feature.parts[0].weights is None, {})[name] = feature.parts
        counts = {
            name: sum(len(part.lengths) for part in feature.parts)
            for name, feature in self._features.items()
        }
        tables = sorted({name for each in self._features.values() for name in each.tables})
        # A feature with no bags has none to repeat, so then each lookup is left to ask alone.
        if min(counts.values()) > 0:
            batches = [self._join(group, counts) for group in groups.values()]
            self._wait = self._service.start(batches, tables)

    def _join(self, group: dict[str, list[JaggedBatch]], counts: dict[str, int]) -> JaggedBatch:
        parts = [part for each in group.values() for part in each]
        weights = [part.weights for part in parts if part.weights is not None]
        most, sizes, inverse = max(counts.values()), None, None
        if min(counts.values()) < most:
            # A variable batch. The samples past a feature's last bag repeat it, and are not read.
            sizes = [counts[name] for name in group]
            pooled = [name for name in group if name in self._pooled_features]
            inverse = {name: np.arange(most).clip(max=counts[name] - 1) for name in pooled}
        return JaggedBatch(
            list(group),
            np.concatenate([part.values for part in parts]),
            np.concatenate([part.lengths for part in parts]),
            weights=np.concatenate(weights) if weights else None,
            batch_size_per_key=sizes,
            inverse_indices=inverse or None,
        )

    def reply(self, module: Remote, batch: JaggedBatch, bags: dict[str, slice]) -> Reply:
        """A copy of one lookup's share, as if it had been sent alone."""
        if (answer := self._wait_once()) is None:
            return module.send(batch)()
        whole, model = answer
        binding = module.binding_for(self._service, model)
        outputs = binding.outputs
        own = Pooled([], [], whole.values, whole.version, [], {})
        columns = []
        for output, feature in zip(outputs, binding.features, strict=True):
            if output in whole.sequences:
                own.sequences[output] = _cut(whole.sequences[output], bags[feature])
            else:
                samples = (batch.inverse_indices or {}).get(feature, slice(None))
                columns.append(self._columns[output][bags[feature]][samples])
        if columns:
            own.keys, own.dims = outputs, [each.shape[1] for each in columns]
            own.values = np.concatenate(columns, axis=1)
        return own, outputs

    def _wait_once(self) -> tuple[Pooled, Model] | None:
        wait, self._wait = self._wait, None
        if wait is not None:
            try:
                self._answer = whole, _ = wait()
            except Error:
                return None
            starts = accumulate(whole.dims, initial=0)
            self._columns = {
                name: whole.values[:, start : start + dim]
                for name, start, dim in zip(whole.keys, starts, whole.dims, strict=False)
            }
        return self._answer


def _cut(sequence: SequenceOutput, bags: slice) -> SequenceOutput:
    values, lengths = sequence
    if bags.stop - bags.start == len(lengths):
        return SequenceOutput(values.copy(), lengths)
    start, count = lengths[: bags.start].sum(), lengths[bags].sum()
    return SequenceOutput(values[start : start + count].copy(), lengths[bags])
