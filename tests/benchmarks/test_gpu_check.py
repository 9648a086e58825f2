"""The GPU check as its users run it, rehearsed on CPU tensors: it passes, and it can fail."""

import json
import os
import subprocess
import sys
import textwrap

import psutil
import pytest
import torch
import yaml
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.models.dlrm import DLRM

from tests.support.cluster import ROOT, wait_until

pytestmark = pytest.mark.heavy
# The kernels' own tests have run already, so one case for each will do.
ONE_CASE = "-k test_the_same_ids_with_other_lengths"
REHEARSAL = ROOT / "benchmarks/gpu_check/rehearsal/sitecustomize.py"
# It takes the rehearsal's place. With --gpu-memory, shards stay on the host; in the swaps, they
# keep every upload; and elsewhere, once the self-check has passed, one sum of each block is wrong.
FAULTS = f"""
import runpy, sys
arguments = " ".join(sys.orig_argv)
if "shard" in sys.orig_argv and "--gpu-memory" not in arguments:
    runpy.run_path({str(REHEARSAL)!r})
    from shardbag_shards.kernels import choose
    from shardbag_shards.kernels.gpu.pooler import GpuPooler
    usual_upload, usual_block, kept = choose.upload, GpuPooler._block, []

    def block(self, call, job):
        sums = usual_block(self, call, job)
        if self.is_warm and not job.bags.stored:
            sums.view(-1)[-1:] += 8
        return sums

    if "/swaps " in arguments:
        choose.upload = lambda *given: kept.append(usual_upload(*given)) or kept[-1]
    else:
        GpuPooler._block = block
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Two small DLRMs of TorchRec's, saved as the trained ones are."""
    folder, pooling = tmp_path_factory.mktemp("data"), {"a": "sum", "b": "mean"}
    torch.manual_seed(0)
    for name, width in (("movielens", 2), ("criteo", 13)):
        tables = [
            EmbeddingBagConfig(20, 16, key, feature_names=[key], pooling=PoolingType(how.upper()))
            for key, how in pooling.items()
        ]
        dlrm = DLRM(EmbeddingBagCollection(tables), width, [32, 16], [32, 1])
        lengths, dense = torch.randint(4, (2 * 30,)), torch.randn(30, width)
        bags = {
            "keys": ["b", "a"],
            "values": torch.randint(20, [lengths.sum()]),
            "lengths": lengths,
        }
        logits = dlrm(dense, KeyedJaggedTensor(**bags)).detach()
        (folder / name).mkdir()
        torch.save(dlrm.state_dict(), folder / name / "model.pt")
        torch.save(bags | {"dense": dense, "logits": logits}, folder / name / "requests.pt")
        config = [{"name": k, "feature_names": [k], "pooling": how} for k, how in pooling.items()]
        (folder / name / "tables.yaml").write_text(yaml.safe_dump({"tables": config}))
    return folder


def gpu_check(folder, parts, *arguments, modules=None):
    """Its exit status, output and report. `modules` are put on its path, and nothing else is."""
    for name, code in (modules or {}).items():
        (folder / f"{name}.py").write_text(code)
    report = folder / "report.json"
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--device=cpu", f"--report={report}"]
    command += ["--seconds=1500", *arguments, "--parts", *parts.split()]
    env = os.environ | {"PYTHONPATH": str(folder), "PYTEST_ADDOPTS": ONE_CASE}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    print(done.stdout, done.stderr, report.with_suffix(".log").read_text())
    return done.returncode, done.stdout, json.loads(report.read_text())


@pytest.fixture(scope="module")
def faulty_report(tmp_path_factory, data):
    folder, parts = (
        tmp_path_factory.mktemp("faulty"),
        "real-models updates swaps gpu-memory serving",
    )
    status, _, report = gpu_check(
        folder, parts, f"--data={data}", modules={"sitecustomize": FAULTS}
    )
    assert (status, report["result"]) == (1, "failed")
    return report


def reason(report, part, status="failed"):
    assert report["parts"][part]["status"] == status
    return report["parts"][part]["reason"]


def test_a_rehearsal_passes_and_says_that_it_is_one(tmp_path, data):
    names = "kernel-tests kernel-speed real-models updates swaps gpu-memory serving single"
    status, output, report = gpu_check(tmp_path, names, f"--data={data}")
    assert (status, report["result"], report["rehearsal"]) == (0, "incomplete", True)
    assert reason(report, "shard-tests", "skipped") == "--parts left it out"
    figures = {}
    for name in ["machine", *names.split()]:
        assert reason(report, name, "passed") == ""
        assert "rehearsal" in report["parts"][name]["label"]
        figures[name] = report["parts"][name]["figures"]
    assert "a rehearsal on CPU tensors" in output
    assert {goal["status"] for goal in report["goals"]} == {"not measured"}
    assert figures["machine"]["versions"]["torch"] == torch.__version__
    assert figures["kernel-tests"]["passed"] == {"fbgemm": 1, "triton": 1}
    assert figures["real-models"]["criteo"]["samples"] == 30
    assert figures["swaps"]["swaps"] == len(figures["swaps"]["bytes_after_each"]) == 10
    assert figures["gpu-memory"]["gpu_row_bytes"] == figures["gpu-memory"]["planned_gpu_bytes"]
    timings = figures["serving"]["timings"] + figures["single"]["timings"]
    assert [row["mode"] for row in timings] == ["direct", "routed", "direct-local", "single"]
    assert all(row["samples_per_second"] > 0 for row in timings)


@pytest.mark.parametrize(
    ("part", "start"),
    [
        ("real-models", "movielens's routed sums are wrong"),
        ("updates", "an answer of version 1 is wrong"),
        ("swaps", "memory grew by"),
        ("gpu-memory", "not every shard holds rows on its GPU"),
        ("serving", "a direct answer is wrong"),
    ],
)
def test_a_fault_fails_its_part_and_stops_no_other(faulty_report, part, start):
    assert reason(faulty_report, part).startswith(start)


def test_an_installed_kernel_that_is_skipped_fails(tmp_path):
    broken = {"fbgemm_gpu": "import a_library_that_is_missing"}
    status, _, report = gpu_check(tmp_path, "kernel-tests kernel-speed", modules=broken)
    assert status == 1
    assert report["parts"]["kernel-tests"]["figures"]["passed"] == {"triton": 1}
    assert "[fbgemm-gpu_code_on_cpu] was skipped" in reason(report, "kernel-tests")
    assert reason(report, "kernel-speed").startswith("fbgemm is installed, but does not run")


def test_parts_that_lack_something_are_skipped_loudly(tmp_path):
    absent = {"sitecustomize": "import sys; sys.modules.update(torchrec=None, fbgemm_gpu=None)"}
    parts = "real-models gpu-memory single"
    status, output, report = gpu_check(tmp_path, parts, f"--data={tmp_path}", modules=absent)
    assert (status, report["result"]) == (0, "incomplete")
    for part, lack in zip(parts.split(), ["model.pt", "FBGEMM", "TorchRec"], strict=True):
        assert lack in reason(report, part, "skipped")
        assert f"SKIPPED  {part}" in output


def test_a_part_that_hangs_is_ended_with_its_children(tmp_path):
    hang = f"""
        import subprocess, time
        child = subprocess.Popen(["sleep", "100"])
        open({str(tmp_path / "pid")!r}, "w").write(str(child.pid))
        time.sleep(100)
        """
    modules = {"torch": textwrap.dedent(hang)}
    status, _, report = gpu_check(tmp_path, "swaps", "--seconds=14", modules=modules)
    assert status == 1
    assert reason(report, "machine") == "it did not finish within 4 s"
    assert report["parts"]["machine"]["figures"]["versions"]["numpy"]
    assert reason(report, "swaps", "skipped") == "the part 'machine' failed"

    def has_ended():
        try:
            return psutil.Process(int((tmp_path / "pid").read_text())).status() == "zombie"
        except psutil.NoSuchProcess:
            return True

    wait_until(has_ended, "the part's child has ended")


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_the_real_check_fails(tmp_path):
    status, _, report = gpu_check(tmp_path, "swaps", "--device=cuda")
    assert (status, report["rehearsal"]) == (1, False)
    assert reason(report, "machine").startswith("--device cuda needs a GPU")
