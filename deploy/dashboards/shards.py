"""What each shard process holds and does."""

from grafana_foundation_sdk.builders.dashboard import Dashboard, Row
from grafana_foundation_sdk.builders.timeseries import Panel

from deploy.dashboards.queries import mean, now, of_shards, quantile, rate
from deploy.dashboards.widgets import frame, graph

_POD = "{{instance}}"
_MODEL_ON_POD = "{{model}} {{instance}}"
_REPLICA = "shard {{shard}}: {{instance}}"


def shards() -> Dashboard:
    board = frame("shards")
    for row, panels in (("Health", _health()), ("Work", _work()), ("Memory", _memory())):
        board.with_row(Row(row))
        for panel in panels:
            board.with_panel(panel)
    return board


def _health() -> list[Panel]:
    replicas = f"min by (shard) ({now('shardbag_replicas')})"
    versions = {
        "{{model}} wanted": f"max by (model) ({now('shardbag_shard_wanted_version')})",
        _MODEL_ON_POD: now("shardbag_shard_version"),
    }
    failed = now("shardbag_shard_load_failed")
    outcomes = rate("shardbag_shard_requests_total", "outcome")
    return [
        graph("Live replicas", "none", {"shard {{shard}}": replicas}),
        graph("Ready", "none", {_POD: now("shardbag_shard_ready")}),
        graph("Outcomes of calls", "reqps", {"{{outcome}}": outcomes}),
        graph("Versions", "none", versions),
        graph("Cannot load the wanted version", "none", {_MODEL_ON_POD: failed}),
        graph("Time of the last load", "s", {_MODEL_ON_POD: now("shardbag_load_seconds")}),
    ]


def _work() -> list[Panel]:
    rows = of_shards(rate("shardbag_shard_ids_total", "instance"))
    latency = of_shards(quantile(0.99, "shardbag_shard_request_seconds", "instance"))
    stages = mean("shardbag_shard_stage_seconds", "stage")
    samples = of_shards(mean("shardbag_shard_batch_samples", "instance"))
    queue = f"{now('shardbag_shard_queued_bytes')} / {now('shardbag_shard_max_queued_bytes')}"
    cores = of_shards(rate("shardbag_process_cpu_seconds_total", "instance"))
    return [
        graph("Rows looked up", "cps", {_REPLICA: rows}),
        graph("p99 of a call", "s", {_REPLICA: latency}),
        graph("Mean time in each stage", "s", {"{{stage}}": stages}),
        graph("Mean samples in a call", "short", {_REPLICA: samples}),
        graph("Queued bytes, as a share of the limit", "percentunit", {_POD: queue}),
        graph("Cores in use", "short", {_REPLICA: cores}),
    ]


def _memory() -> list[Panel]:
    held = of_shards(f"sum by (instance) ({now('shardbag_shard_table_bytes')})")
    pieces = f"max by (model, table, shard) ({now('shardbag_table_bytes')})"
    tables = f"topk(10, sum by (model, table) ({pieces}))"
    resident = of_shards(now("shardbag_process_resident_memory_bytes"))
    used, total = (now(f"shardbag_shard_device_memory_{kind}_bytes") for kind in ("used", "total"))
    return [
        graph("Rows held", "bytes", {_REPLICA: held}).span(6),
        graph("Largest tables", "bytes", {"{{model}} {{table}}": tables}).span(6),
        graph("Resident memory", "bytes", {_REPLICA: resident}).span(6),
        graph("GPU memory in use", "percentunit", {_POD: f"{used} / {total}"}).span(6),
    ]
