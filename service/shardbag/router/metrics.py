"""The router's own metrics. Labels come from the model, never from a request."""

from collections import Counter as Tally
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray
from prometheus_client import CollectorRegistry, Counter, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from shardbag.base.context import CallContext
from shardbag.base.jagged import Integers
from shardbag.cluster.catalog import Catalog
from shardbag.cluster.served_model import ServedModel
from shardbag.fanout.admitted import AdmittedRequest
from shardbag.fanout.observer import Observer
from shardbag.local.cache import TableCache
from shardbag.model.cost import expected_rows
from shardbag.process.instruments import SECONDS, SIZES, Histogram
from shardbag.routing.padding import Padded

_BAGS_BEFORE_COUNTING = 2**18
# Each metric's text, and its labels besides the model.
_GAUGES = {
    "shardbag_model_available": ["1 while every shard has a replica that holds the model."],
    "shardbag_model_version": ["Served now."],
    "shardbag_replicas": ["Responsive replicas of each shard.", "shard"],
    "shardbag_table_bytes": ["Each table's bytes on each shard.", "table", "shard"],
}
_COUNTERS = {
    "shardbag_partial_answers": ["Lookups that were answered with zeros for a lost shard."],
    "shardbag_feature_skipped_ids": [
        "Ids that were dropped for lying outside a table with `ids: skip`.",
        "feature",
        "table",
    ],
    "shardbag_feature_unknown_keys": [
        "Keys that a keyed table lacked, in lookups that were answered.",
        "feature",
        "table",
    ],
    "shardbag_feature_ids": ["The ids of each feature, in lookups that were answered.", "feature"],
    "shardbag_feature_bags": [
        "The bags of each feature, in lookups that were answered.",
        "feature",
    ],
    "shardbag_feature_empty_bags": [
        "The empty bags of each feature, in lookups that were answered.",
        "feature",
    ],
}


class RouterMetrics(Observer, Collector):
    """Hears how lookups go, and reads the served versions whenever Prometheus scrapes."""

    def __init__(self, registry: CollectorRegistry, catalog: Catalog) -> None:
        histogram = partial(Histogram, registry)
        stages = histogram("shardbag_stage_seconds", "Time in each stage.", SECONDS, "stage")
        self._stages = {
            name: stages.series(name) for name in ("decode", "split", "shards", "merge")
        }
        self._calls = histogram(
            "shardbag_call_seconds", "Round trips to each shard, with retries.", SECONDS, "shard"
        )
        self._samples = histogram("shardbag_batch_samples", "Samples in a batch.", SIZES).series()
        self._requests = histogram("shardbag_batch_requests", "Lookups in a batch.", SIZES).series()
        self._retries = Counter(
            "shardbag_retries", "Calls sent to a second replica.", ["reason"], registry=registry
        )
        for reason in ("failover", "refused", "stalled", "hedge"):
            self._retries.labels(reason)
        self._catalog = catalog
        self._features: dict[str, _FeatureCounts] = defaultdict(_FeatureCounts)
        """By model."""
        registry.register(self)

    def decoded(self, seconds: float) -> None:
        self._stages["decode"].observe(seconds)

    def shard_answered(self, slot: int, seconds: float) -> None:
        self._calls.series(slot).observe(seconds)

    def retried(self, reason: str) -> None:
        self._retries.labels(reason).inc()

    def skipped(self, model: str, feature: str, table: str, count: int) -> None:
        self._features[model].skipped[feature, table] += count

    def unknown(self, model: str, feature: str, table: str, count: int) -> None:
        self._features[model].unknown[feature, table] += count

    def merged(self, request: AdmittedRequest, context: CallContext) -> None:
        for stage in ("split", "shards", "merge"):
            self._stages[stage].observe(context.stage_seconds[stage])
        self._samples.observe(request.batch_size)
        self._requests.observe(len(context.request_ids))
        if not request.options.is_padded:
            counts = self._features[request.version.model.name]
            for part in filter(attrgetter("batch_size"), request.parts):
                counts.add(part.keys, part.lengths)

    def count_partial(self, model: str) -> None:
        self._features[model].partial_answers += 1

    def count_padded(self, model: str, padded: Padded) -> None:
        is_given = padded.is_given
        for part in padded.request.parts:
            own, is_given = is_given[: len(part.keys), None], is_given[len(part.keys) :]
            lengths = np.where(own, part.lengths.reshape(len(own), -1), -1)
            self._features[model].add(part.keys, lengths)

    def collect(self) -> Iterator[Metric]:
        models = self._catalog.by_name()
        for removed in self._features.keys() - models.keys():
            del self._features[removed]
        families = {
            name: kind(name, text, labels=["model", *labels])
            for kind, metrics in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS))
            for name, (text, *labels) in metrics.items()
        }
        for model_name, served in models.items():
            for name, value, *labels in self._samples_of(served):
                families[name].add_metric([model_name, *labels], value)
        if models:
            yield from families.values()

    def _samples_of(self, served: ServedModel) -> Iterator[tuple[Any, ...]]:
        """A metric's name, its value, and its labels besides the model."""
        yield "shardbag_model_available", bool(served.current and served.current.is_complete)
        if (current := served.current) is None:
            return
        model, counts = current.model, self._features[current.model.name]
        yield "shardbag_model_version", model.version
        yield "shardbag_partial_answers", counts.partial_answers
        for slot, connections in enumerate(current.slots):
            yield "shardbag_replicas", sum(not each.is_stalled for each in connections), str(slot)
        held: Tally[tuple[str, str]] = Tally()
        for piece in model.pieces:
            table = model.schema.by_name[piece.table]
            held[piece.table, str(piece.shard)] += expected_rows(table, piece) * table.row_bytes
        for labels, size in held.items():
            yield "shardbag_table_bytes", size, *labels
        for output in model.schema.outputs:
            labels = output.feature, output.table.name
            if output.table.id_policy.drops_ids:
                yield "shardbag_feature_skipped_ids", counts.skipped[labels], *labels
            if output.table.keyed:
                yield "shardbag_feature_unknown_keys", counts.unknown[labels], *labels
        totals = counts.totals()
        for feature in model.schema.tables_of:
            row = totals.get(feature, (0, 0, 0))
            for name, total in zip(("ids", "bags", "empty_bags"), row, strict=True):
                yield f"shardbag_feature_{name}", int(total), feature


class LocalTableMetrics(Collector):
    """Reads the router's own copies whenever Prometheus scrapes."""

    def __init__(self, cache: TableCache) -> None:
        self._cache = cache

    def collect(self) -> Iterator[Metric]:
        sizes: Tally[str] = Tally()
        for copy in list(self._cache.held.values()):
            sizes[copy.table.name] += copy.nbytes
        held = GaugeMetricFamily(
            "shardbag_local_table_bytes", "The router's copies of each table.", labels=["table"]
        )
        for table, size in sizes.items():
            held.add_metric([table], size)
        yield held
        yield CounterMetricFamily(
            "shardbag_local_fetched_bytes", "Rows fetched for those.", self._cache.fetched_bytes
        )


class _FeatureCounts:
    """One model's counts by feature. Small requests are counted many at a time."""

    def __init__(self) -> None:
        self.partial_answers = 0
        self.skipped: Tally[tuple[str, str]] = Tally()
        self.unknown: Tally[tuple[str, str]] = Tally()
        self._uncounted: dict[tuple[str, ...], list[Integers]] = {}
        self._uncounted_bags = 0
        self._totals: dict[str, NDArray[np.int64]] = {}

    def add(self, keys: tuple[str, ...], lengths: Integers) -> None:
        """A length of -1 stands for a bag that the caller did not send."""
        self._uncounted.setdefault(keys, []).append(lengths)
        self._uncounted_bags += max(lengths.size, _BAGS_BEFORE_COUNTING // 256)
        if self._uncounted_bags > _BAGS_BEFORE_COUNTING:
            self._count()

    def _count(self) -> None:
        for keys, arrays in self._uncounted.items():
            lengths = np.concatenate([array.reshape(len(keys), -1) for array in arrays], axis=1)
            counts = np.stack(
                [lengths.clip(0).sum(1), (lengths >= 0).sum(1), (lengths == 0).sum(1)], 1
            )
            for key, row in zip(keys, counts, strict=True):
                self._totals[key] = self._totals.get(key, 0) + row
        self._uncounted, self._uncounted_bags = {}, 0

    def totals(self) -> dict[str, NDArray[np.int64]]:
        """Each feature's ids, bags and empty bags."""
        self._count()
        return self._totals
