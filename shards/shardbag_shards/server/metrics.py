"""The shard's own metrics."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from shardbag.process.instruments import SECONDS, SIZES, Histogram
from shardbag_shards.models.held_model import HeldModel
from shardbag_shards.models.interface import Models
from shardbag_shards.versions.loaded_version import LoadedVersion

# Each metric's text, and its labels besides the model.
_BY_MODEL = {
    "shardbag_shard_wanted_version": ["The version that the model directory asks for."],
    "shardbag_shard_load_failed": ["1 while the wanted version cannot be loaded."],
    "shardbag_shard_versions_held": ["How many versions are loaded."],
    "shardbag_shard_version": ["The newest one held."],
    "shardbag_load_seconds": ["Time to map and check the rows."],
    "shardbag_shard_gpu_row_bytes": ["The rows on the GPU, of all the versions held."],
    "shardbag_shard_table_bytes": ["The bytes held of each table.", "table"],
    "shardbag_shard_table_keys": ["The keys held of each keyed table.", "table"],
}


class ShardMetrics(Collector):
    """Counts calls as they pass, and reads the state of the versions only when it is scraped."""

    def __init__(
        self, registry: CollectorRegistry, slot: int, num_shards: int, models: Models
    ) -> None:
        self._slot, self._num_shards, self._models = slot, num_shards, models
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
        families = {
            name: GaugeMetricFamily(name, text, labels=["model", *labels])
            for name, (text, *labels) in _BY_MODEL.items()
        }
        newest = []
        for model in self._models.all:
            if loaded := _newest(model):
                newest.append(loaded)
            for name, value, *labels in _samples(model, loaded):
                families[name].add_metric([model.name, *labels], value)
        yield from (family for family in families.values() if family.samples)
        if newest:
            yield from self._of_process(newest[0])

    def _of_process(self, loaded: LoadedVersion) -> Iterator[Metric]:
        """One series each, since queries join other metrics with the info by instance."""
        pooler = loaded.pooler
        labels = {
            "model": self._models.only_name,
            "shard": str(self._slot),
            "shards": str(self._num_shards),
            "device": pooler.device,
            "kernel": pooler.kernel,
        }
        info = GaugeMetricFamily(
            "shardbag_shard_info", "What this process is.", labels=list(labels)
        )
        info.add_metric(list(labels.values()), 1)
        yield info
        for kind, size in zip(("used", "total"), pooler.device_memory() or (), strict=False):
            name = f"shardbag_shard_device_memory_{kind}_bytes"
            yield GaugeMetricFamily(name, f"The GPU's {kind} memory.", size)


def _newest(model: HeldModel) -> LoadedVersion | None:
    """Preferring versions that are not withdrawn."""
    if (manager := model.versions) is None or not (held := manager.held):
        return None
    return held[max(held.keys() - manager.withdrawn or held)]


def _samples(model: HeldModel, loaded: LoadedVersion | None) -> Iterator[tuple[Any, ...]]:
    """A metric's name, its value, and its labels besides the model."""
    manager = model.versions
    has_failed = bool(model.problem) or bool(
        manager and (manager.wanted.id in manager.failures.by_version or manager.directory_problem)
    )
    yield "shardbag_shard_wanted_version", manager.wanted.version if manager else 0
    yield "shardbag_shard_load_failed", has_failed
    yield "shardbag_shard_versions_held", len(manager.held) if manager else 0
    if manager is None or loaded is None:
        return
    poolers = {each.pooler for each in manager.held.values()}
    on_gpu = [pooler.pieces[at].nbytes for pooler in poolers for at in pooler.on_gpu]
    yield "shardbag_shard_gpu_row_bytes", sum(on_gpu)
    yield "shardbag_shard_version", loaded.model.version
    yield "shardbag_load_seconds", loaded.load_seconds
    for name, rows in loaded.table_rows.items():
        table = loaded.model.schema.by_name[name]
        yield "shardbag_shard_table_bytes", rows * table.row_bytes, name
        if table.keyed:
            yield "shardbag_shard_table_keys", rows, name
