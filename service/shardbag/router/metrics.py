"""The router's own metrics. Labels come from the model, never from a request."""

from collections import Counter as Tally
from collections.abc import Iterator
from functools import partial
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray
from prometheus_client import CollectorRegistry, Counter, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from shardbag.base.context import CallContext
from shardbag.base.jagged import Integers
from shardbag.cluster.cluster import Cluster
from shardbag.fanout.fanout import Observer
from shardbag.local.cache import TableCache
from shardbag.model.cost import expected_rows
from shardbag.process.instruments import SECONDS, SIZES, Histogram
from shardbag.request.request import Request

_BAGS_BEFORE_COUNTING = 2**18


class RouterMetrics(Observer, Collector):
    """Hears how lookups go, and reads the served version whenever Prometheus scrapes."""

    def __init__(self, registry: CollectorRegistry, cluster: Cluster) -> None:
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
        self._cluster = cluster
        self._skipped: Tally[tuple[str, str]] = Tally()
        self._unknown: Tally[tuple[str, str]] = Tally()
        self._features = _FeatureCounts()
        registry.register(self)

    def decoded(self, seconds: float) -> None:
        self._stages["decode"].observe(seconds)

    def shard_answered(self, slot: int, seconds: float) -> None:
        self._calls.series(slot).observe(seconds)

    def retried(self, reason: str) -> None:
        self._retries.labels(reason).inc()

    def skipped(self, feature: str, table: str, count: int) -> None:
        self._skipped[feature, table] += count

    def unknown(self, feature: str, table: str, count: int) -> None:
        self._unknown[feature, table] += count

    def merged(self, request: Request, context: CallContext) -> None:
        for stage, seconds in context.stage_seconds.items():
            self._stages[stage].observe(seconds)
        self._samples.observe(request.batch_size)
        self._requests.observe(len(context.request_ids))
        self._features.add(request)

    def collect(self) -> Iterator[Metric]:
        if (current := self._cluster.model.current) is None:
            return
        model = current.model
        version = GaugeMetricFamily("shardbag_model_version", "Served now.", labels=["model"])
        version.add_metric([model.name], model.version)
        replicas = GaugeMetricFamily(
            "shardbag_replicas", "Responsive replicas of each shard.", labels=["shard"]
        )
        for slot, connections in enumerate(current.slots):
            replicas.add_metric([str(slot)], sum(not each.is_stalled for each in connections))
        held: Tally[tuple[str, str]] = Tally()
        for piece in model.pieces:
            table = model.schema.by_name[piece.table]
            held[piece.table, str(piece.shard)] += expected_rows(table, piece) * table.row_bytes
        planned = GaugeMetricFamily(
            "shardbag_table_bytes", "Each table's bytes on each shard.", labels=["table", "shard"]
        )
        for labels, size in held.items():
            planned.add_metric(labels, size)
        skipped = CounterMetricFamily(
            "shardbag_feature_skipped_ids",
            "Ids that were dropped for lying outside a table with `ids: skip`.",
            labels=["feature", "table"],
        )
        unknown = CounterMetricFamily(
            "shardbag_feature_unknown_keys",
            "Keys that a keyed table lacked, in lookups that were answered.",
            labels=["feature", "table"],
        )
        for output in model.schema.outputs:
            labels = output.feature, output.table.name
            if output.table.id_policy.drops_ids:
                skipped.add_metric(labels, self._skipped[labels])
            if output.table.keyed:
                unknown.add_metric(labels, self._unknown[labels])
        yield from (version, replicas, planned, skipped, unknown)
        yield from self._features.collect(list(model.schema.tables_of))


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
    """Ids, bags and empty bags by feature. Small requests are counted many at a time."""

    def __init__(self) -> None:
        self._uncounted: dict[tuple[str, ...], list[Integers]] = {}
        self._uncounted_bags = 0
        self._totals: dict[str, NDArray[np.int64]] = {}

    def add(self, request: Request) -> None:
        for batch in filter(attrgetter("batch_size"), request.parts):
            self._uncounted.setdefault(batch.keys, []).append(batch.lengths)
        self._uncounted_bags += max(request.num_bags, _BAGS_BEFORE_COUNTING // 256)
        if self._uncounted_bags > _BAGS_BEFORE_COUNTING:
            self._count()

    def _count(self) -> None:
        for keys, arrays in self._uncounted.items():
            lengths = np.concatenate([array.reshape(len(keys), -1) for array in arrays], axis=1)
            bags = np.full(len(keys), lengths.shape[1])
            counts = np.stack([lengths.sum(axis=1), bags, (lengths == 0).sum(axis=1)], axis=1)
            for key, row in zip(keys, counts, strict=True):
                self._totals[key] = self._totals.get(key, 0) + row
        self._uncounted, self._uncounted_bags = {}, 0

    def collect(self, features: list[str]) -> Iterator[Metric]:
        self._count()
        for column, name in enumerate(("ids", "bags", "empty_bags")):
            text = f"The {name.replace('_', ' ')} of each feature, in lookups that were answered."
            counter = CounterMetricFamily(f"shardbag_feature_{name}", text, labels=["feature"])
            for feature in features:
                counter.add_metric([feature], int(self._totals.get(feature, (0, 0, 0))[column]))
            yield counter
