"""A real Prometheus, set up from the chart's ServiceMonitor and rules, scrapes its loaded pods."""

import json
import math
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from unittest.mock import MagicMock

import numpy as np
import pytest
from prometheus_client import CollectorRegistry

import shardbag
from deploy.dashboards.__main__ import files
from shardbag_shards.server.metrics import ShardMetrics
from tests.deploy.support import credentials
from tests.deploy.support.credentials import TOKEN, Credentials
from tests.deploy.support.local_pods import LocalPods
from tests.deploy.support.prometheus import prometheus
from tests.deploy.support.release import eventually
from tests.deploy.support.tools import CLAIM, ROOT, of_kind, render

TABLES = {"user": np.ones((300, 8)), "item": np.ones((200, 8)), "sku": (["a"], np.ones((1, 8)))}
OPTIONS = {
    "pooling": {"user": "sum", "item": "mean", "sku": "sum"},
    "feature_names": {"item": ["history"]},
    "sharding": "row_wise",
    "ids": {"item": "skip"},
    "unknown": "zeros",
}
# With an id that is skipped and a key that is unknown, since each has a query of its own.
FEATURES = {
    "user": [[0], [299], [7], [8]],
    "history": [[1, 199, 5000], [], [2, 3, 4], [5, 6]],
    "sku": [["a"], ["unknown"], ["a"], ["a"]],
}
VALUES = {
    "shards": {"replicas": 1},
    "router": {"replicas": 1},
    "serviceMonitor": {"enabled": True},
    "prometheusRule": {"enabled": True},
}
GPU_METRICS = {f"shardbag_shard_device_memory_{kind}_bytes" for kind in ("used", "total")}
BOARDS = {name: json.loads(text) for name, text in files().items()}
QUERIES = {
    (name, panel["title"], target["refId"]): target["expr"]
    for name, board in BOARDS.items()
    for panel in board["panels"]
    for target in panel.get("targets", ())
}


def scrape_config(documents, pods, keys):
    """What the Prometheus Operator and service discovery make of the ServiceMonitor."""
    spec = of_kind(documents, "ServiceMonitor")["ctr"]["spec"]
    (endpoint,) = spec["endpoints"]
    tls = endpoint["tlsConfig"]
    targets = [
        {
            "targets": [address],
            "labels": {"namespace": "serving", "__meta_kubernetes_pod_name": pod},
        }
        for name, service in of_kind(documents, "Service").items()
        if spec["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
        for pod, address in pods.endpoints(name, endpoint["port"]).items()
    ]
    return {
        "job_name": "serviceMonitor/serving/ctr/0",
        "scheme": endpoint["scheme"],
        "authorization": {"credentials_file": keys.file(endpoint["authorization"]["credentials"])},
        "tls_config": {
            "server_name": tls["serverName"],
            "ca_file": keys.file(tls["ca"]["secret"]),
            "cert_file": keys.file(tls["cert"]["secret"]),
            "key_file": keys.file(tls["keySecret"]),
        },
        "static_configs": targets,
        "relabel_configs": [
            {key.replace("Label", "_label"): value for key, value in rule.items()}
            for rule in endpoint["relabelings"]
        ],
    }


@contextmanager
def load(address, keys, models):
    stop = threading.Event()

    def call():
        with shardbag.Client(address, tls=keys.tls, token=TOKEN, timeout=60) as client:
            while not stop.wait(0.01):
                with suppress(shardbag.Unavailable):
                    for model in models:
                        client.lookup(FEATURES, model=model)

    with ThreadPoolExecutor(1) as executor:
        caller = executor.submit(call)
        try:
            yield
        finally:
            stop.set()
        caller.result()


@contextmanager
def monitored_cluster(folder, values=None, models=(None,)):
    """`folder` is the shards' volume."""
    keys = Credentials("ctr.serving.svc", folder)
    if values is None:
        shardbag.publish(folder / "ctr", TABLES, **OPTIONS)
    documents = render(CLAIM, credentials.VALUES, VALUES, values or {})
    pods = LocalPods(documents, folder, keys.secrets, {"models": folder})
    rules = of_kind(documents, "PrometheusRule")["ctr"]["spec"]
    with (
        # Scraped only once ready: until then a router's idle series have no model.
        pods.started(),
        prometheus(folder, scrape_config(documents, pods, keys), rules) as server,
        load(pods.pods["ctr-router-0"].address("grpc"), keys, models),
    ):
        # Two shards, and the router's calls to each.
        busy = "rate(shardbag_shard_ids_total[1m]) > 0 or rate(shardbag_call_seconds_sum[1m]) > 0"
        eventually(lambda: len(server.query(busy)) == 4, "it has seen the load on every pod")
        yield server, pods.pods


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with monitored_cluster(tmp_path_factory.mktemp("monitored")) as (server, _):
        yield server


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Two models with the same tables, on different versions, and a damaged one."""
    folder = tmp_path_factory.mktemp("monitored")
    for name in ("ctr", "feed", "feed", "damaged"):
        shardbag.publish(folder / "root" / name, TABLES, **OPTIONS)
    (folder / "root" / "damaged" / "1" / "manifest.json").write_text("{")
    values = {"model": {"path": "root", "root": True}}
    with monitored_cluster(folder, values, ["ctr", "feed"]) as (server, _):
        yield server


def filled(query, model=".*"):
    """As Grafana does, with every namespace selected."""
    variables = {"$namespace": ".*", "$job": "ctr", "$model": model, "$__rate_interval": "1m"}
    for name, value in variables.items():
        query = query.replace(name, value)
    return query


def metrics_in(text):
    return set(re.findall(r"(?<![:\w])shardbag_\w+", text))


@pytest.mark.parametrize(("cluster", "model"), [("server", ".*"), ("root", "feed")])
def test_every_dashboard_query_returns_data(request, cluster, model):
    server = request.getfixturevalue(cluster)

    def is_empty(query):
        values = [value for _, value in server.query(filled(query, model))]
        return not values or not all(map(math.isfinite, values))

    empty = {place for place, query in QUERIES.items() if is_empty(query)}
    assert empty == {("shardbag-shards.json", "GPU memory in use", "A")}
    assert metrics_in(QUERIES[empty.pop()]) == GPU_METRICS


def test_panels_show_the_real_load(server):
    def panel(board, title, label):
        series = server.query(filled(QUERIES[f"shardbag-{board}.json", title, "A"]))
        return {labels[label]: value for labels, value in series}

    empty = panel("service", "Empty bags", "feature")
    assert empty == pytest.approx({"user": 0, "history": 0.25, "sku": 0})
    assert panel("shards", "Live replicas", "shard") == {"0": 1, "1": 1}
    sizes = panel("shards", "Largest tables", "table")
    assert (sizes["user"], sizes["item"]) == (300 * 32, 200 * 32) and sizes["sku"] >= 32
    assert set(panel("service", "Cores in use", "instance")) == {"ctr-router-0"}
    assert set(panel("shards", "Cores in use", "instance")) == {"ctr-a-0-0", "ctr-a-1-0"}


def test_panels_keep_the_models_of_a_root_apart(root):
    def panel(board, title, label="model", model=".*"):
        series = root.query(filled(QUERIES[f"shardbag-{board}.json", title, "A"], model))
        return {labels[label]: value for labels, value in series}

    assert panel("service", "Version") == {"ctr": 1, "feed": 2}
    assert panel("shards", "Versions", model="ctr|feed") == {"ctr": 1, "feed": 2}
    assert panel("service", "Available") == {"ctr": 1, "feed": 1, "damaged": 0}
    assert panel("shards", "Largest tables", "table")["user"] == 300 * 32


def test_the_model_variable_narrows_exactly_the_metrics_that_have_a_model(root):
    for query in QUERIES.values():
        for metric, selector in re.findall(r"(shardbag_\w+){(.*?)}", query):
            has_model = any("model" in labels for labels, _ in root.query(metric))
            assert ("$model" in selector) == has_model, metric


def test_a_damaged_model_alerts_by_name(root):
    expected = {("ShardbagModelUnavailable", "damaged"), ("ShardbagVersionNotLoaded", "damaged")}

    def about_models():
        labels = [each["labels"] for each in root.get("alerts")["alerts"]]
        # Whether lookups are slow is up to the machine.
        named = {(each["alertname"], each["model"]) for each in labels if "model" in each}
        return {each for each in named if each[0] != "ShardbagSlowLookups"}

    eventually(lambda: about_models() == expected, "the damaged model's alerts are pending")
    assert root.query('ALERTS{alertname="ShardbagShardDown"}') == []


def test_legends_name_labels_that_their_queries_return(server):
    for board in BOARDS.values():
        for target in (each for panel in board["panels"] for each in panel.get("targets", ())):
            wanted = set(re.findall(r"{{(\w+)}}", target.get("legendFormat", "")))
            for labels, _ in server.query(filled(target["expr"])):
                assert wanted <= labels.keys(), target


def test_dashboard_variables_find_the_release(server):
    for board in BOARDS.values():
        found = {}
        for variable in board["templating"]["list"][1:]:
            series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
            found[variable["name"]] = {labels[label] for labels, _ in server.query(filled(series))}
        assert found == {"namespace": {"serving"}, "job": {"ctr"}, "model": {"ctr"}}


def test_the_gpu_metrics_are_those_that_a_shard_with_a_gpu_reports():
    def names(device_memory):
        loaded = MagicMock()
        loaded.pooler.device_memory.return_value = device_memory
        model = MagicMock(versions=MagicMock(held={1: loaded}, withdrawn=set()))
        metrics = ShardMetrics(CollectorRegistry(), 0, 1, MagicMock(all=[model]))
        return {family.name for family in metrics.collect()}

    assert names((3, 4)) - names(None) == GPU_METRICS


def test_rules_use_real_metrics_and_record_data(server):
    scraped = set(server.get("label/__name__/values"))
    rules = [rule for group in server.get("rules")["groups"] for rule in group["rules"]]
    assert metrics_in(" ".join(rule["query"] for rule in rules)) - scraped == GPU_METRICS
    for rule in rules:
        assert rule["health"] == "ok", rule
        if rule["type"] == "recording":
            eventually(lambda rule=rule: server.query(rule["name"]), f"{rule['name']} has data")


def test_the_manual_lists_exactly_the_metrics_that_exist(server):
    families = {name for name in server.get("metadata") if name.startswith("shardbag_")}
    manual = (ROOT / "docs" / "operations" / "monitoring.md").read_text()
    listed = metrics_in(" ".join(re.findall(r"^\| (`shardbag_[^|]+)\|", manual, re.MULTILINE)))
    assert listed == families | GPU_METRICS


def test_killing_a_shard_fires_its_alert(tmp_path):
    with monitored_cluster(tmp_path) as (server, pods):

        def alerts():
            found = server.get("alerts")["alerts"]
            return [each for each in found if each["labels"]["alertname"] == "ShardbagShardDown"]

        assert alerts() == []
        pods["ctr-a-1-0"].process.kill()
        eventually(lambda: any(each["state"] == "firing" for each in alerts()), "it fires")
        (alert,) = alerts()
        assert alert["annotations"]["summary"] == "Shard 1 has no live replica."
        assert (alert["labels"]["namespace"], alert["labels"]["job"]) == ("serving", "ctr")
