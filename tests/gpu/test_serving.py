"""Real shards on the device that SHARDBAG_TEST_DEVICE names: the CPU, unless it says cuda.

These run from a bare checkout, with only the base dependencies, pytest, torch and Triton.
"""

import os
import textwrap
from importlib.util import find_spec

import numpy as np
import pytest

from shardbag import Client, Unavailable
from shardbag.model.schema import Table
from tests.support.cluster import environment, router, run, serve, shard
from tests.support.models import Reference, mixed_model

DEVICE = os.environ.get("SHARDBAG_TEST_DEVICE", "cpu")
KERNEL = "auto" if DEVICE == "cuda" or find_spec("fbgemm_gpu") else "triton"
ON_DEVICE = [f"--device={DEVICE}", f"--kernel={KERNEL}"]
MODEL = mixed_model()
# Triton's interpreter takes seconds for each table.
TINY = Reference([Table("item", 4, 2, ("item",), "mean", dtype="int8")])


@pytest.fixture(scope="module")
def model_dir(tmp_path_factory):
    return MODEL.write(tmp_path_factory.mktemp("models") / "mixed")


def at_start_up(folder, code):
    """An environment in which Python, in every process, first runs `code`."""
    (folder / "sitecustomize.py").write_text(textwrap.dedent(code))
    return {"PYTHONPATH": os.pathsep.join([str(folder), environment()["PYTHONPATH"]])}


def check_lookups(model, address, batch_sizes, tolerance=1e-5):
    random = np.random.default_rng(0)
    with Client(address, timeout=100) as client:
        for batch_size in batch_sizes:
            features, weights = model.request(random, batch_size)
            model.check(client.lookup(features, weights), features, weights, tolerance)


def devices_and_kernels(address):
    """The last two columns of `shardbag status`."""
    done = run("status", address)
    assert done.returncode == 0, done.stderr
    _, headings, *rows = (line.split() for line in done.stdout.splitlines())
    assert headings[-2:] == ["device", "kernel"]
    return [(row[-2].partition(":")[0], row[-1]) for row in rows]


def test_lookups_through_two_shards_on_the_device(model_dir):
    with serve(model_dir, "--shards=2", *ON_DEVICE) as server:
        first, second = devices_and_kernels(server.address)
        assert first == second
        assert first in [(DEVICE, "fbgemm"), (DEVICE, "triton")]
        is_interpreted = first == ("cpu", "triton")
        # FBGEMM dequantizes in fp16 on a GPU.
        tolerance = 2e-2 if first == ("cuda", "fbgemm") else 1e-5
        check_lookups(MODEL, server.address, [1, 5 if is_interpreted else 300], tolerance)


@pytest.mark.parametrize(
    ("device", "variables"),
    [("cpu", {"TRITON_INTERPRET": "1"}), (DEVICE, {})],
    ids=["TRITON_INTERPRET", "on the device"],
)
@pytest.mark.heavy
def test_triton_serves_without_fbgemm(tmp_path, device, variables):
    model_dir = TINY.write(tmp_path / "tiny")
    env = at_start_up(tmp_path, "import sys; sys.modules['fbgemm_gpu'] = None") | variables
    refused = run("serve", model_dir, f"--device={device}", "--kernel=fbgemm", env=env)
    assert "a shard needs FBGEMM" in refused.stderr
    with serve(model_dir, f"--device={device}", "--kernel=triton", env=env) as server:
        assert devices_and_kernels(server.address) == [(device, "triton")]
        check_lookups(TINY, server.address, [3])


def test_cuda_without_a_gpu_is_an_error(model_dir):
    options = ["--device=cuda", "--port=0", "--http-port=0", "--log-level=error"]
    done = run("serve", model_dir, *options, env={"CUDA_VISIBLE_DEVICES": ""})
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.splitlines()[-1].startswith("error: shard 0: --device cuda needs a GPU")
    assert "Traceback" not in done.stderr


FAULT_ON_REQUEST = """
    from pathlib import Path
    from shardbag_shards.kernels import host, interface
    from shardbag_shards.kernels.gpu import pooler as gpu

    def faulty(pool):
        def pool_or_fail(self, *arguments):
            if Path(__file__).with_name("fault").exists():
                raise interface.DeviceFault("an illegal memory access was encountered")
            return pool(self, *arguments)
        return pool_or_fail

    for pooler in (host.HostPooler, gpu.GpuPooler):
        pooler.pool = faulty(pooler.pool)
    """


def test_a_shard_exits_after_a_fault_of_its_device(model_dir, tmp_path):
    env = at_start_up(tmp_path, FAULT_ON_REQUEST)
    with (
        shard(model_dir, 0, 1, *ON_DEVICE, env=env, fork=False) as faulty,
        router([faulty], fork=False) as front,
        Client(front.address, timeout=100) as client,
    ):
        faulty.wait_ready()
        front.wait_ready()
        MODEL.check(client.lookup({"left": [[1, 2]]}), {"left": [[1, 2]]})
        (tmp_path / "fault").touch()
        with pytest.raises(Unavailable, match="shard 0"):
            client.lookup({"left": [[1, 2]]})
        assert faulty.popen.wait(60) == 1
        assert faulty.log().splitlines()[-1] == "error: an illegal memory access was encountered"
