"""The chart's pods, run as local processes."""

import json
from dataclasses import replace

import httpx
import numpy as np
import obstore
import pytest

import shardbag
from shardbag.base.errors import Unauthenticated
from shardbag.store.directory import ModelDirectory
from tests.deploy.support import credentials
from tests.deploy.support.credentials import TOKEN, Credentials
from tests.deploy.support.local_pods import LocalPods
from tests.deploy.support.s3 import aws_variables, seaweedfs
from tests.deploy.support.tools import CHART, CLAIM, render
from tests.support.cluster import wait_until
from tests.support.models import mixed_model

MODEL = mixed_model()
REQUEST = MODEL.request(np.random.default_rng(0), 16)
# Neither YAML nor the kubelet may read anything into it.
PATH = 'daily: "ctr" #1 $(SITE) $$'


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    return Credentials("shardbag.serving.svc", tmp_path_factory.mktemp("keys"))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, keys):
    models = tmp_path_factory.mktemp("models")
    MODEL.write(models / PATH)
    values = {
        "model": {"path": PATH},
        "shards": {"extraEnv": [{"name": "SITE", "value": "elsewhere"}]},
    }
    # With this name, Kubernetes would set SHARDBAG_PORT for the routers' Service.
    flags = [f"--values={CHART / 'values-cpu.yaml'}"]
    documents = render(CLAIM, credentials.VALUES, values, release="shardbag", flags=flags)
    pods = LocalPods(documents, tmp_path_factory.mktemp("pods"), keys.secrets, {"models": models})
    with pods.started():
        yield pods


def routers(cluster, service="shardbag-routers"):
    return list(cluster.endpoints(service, "grpc").values())


def test_every_pod_passes_its_probes(cluster):
    kinds = "startup", "readiness", "liveness"
    statuses = [[pod.probe(kind) for kind in kinds] for pod in cluster.pods.values()]
    assert statuses == [[200] * 3] * 6


@pytest.mark.parametrize("direct", [False, True])
def test_each_router_answers_a_lookup(cluster, keys, direct):
    assert len(routers(cluster)) == 2
    assert routers(cluster, "shardbag") == routers(cluster)
    for address in routers(cluster):
        with shardbag.Client(
            address, tls=keys.tls, token=TOKEN, direct=direct, timeout=60
        ) as client:
            MODEL.check(client.lookup(*REQUEST), *REQUEST)


def test_a_caller_needs_both_the_token_and_a_certificate(cluster, keys):
    address, anonymous = routers(cluster)[0], replace(keys.tls, cert=None, key=None)
    with shardbag.Client(address, tls=keys.tls, timeout=60) as c, pytest.raises(Unauthenticated):
        c.lookup(*REQUEST)
    with shardbag.Client(address, tls=anonymous, token=TOKEN) as c, pytest.raises(shardbag.Error):
        c.lookup(*REQUEST)


def test_logs_are_json(cluster):
    for pod in cluster.pods.values():
        first = json.loads(pod.log.read_text().splitlines()[0])
        slot = pod.labels.get("shardbag/slot")
        assert first["process"] == ("router" if slot is None else f"shard {slot}")


def test_a_volume_is_served_from_the_cache_if_asked(tmp_path):
    values = {
        "model": {"cache": {"forVolume": True}},
        "shards": {"replicas": 1, "groups": [{"name": "a", "count": 1}]},
        "router": {"replicas": 1},
    }
    MODEL.write(tmp_path / "ctr")
    with LocalPods(render(CLAIM, values), tmp_path, claims={"models": tmp_path}).started() as pods:
        with shardbag.Client(routers(pods, "ctr")[0], timeout=60) as client:
            MODEL.check(client.lookup(*REQUEST), *REQUEST)
        assert list((pods.pods["ctr-a-0-0"].folder / "cache").iterdir())


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    """The Secret that opens a real S3 server."""
    with (
        pytest.MonkeyPatch.context() as monkeypatch,
        seaweedfs(tmp_path_factory.mktemp("s3"), monkeypatch) as port,
    ):
        yield {"bucket": aws_variables(port)}


def test_a_model_in_object_storage_is_served(tmp_path, bucket):
    values = {
        "model": {"url": "s3://models/ctr", "credentialsSecret": "bucket"},
        "shards": {"replicas": 1},
        "router": {"replicas": 1},
    }
    MODEL.write("s3://models/ctr")
    with LocalPods(render(values), tmp_path, bucket).started() as pods:
        with shardbag.Client(routers(pods, "ctr")[0], timeout=60) as client:
            MODEL.check(client.lookup(*REQUEST), *REQUEST)
        assert list((pods.pods["ctr-a-0-0"].folder / "cache").iterdir())


def test_models_come_and_go_in_a_root_in_object_storage(tmp_path, bucket):
    root, default = "s3://models/shop", "ctr: $(AWS_REGION)"
    models = {default: MODEL, "old": mixed_model(seed=1), "new": mixed_model(seed=2)}
    source = {"url": root, "credentialsSecret": "bucket", "pollSeconds": 0.2}
    values = {
        "model": source | {"root": True, "default": default},
        "shards": {"replicas": 1},
        "router": {"replicas": 1},
    }
    for name in (default, "old"):
        models[name].write(f"{root}/{name}")
    with (
        LocalPods(render(values), tmp_path, bucket).started() as pods,
        shardbag.Client(routers(pods, "ctr")[0], timeout=60) as client,
    ):
        url = f"http://{pods.pods['ctr-router-0'].address('http')}/v1/models"

        def serves(*names):
            MODEL.check(client.lookup(*REQUEST), *REQUEST)  # The default answers throughout.
            listed = httpx.get(url, trust_env=False, timeout=60).json()["models"]
            return listed == [{"name": name, "version": 1, "problem": ""} for name in names]

        def check(name):
            models[name].check(client.lookup(*REQUEST, model=name), *REQUEST)

        assert serves(default, "old")
        check("old")

        models["new"].write(f"{root}/new")
        wait_until(lambda: serves(default, "new", "old"), "the new model is served")
        check("new")

        store = ModelDirectory(f"{root}/old").files.store
        obstore.delete(store, [each["path"] for each in store.list().collect()])
        wait_until(lambda: serves(default, "new"), "the old model is gone")
        with pytest.raises(shardbag.NotFound, match="'old' is not served"):
            check("old")
        check("new")


def test_a_router_moves_to_the_other_group_when_its_own_stops(tmp_path):
    MODEL.write(tmp_path / "ctr")
    groups = [{"name": "a", "count": 1}, {"name": "b", "count": 2}]
    values = {
        "shards": {"replicas": 1, "groups": groups},
        "router": {"replicas": 1},
        "drain": {"delaySeconds": 0},
    }
    with (
        LocalPods(render(CLAIM, values), tmp_path, claims={"models": tmp_path}).started() as pods,
        shardbag.Client(routers(pods, "ctr")[0], timeout=60) as client,
    ):

        def states():
            return sorted(replica["state"] for replica in client.status()["replicas"])

        # They start together, so the router may have found either group complete first.
        count = client.status()["num_shards"]
        both = ["serving"] * count + ["standby"] * (3 - count)
        wait_until(lambda: states() == both, "the router has both groups")
        for pod in pods.pods.values():
            if pod.labels.get("shardbag/group") == "ab"[count - 1]:
                pod.process.terminate()
                assert pod.process.wait(60) == 0
        MODEL.check(client.lookup(*REQUEST), *REQUEST)
        assert client.status()["num_shards"] == 3 - count
