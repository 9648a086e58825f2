"""The Compose file, as far as it can be checked without a container engine."""

import json
import os
import re
from contextlib import ExitStack, contextmanager

import pytest
import yaml

from tests.deploy.support.tools import ROOT, call
from tests.support.cluster import Process
from tests.support.models import mixed_model

FOLDER = ROOT / "deploy" / "compose"
MODEL = mixed_model()


def configured(*files, **variables):
    command = "docker-compose", *(f"--file={FOLDER / f}" for f in files), "config", "--format=json"
    return json.loads(call(*command, env=os.environ | variables))["services"]


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    model_dir = MODEL.write(tmp_path_factory.mktemp("models") / "ctr")
    return configured("compose.yaml", MODEL_DIR=str(model_dir))


def test_its_files_and_build_targets_exist(services):
    for service in services.values():
        for volume in service.get("volumes", ()):
            assert os.path.exists(volume["source"])
        if build := service.get("build"):
            dockerfile = (ROOT / build["context"] / build["dockerfile"]).read_text()
            assert build["target"] in re.findall(r"^FROM .+ AS (.+)$", dockerfile, re.MULTILINE)


def test_it_publishes_ports_on_loopback_only(services):
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}


def test_prometheus_scrapes_every_server_and_finds_its_rules(services, tmp_path):
    for volume in services["prometheus"]["volumes"]:
        (tmp_path / os.path.basename(volume["target"])).symlink_to(volume["source"])
    config = tmp_path / "prometheus.yml"
    assert "1 rule files found" in call("promtool", "check", "config", config)
    (job,) = yaml.safe_load(config.read_text())["scrape_configs"]
    servers = [f"{name}:8080" for name, service in services.items() if "build" in service]
    assert (job["job_name"], job["static_configs"]) == ("shardbag", [{"targets": servers}])


@contextmanager
def started(services):
    with ExitStack() as stack:
        flags = {}
        for name in ("shard-0", "shard-1"):
            (volume,) = services[name]["volumes"]
            mounts = {volume["target"]: volume["source"]}
            command = [mounts.get(word, word) for word in services[name]["command"]]
            shard = stack.enter_context(Process(*command))
            flags[f"--shard={name}:50051"] = f"--shard={shard.address}"
        verb, *shards = services["router"]["command"]
        yield stack.enter_context(Process(verb, *(flags[flag] for flag in shards))).wait_ready()


def check(router, reference, **fields):
    features = {"left": [[3, 4]], "right": [[299]]}
    (values,) = router.json("/v1/lookup", {"features": features} | fields)["values"]
    assert values == pytest.approx(reference.values(features)[0], abs=1e-5)


def test_its_commands_form_a_cluster(services):
    with started(services) as router:
        check(router, MODEL)


@pytest.mark.parametrize("default", ["", "ctr"])
def test_with_the_second_file_it_serves_a_root(tmp_path, default):
    MODEL.write(tmp_path / "ctr")
    (other := mixed_model(seed=1)).write(tmp_path / "feed")
    root = configured("compose.yaml", "root.yaml", MODEL_DIR=str(tmp_path), DEFAULT_MODEL=default)
    with started(root) as router:
        assert router.json("/v1/shards")["default_model"] == default
        check(router, MODEL, model=None if default else "ctr")
        check(router, other, model="feed")
