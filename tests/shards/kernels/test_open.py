"""Choosing a device and a kernel, the self-check, and saying what to install."""

import gc
import logging
import os
import subprocess
import sys
import weakref

import pytest
import torch

from shardbag.base.errors import Error
from shardbag_shards.kernels import choose
from shardbag_shards.kernels.host import HostPooler, view_rows
from shardbag_shards.kernels.interface import DeviceFault
from shardbag_shards.kernels.open import check_installed, open_pooler
from shardbag_shards.kernels.self_check import self_check
from shardbag_shards.kernels.triton import TritonKernel
from tests.shards.kernels.backends import needs_fbgemm
from tests.shards.kernels.rows import counting, job, store

CPU = torch.device("cpu")


@pytest.fixture
def stored(tmp_path):
    return store(tmp_path, [("fp32", counting(1000, 2))])


def spoil(monkeypatch, kernel, change):
    """Pass a kernel's sums through `change(sums, weights)`."""
    prepare = kernel.prepare

    def spoiled(self, pieces):
        pool = prepare(self, pieces)
        return lambda *bags: change(pool(*bags), bags[2])

    monkeypatch.setattr(kernel, "prepare", spoiled)


def fault(sums, weights):
    raise torch.AcceleratorError("CUDA error: no kernel image is available")


@pytest.mark.parametrize("row", [0, 999])
def test_the_self_check_reads_the_first_and_the_last_row(stored, row):
    damaged = stored.buffer.copy()
    damaged[stored.pieces[0].offset + 16 * row :][4:8] = 0
    pooler = HostPooler(TritonKernel(view_rows(damaged), stored.pieces))
    message = rf"'t0' \(fp32, dim 2\): rows \[{row}\] .* gave 0 in column 1 .* not {row + 1}$"
    with pytest.raises(Error, match=message):
        self_check(pooler, stored.buffer, stored.pieces, 1e-5)


@pytest.mark.parametrize(
    "change",
    [
        lambda sums, weights: sums * 1.0001,
        lambda sums, weights: sums * torch.nan,
        lambda sums, weights: sums if weights is None else sums * 2,
        lambda sums, weights: sums * 1.001 if sums.dtype == torch.float16 else sums,
        lambda sums, weights: sums.clamp(min=1e-6),
    ],
    ids=["imprecise", "nan", "weighted", "half", "empty bag"],
)
def test_a_wrong_kernel_stops_the_load(stored, monkeypatch, change):
    spoil(monkeypatch, TritonKernel, change)
    with pytest.raises(Error, match="the triton kernel failed its self-check on cpu"):
        open_pooler(stored.buffer, stored.pieces, device="cpu", kernel="triton")


@needs_fbgemm
def test_auto_prefers_fbgemm(stored):
    assert choose.open_gpu_pooler(stored.buffer, stored.pieces, "auto", CPU).kernel == "fbgemm"
    assert open_pooler(stored.buffer, stored.pieces, device="cpu", kernel="auto").kernel == "fbgemm"


@needs_fbgemm
@pytest.mark.parametrize(
    ("change", "cause"), [(lambda sums, _: sums + 1, "self-check"), (fault, "no kernel image")]
)
def test_auto_on_a_gpu_leaves_a_bad_fbgemm_for_triton(stored, monkeypatch, caplog, change, cause):
    from shardbag_shards.kernels.fbgemm import FbgemmKernel

    spoil(monkeypatch, FbgemmKernel, change)
    with caplog.at_level(logging.INFO):
        pooler = choose.open_gpu_pooler(stored.buffer, stored.pieces, "auto", CPU)
    assert pooler.pool([job([0], [2], [1, 4])])[0].tolist() == [[7, 7]]
    assert cause in caplog.messages[-2]
    assert caplog.messages[-1] == "pooling on cpu with the triton kernel"
    with pytest.raises(Error, match=cause):
        choose.open_gpu_pooler(stored.buffer, stored.pieces, "fbgemm", CPU)


def test_auto_on_a_gpu_needs_no_fbgemm_and_names_every_failure(stored, monkeypatch):
    monkeypatch.setitem(sys.modules, "shardbag_shards.kernels.fbgemm", None)
    assert choose.open_gpu_pooler(stored.buffer, stored.pieces, "auto", CPU).kernel == "triton"
    spoil(monkeypatch, TritonKernel, fault)
    with pytest.raises(DeviceFault, match=r"fbgemm kernel did not start: .*; .*no kernel image"):
        choose.open_gpu_pooler(stored.buffer, stored.pieces, "auto", CPU)


def test_cuda_without_a_gpu_is_an_error(stored, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert choose.choose_gpu("auto", 3) is None
    with pytest.raises(Error, match="--device cuda needs a GPU"):
        open_pooler(stored.buffer, stored.pieces, device="cuda", kernel="triton")


def test_torchs_reason_for_having_no_gpu_is_given(monkeypatch, caplog):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old\n(found version 12080).")

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)
    with pytest.raises(Error, match=r"for CUDA 13.0, can use none .* too old \(found version"):
        choose.choose_gpu("cuda", 0)
    assert [choose.choose_gpu(choice, 0) for choice in ("cpu", "auto", "auto")] == [None] * 3
    (warning,) = caplog.records
    assert warning.levelname == "WARNING" and "pooling on the CPU" in warning.message
    assert "too old" in warning.message


def test_a_library_that_lacks_the_driver_is_named(stored, monkeypatch):
    def load_kernel(*_):
        try:
            raise OSError("libnvidia-ml.so.1: cannot open shared object file")
        except OSError as error:  # As `torch.ops.load_library` does.
            raise OSError("Could not load this library: fbgemm_gpu_config.so") from error

    monkeypatch.setattr(choose, "load_kernel", load_kernel)
    with pytest.raises(Error, match=r"fbgemm_gpu_config.so .*libnvidia-ml.so.1.* the cpu extra"):
        open_pooler(stored.buffer, stored.pieces, device="cpu", kernel="triton")


def test_shards_are_spread_over_the_visible_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    assert [choose.choose_gpu("auto", shard).index for shard in range(5)] == [0, 1, 2, 0, 1]
    assert choose.choose_gpu("cpu", 1) is None


@pytest.mark.parametrize("kernel", [pytest.param("fbgemm", marks=needs_fbgemm), "triton"])
def test_a_dropped_pooler_lets_go_of_the_file(tmp_path, kernel):
    stored = store(tmp_path, [("int4", counting(3, 3))])
    mapping = weakref.ref(stored.buffer)
    pooler = open_pooler(stored.buffer, stored.pieces, device="cpu", kernel=kernel)
    del stored
    assert pooler.pool([job([0], [1], [2])])[0].tolist() == [[3, 3, 3]]
    del pooler
    if kernel == "triton":
        gc.collect()  # The interpreter leaves cycles behind.
    assert mapping() is None


def test_torch_is_imported_late_and_nothing_is_printed_or_set():
    script = """
import os, numpy as np
from shardbag_shards.kernels.interface import StoredPiece
from shardbag_shards.kernels.open import check_installed, open_pooler

check_installed("cpu", "triton")
assert "torch" not in sys.modules
buffer = np.frombuffer(bytes(144), np.uint8)
open_pooler(buffer, [StoredPiece("t", 0, 1, 4, "fp32")], device="cpu", kernel="triton")
assert "fbgemm_gpu" not in sys.modules and "TRITON_INTERPRET" not in os.environ
assert sys.modules["torch"].get_num_threads() == 1
"""
    command = [sys.executable, "-c", f"import sys; sys.path = {sys.path}{script}"]
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.parametrize(
    ("installed", "device", "kernel", "message"),
    [
        ("", "cpu", "auto", r"needs torch.*the cpu extra.*pip install '\.\[cpu\]'"),
        ("", "auto", "triton", r"needs torch.*'\.\[cpu\]' or '\.\[cuda\]'"),
        ("torch", "cuda", "auto", r"needs FBGEMM.*pip install '\.\[cuda\]'"),
        ("torch triton", "cpu", "auto", "needs FBGEMM"),
        ("torch triton", "cuda", "fbgemm", "needs FBGEMM"),
        ("torch triton", "auto", "auto", None),
        ("torch fbgemm_gpu_cpu", "auto", "auto", None),
        ("torch fbgemm_gpu", "cuda", "triton", "pip install triton"),
        ("torch fbgemm_gpu fbgemm_gpu_cpu", "cpu", "auto", "both fbgemm-gpu-cpu and fbgemm-gpu"),
        ("torch triton fbgemm_gpu fbgemm_gpu_cpu", "cuda", "triton", None),
    ],
)
def test_what_to_install(tmp_path, monkeypatch, installed, device, kernel, message):
    for name in installed.split():
        (tmp_path / f"{name.removesuffix('_cpu')}.py").touch()
        (tmp_path / f"{name}-1.0.dist-info").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path)])
        for name in ("torch", "triton", "fbgemm_gpu"):
            patch.delitem(sys.modules, name, raising=False)
        if message is None:
            check_installed(device, kernel)
        else:
            with pytest.raises(Error, match=message):
                check_installed(device, kernel)
