"""What callers see, from the routers' metrics."""

from grafana_foundation_sdk.builders.dashboard import Dashboard, Row
from grafana_foundation_sdk.builders.timeseries import Panel

from deploy.dashboards.queries import mean, now, of_routers, quantile, rate
from deploy.dashboards.widgets import frame, graph, number

_REQUESTS, _SECONDS = "shardbag_requests_total", "shardbag_request_seconds"
_MODEL = "{{model}}"


def service() -> Dashboard:
    board = frame("service")
    version = f"min by (model) ({now('shardbag_model_version')})"
    for stat in (
        number("Lookups", "reqps", rate(_REQUESTS)),
        number("Failing", "percentunit", _failing()),
        number("p99", "s", quantile(0.99, _SECONDS)),
        number("Version", "none", version, _MODEL),
        number("Ready routers", "none", f"sum({now('shardbag_ready')})"),
        number("Fewest replicas", "none", f"min({now('shardbag_replicas')})"),
    ):
        board.with_panel(stat)

    for row, panels in (
        ("Lookups", _lookups()),
        ("Models", _models()),
        ("Features", _features()),
        ("Routers", _routers()),
    ):
        board.with_row(Row(row))
        for panel in panels:
            board.with_panel(panel)
    return board


def _failing(by: str = "") -> str:
    failures = rate(_REQUESTS, by, 'outcome=~"unavailable|deadline_exceeded|internal"')
    return f"{failures} / {rate(_REQUESTS, by)}"


def _lookups() -> list[Panel]:
    latency = {f"p{percent}": quantile(percent / 100, _SECONDS) for percent in (50, 90, 99)}
    stages = mean("shardbag_stage_seconds", "stage")
    calls = quantile(0.99, "shardbag_call_seconds", "shard")
    batches = {
        "samples": mean("shardbag_batch_samples"),
        "lookups": mean("shardbag_batch_requests"),
    }
    return [
        graph("Outcomes", "reqps", {"{{outcome}}": rate(_REQUESTS, "outcome")}),
        graph("Latency", "s", latency),
        graph("Mean time in each stage", "s", {"{{stage}}": stages}),
        graph("p99 of calls to each shard", "s", {"shard {{shard}}": calls}),
        graph("Retries", "reqps", {"{{reason}}": rate("shardbag_retries_total", "reason")}),
        graph("Mean size of a batch", "short", batches),
    ]


def _models() -> list[Panel]:
    available = f"min by (model) ({now('shardbag_model_available')})"
    return [
        graph("Available", "none", {_MODEL: available}).span(6),
        graph("Lookups by model", "reqps", {_MODEL: rate(_REQUESTS, "model")}).span(6),
        graph("Failing by model", "percentunit", {_MODEL: _failing("model")}).span(6),
        graph("p99 by model", "s", {_MODEL: quantile(0.99, _SECONDS, "model")}).span(6),
    ]


def _features() -> list[Panel]:
    ids, bags, empty = (
        rate(f"shardbag_feature_{name}_total", "model, feature")
        for name in ("ids", "bags", "empty_bags")
    )
    skipped = rate("shardbag_feature_skipped_ids_total", "model, feature, table")
    unknown = rate("shardbag_feature_unknown_keys_total", "model, feature, table")
    feature, in_table = "{{model}} {{feature}}", "{{model}} {{feature}} in {{table}}"
    dropped = {f"{in_table}, skipped": skipped, in_table: unknown}
    return [
        graph("Ids in a bag", "short", {feature: f"{ids} / {bags}"}),
        graph("Empty bags", "percentunit", {feature: f"{empty} / {bags}"}),
        graph("Unknown keys and skipped ids", "cps", dropped),
    ]


def _routers() -> list[Panel]:
    queues = {
        f"{{{{instance}}}} {kind}": (
            f"{now(f'shardbag_queued_{kind}')} / {now(f'shardbag_max_queued_{kind}')}"
        )
        for kind in ("requests", "bytes")
    }
    cores = of_routers(rate("shardbag_process_cpu_seconds_total", "instance"))
    memory = of_routers(now("shardbag_process_resident_memory_bytes"))
    return [
        graph("Queue, as a share of its limit", "percentunit", queues),
        graph("Cores in use", "short", {"{{instance}}": cores}),
        graph("Resident memory", "bytes", {"{{instance}}": memory}),
    ]
