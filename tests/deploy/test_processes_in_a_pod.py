"""The chart's pods with several shard processes in each, run as local processes on the CPU."""

import json
from contextlib import contextmanager
from copy import deepcopy

import httpx
import numpy as np
import psutil
import pytest

import shardbag
from tests.deploy.support import credentials
from tests.deploy.support.credentials import TOKEN, Credentials
from tests.deploy.support.local_pods import LocalPods
from tests.deploy.support.prometheus import prometheus
from tests.deploy.support.release import eventually
from tests.deploy.support.tools import CLAIM, of_kind, render
from tests.deploy.test_monitoring import QUERIES, VALUES, filled, scrape_config
from tests.support.models import mixed_model

MODEL = mixed_model()
REQUEST = MODEL.request(np.random.default_rng(0), 64)


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    return Credentials("ctr.serving.svc", tmp_path_factory.mktemp("keys"))


@pytest.fixture(scope="module")
def documents():
    groups = [{"name": "a", "count": 4, "processes": 2}]
    return render(CLAIM, credentials.VALUES, VALUES, {"shards": {"groups": groups}})


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, documents, keys):
    folder = tmp_path_factory.mktemp("pods")
    MODEL.write(folder / "ctr")
    with LocalPods(documents, folder, keys.secrets, {"models": folder}).started() as pods:
        yield pods


@contextmanager
def client_of(cluster, keys, **options):
    address = cluster.pods["ctr-router-0"].address("grpc")
    with shardbag.Client(address, tls=keys.tls, token=TOKEN, timeout=60, **options) as client:
        yield client


def shards_of(pod):
    children = psutil.Process(pod.process.pid).children()
    return sorted(children, key=lambda child: [w for w in child.cmdline() if "--index=" in w])


def complaint(pod, path, scheme="https"):
    url = f"{scheme}://{pod.address('http')}{path}"
    response = httpx.get(url, verify=False, trust_env=False, timeout=60)
    assert response.status_code == (503 if "error" in response.json() else 200)
    return response.json().get("error")


@pytest.mark.parametrize("direct", [False, True])
def test_lookups_are_exact(cluster, keys, direct):
    with client_of(cluster, keys, direct=direct, local_bytes=0) as client:
        MODEL.check(client.lookup(*REQUEST), *REQUEST)
        replicas = client.status()["replicas"]
    pods = cluster.pods["ctr-a-0-0"], cluster.pods["ctr-a-2-0"]
    addresses = [pod.address(port) for pod in pods for port in ("grpc", "grpc-1")]
    assert {each["status"]["slot"]: each["address"] for each in replicas} == dict(
        enumerate(addresses)
    )


def test_each_line_of_the_log_names_its_process(cluster):
    lines = cluster.pods["ctr-a-2-0"].log.read_text().splitlines()
    assert {json.loads(line)["process"] for line in lines} == {"shards 2-3", "shard 2", "shard 3"}


def test_prometheus_tells_the_processes_apart(tmp_path, cluster, documents, keys):
    configs = []
    for endpoint in of_kind(documents, "ServiceMonitor")["ctr"]["spec"]["endpoints"]:
        narrowed = deepcopy(documents)
        of_kind(narrowed, "ServiceMonitor")["ctr"]["spec"]["endpoints"] = [endpoint]
        configs.append(scrape_config(narrowed, cluster, keys) | {"job_name": endpoint["port"]})
    rules = of_kind(documents, "PrometheusRule")["ctr"]["spec"]
    instances = ["ctr-a-0-0:8081", "ctr-a-0-0:8082", "ctr-a-2-0:8081", "ctr-a-2-0:8082"]
    expected = {str(slot): instance for slot, instance in enumerate(instances)}
    with (
        prometheus(tmp_path, configs[0], rules, configs[1:]) as server,
        client_of(cluster, keys, local_bytes=0) as client,
    ):

        def shown(query):
            client.lookup(*REQUEST)
            return {labels["shard"]: labels.get("instance") for labels, _ in server.query(query)}

        for title in ("Rows looked up", "Cores in use", "Rows held", "Resident memory"):
            query = filled(QUERIES["shardbag-shards.json", title, "A"])
            eventually(lambda query=query: shown(query) == expected, f"{title} shows each process")
        recorded = "job_shard:shardbag_shard_ids:rate5m"
        eventually(lambda: shown(recorded).keys() == expected.keys(), "each slot has its rate")
        eventually(lambda: len(server.query("up == 1")) == 7, "every target is up")
        assert len(server.query("up")) == 7


def test_a_pod_is_alive_only_while_every_process_answers(cluster):
    pod = cluster.pods["ctr-a-2-0"]
    hung = shards_of(pod)[1]
    hung.suspend()
    try:
        assert complaint(pod, "/healthz") == "shard 3: it does not answer"
    finally:
        hung.resume()
    assert (pod.probe("liveness"), pod.probe("readiness")) == (200, 200)


def test_a_pod_drains_as_one_and_fails_as_one(tmp_path):
    values = {
        "model": {"path": "", "root": True, "default": "ctr", "cache": {"forVolume": True}},
        "shards": {"groups": [{"name": "a", "count": 2, "processes": 2}]},
        "router": {"replicas": 1},
        "drain": {"delaySeconds": 15},
    }
    MODEL.write(tmp_path / "root" / "ctr")
    pods = LocalPods(render(CLAIM, values), tmp_path, claims={"models": tmp_path / "root"})
    failing, draining, router = pods.pods.values()
    with (
        pods.started(),
        shardbag.Client(router.address("grpc"), timeout=60, local_bytes=0) as client,
    ):
        assert list((failing.folder / "cache").iterdir())
        shards = [*shards_of(failing), *shards_of(draining)]

        shards[1].terminate()  # It turns unready, and serves on.
        eventually(lambda: failing.probe("readiness") == 503, "the pod follows its process")
        assert complaint(failing, "/readyz", "http") == "shard 1: shutting down"
        assert failing.probe("liveness") == 200

        shards[1].kill()
        assert failing.process.wait(60) == 1
        assert failing.log.read_text().endswith("error: shard 1: it was killed by signal 9\n")
        assert drained(failing) == {"shard 1"}  # The other did not wait out the delay.

        draining.process.terminate()
        eventually(lambda: drained(draining) == {"shard 0", "shard 1"}, "both drain")
        assert (draining.probe("readiness"), draining.probe("liveness")) == (503, 200)
        MODEL.check(client.lookup(*REQUEST), *REQUEST)
        assert draining.process.wait(60) == 0
        assert not any(shard.is_running() for shard in shards)


def drained(pod):
    events = [json.loads(line) for line in pod.log.read_text().splitlines() if line[0] == "{"]
    return {event["process"] for event in events if event["message"] == "draining"}
