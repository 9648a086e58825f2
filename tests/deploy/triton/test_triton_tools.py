"""NVIDIA's own tritonclient and perf_analyzer call the router. TorchRec is the reference."""

import csv
import json
import platform
import shlex
import sys
import sysconfig

import numpy as np
import pytest

from tests.deploy.support.tools import call
from tests.support.cluster import ROOT, Cluster, environment, router
from tests.support.documented import code_blocks
from tests.support.kserve import MIXED, WORDS, jagged, tensor, write_models
from tests.support.torchrec_reference import pool_with_torchrec

TOOLS = ROOT / ".tools/triton"
PYTHON = TOOLS / "bin/python"
CLIENT, ANALYZER = "tritonclient[grpc,http]==2.76.0", "perf-analyzer==2.60.0"
MACHINE = platform.machine()


@pytest.fixture(scope="module", autouse=True)
def tools():
    stamp, wanted = TOOLS / ".installed", f"{CLIENT} {ANALYZER}"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    call(sys.executable, "-m", "venv", "--clear", TOOLS)
    install = PYTHON, "-E", "-m", "pip", "install"
    call(*install, CLIENT)
    # perf_analyzer needs glibc 2.38, which Debian 12 lacks, so it gets libraries of its own.
    wheel = f"--platform=manylinux_2_38_{MACHINE}", "--only-binary=:all:", "--no-deps"
    call(*install, *wheel, f"--target={TOOLS / 'analyzer'}", ANALYZER)
    sysroot = f"sysroot_linux-{MACHINE.removeprefix('x86_')}=2.39"
    create = "micromamba", "create", "--yes", "--override-channels", "--channel=conda-forge"
    call(*create, f"--prefix={TOOLS / 'libraries'}", sysroot, "libstdcxx", "openssl", "libzlib")
    stamp.write_text(wanted)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(write_models(tmp_path_factory.mktemp("root")), 2) as running:
        yield running


def address_of(process, protocol):
    return process.address if protocol == "grpc" else process.http.removeprefix("http://")


@pytest.fixture(params=[("grpc", True), ("http", True), ("http", False)], ids=str)
def tritonclient(request, cluster):
    protocol, is_binary = request.param

    def run(*calls):
        job = json.dumps([protocol, address_of(cluster.router, protocol), is_binary, calls])
        return json.loads(call(PYTHON, "-E", ROOT / "tests/deploy/triton/caller.py", input=job))

    return run


def test_answers_are_torchrecs(tritonclient):
    keys = ["cut", "shared", "scored"]
    features, weights = MIXED.request(np.random.default_rng(0), 700, keys)
    inputs = jagged(features, weights) + jagged({"steps": [[3, 1]] + [[]] * 699}, datatype="INT32")
    mixed = {"model_name": "mixed", "inputs": inputs}
    words = [tensor("word", "BYTES", [*WORDS[:3], "unknown"], [2, 2])]
    whole, some, empty, strings = tritonclient(
        ("infer", mixed | {"request_id": "mine", "priority": 1, "timeout": 30_000_000}),
        ("infer", mixed | {"model_version": "1", "outputs": ["steps.lengths", "scored"]}),
        ("infer", mixed | {"inputs": jagged({"steps": [[]]})}),
        ("infer", {"model_name": "words", "inputs": words}),
    )
    pooled = pool_with_torchrec(MIXED, features, weights)
    expected = {
        each.name: pooled[each.table.name, each.feature]
        for each in MIXED.schema.outputs
        if each.feature in keys
    }
    expected |= {"steps.values": MIXED.rows["steps"][[3, 1]], "steps.lengths": [2] + [0] * 699}
    assert (whole["version"], whole["id"], list(whole["outputs"])) == ("1", "mine", list(expected))
    assert list(some["outputs"]) == ["steps.lengths", "scored"]
    for name, values in [*whole["outputs"].items(), *some["outputs"].items()]:
        np.testing.assert_allclose(values, expected[name], atol=1e-5)
    assert empty["outputs"] == {"steps.values": [], "steps.lengths": [0]}
    assert strings["outputs"] == {"word": [[3, 3], [3, 3]]}


def test_health_metadata_and_errors(tritonclient):
    ctr = {"model_name": "ctr"}
    user = ctr | {"inputs": jagged({"user": [[7]]})}
    *flags, server, model, config, outside, classified, missing = tritonclient(
        ("is_server_live", {}),
        ("is_server_ready", {}),
        ("is_model_ready", ctr),
        ("is_model_ready", ctr | {"model_version": "2"}),
        ("get_server_metadata", {}),
        ("get_model_metadata", ctr),
        ("get_model_config", ctr),
        ("infer", ctr | {"inputs": jagged({"user": [[10]]})}),
        ("infer", user | {"outputs": ["user"], "class_count": 1}),
        ("infer", user | {"model_name": "other"}),
    )
    assert flags == [True, True, True, False]
    assert (server["name"], model["name"], model["versions"]) == ("shardbag", "ctr", ["1"])
    assert [each["name"] for each in model["outputs"]] == ["user", "history", "tags"]
    first = config.get("config", config)["input"][0]
    assert first == first | {"name": "user.values", "data_type": "TYPE_INT64", "optional": True}
    assert "id 10 (sample 0) is outside table 'user'" in outside
    assert "'classification', which is not supported" in classified
    assert "model 'other' is not served" in missing


@pytest.mark.parametrize("order", ["{theirs}; {ours}", "{ours}; {theirs}"])
def test_the_manuals_example_runs_beside_our_own_client_and_router(cluster, order):
    ours = (
        f"import site; site.addsitedir({sysconfig.get_path('purelib')!r}); "
        "import shardbag.router.kserve.grpc_front as front; front._service()"
    )
    code = [
        order.format(ours=ours, theirs="import tritonclient.grpc"),
        code_blocks("clients/kserve.md", "python")[0].replace("127.0.0.1:50051", cluster.address),
        f"import shardbag; client = shardbag.Client({cluster.address!r}, 30)",
        "print(client.lookup({'history': [[3, 4], []]}, model='ctr').values.tolist(), 1)",
    ]
    printed = call(PYTHON, "-c", "\n".join(code), env=environment())
    assert printed == "[[4.5, 4.5], [0.0, 0.0]] 1\n" * 2


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_perf_analyzer_runs_as_the_manual_says(cluster, tmp_path, protocol):
    glibc = TOOLS / f"libraries/{MACHINE}-conda-linux-gnu/sysroot/lib64"
    loader = next(glibc.glob("ld-linux-*")), "--library-path", f"{glibc}:{TOOLS}/libraries/lib"
    (tmp_path / "inputs.json").write_text(code_blocks("clients/kserve.md", "json")[2])
    (tmp_path / "token").write_text("secret")
    headers = {"authorization": "Bearer secret"}
    with router(cluster.shards, f"--token-file={tmp_path / 'token'}").wait_ready() as guarded:
        target = f"{protocol} -u {address_of(guarded, protocol)}"
        command = code_blocks("clients/kserve.md", "sh")[0].replace(
            "grpc -u 127.0.0.1:50051", target
        )
        name, *flags = shlex.split(command)
        flags += ["-H", "authorization:Bearer secret", "--request-count=200", "-f", "out.csv"]
        call(*loader, TOOLS / "analyzer/perf_analyzer/bin" / name, *flags, cwd=tmp_path, timeout=60)
        metrics = guarded.request("/metrics", headers=headers)[1].splitlines()
    (row,) = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert float(row["Inferences/Second"]) > 0
    counted = [m for m in metrics if m.startswith("shardbag_requests_total") and m[-4:] != " 0.0"]
    assert counted == ['shardbag_requests_total{model="ctr",outcome="ok"} 200.0']
