"""The shard's own metrics."""

from collections.abc import Iterator
from contextlib import suppress

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from shardbag.process.instruments import SECONDS, SIZES, Histogram
from shardbag_shards.kernels.interface import DeviceFault
from shardbag_shards.versions.manager import VersionManager


class ShardMetrics(Collector):
    """Counts calls as they pass, and reads the state of the versions only when it is scraped."""

    def __init__(self, registry: CollectorRegistry, slot: int, manager: VersionManager) -> None:
        self._slot, self._versions = slot, manager
        stages = Histogram(
            registry,
            "shardbag_shard_stage_seconds",
            "Time in each stage. On a GPU, the kernel stage includes its copies.",
            SECONDS,
            "stage",
        )
        self.validation, self.kernel = stages.series("validate"), stages.series("kernel")
        self.samples = Histogram(
            registry, "shardbag_shard_batch_samples", "Samples in each call.", SIZES
        ).series()
        self.ids = self.unknown_keys = 0
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        yield CounterMetricFamily("shardbag_shard_ids", "Rows looked up.", self.ids)
        yield CounterMetricFamily(
            "shardbag_shard_unknown_keys", "Keys looked up and not found.", self.unknown_keys
        )
        manager = self._versions
        wanted, held = manager.wanted.id, dict(manager.held)
        has_failed = wanted in manager.failures.by_version or bool(manager.directory_problem)
        for name, text, value in (
            ("wanted_version", "The version that the model directory asks for.", wanted.number),
            ("load_failed", "1 while the wanted version cannot be loaded.", has_failed),
            ("versions_held", "How many versions are loaded.", len(held)),
        ):
            yield GaugeMetricFamily(f"shardbag_shard_{name}", text, value)
        if not held:
            return
        # The newest version, preferring those that are not withdrawn.
        loaded = held[max(held.keys() - manager.withdrawn or held)]
        model, pooler = loaded.model, loaded.pooler
        labels = {
            "model": model.name,
            "shard": str(self._slot),
            "shards": str(model.plan.num_shards),
            "device": pooler.device,
            "kernel": pooler.kernel,
        }
        info = GaugeMetricFamily(
            "shardbag_shard_info", "What this process is.", labels=list(labels)
        )
        info.add_metric(list(labels.values()), 1)
        tables = GaugeMetricFamily(
            "shardbag_shard_table_bytes", "The bytes held of each table.", labels=["table"]
        )
        keys = GaugeMetricFamily(
            "shardbag_shard_table_keys", "The keys held of each keyed table.", labels=["table"]
        )
        for name, rows in loaded.table_rows.items():
            tables.add_metric([name], rows * model.schema.by_name[name].row_bytes)
            if model.schema.by_name[name].keyed:
                keys.add_metric([name], rows)
        yield from (info, tables, keys)
        yield GaugeMetricFamily("shardbag_shard_version", "The newest one held.", model.version)
        yield GaugeMetricFamily(
            "shardbag_load_seconds", "Time to map and check the rows.", loaded.load_seconds
        )
        with suppress(DeviceFault):  # The next lookup meets it too, and ends the process.
            for kind, size in zip(("used", "total"), pooler.device_memory() or (), strict=False):
                name = f"shardbag_shard_device_memory_{kind}_bytes"
                yield GaugeMetricFamily(name, f"The GPU's {kind} memory.", size)
