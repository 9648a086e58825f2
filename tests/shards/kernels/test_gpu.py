"""The GPU pooler's own logic: the upload, its buffers, and its errors."""

import logging

import pytest
import torch
from numpy.testing import assert_array_equal

from shardbag.base.errors import InvalidModel, Overloaded
from shardbag_shards.kernels.choose import open_gpu_pooler
from shardbag_shards.kernels.gpu.device import Gpu, open_gpu
from shardbag_shards.kernels.gpu.pooler import GpuPooler
from shardbag_shards.kernels.gpu.upload import upload
from shardbag_shards.kernels.gpu.watchdog import WATCHDOG
from shardbag_shards.kernels.interface import DeviceFault, Job, StoredPiece
from shardbag_shards.kernels.triton import TritonKernel
from tests.shards.kernels.backends import require_gpu
from tests.shards.kernels.rows import counting, job, store


@pytest.fixture(params=["cpu", "cuda:0"])
def device(request):
    if request.param != "cpu":
        require_gpu()
    return torch.device(request.param)


@pytest.fixture
def stored(tmp_path):
    return store(tmp_path, [("fp32", counting(9, 4)), ("int8", counting(3, 20))])


@pytest.mark.parametrize("chunk_bytes", [1, 50, 144, 2**20])
def test_upload_copies_only_the_pieces_each_aligned(stored, device, chunk_bytes, caplog):
    with caplog.at_level(logging.INFO):
        rows, placed = upload(stored.buffer, stored.pieces, device, chunk_bytes)
    assert [piece.offset for piece in placed] == [0, 256]
    assert len(rows) == 256 + 128 + 128
    for old, new in zip(stored.pieces, placed, strict=True):
        copy = rows[new.offset :][: new.nbytes].cpu().numpy()
        assert_array_equal(copy, stored.buffer[old.offset :][: old.nbytes])
    assert caplog.messages[-1] == f"copied 240 B of 240 B to {device}"


@pytest.mark.parametrize(
    ("raised", "reported", "message"),
    [
        (torch.OutOfMemoryError("Tried to allocate 2 GiB"), Overloaded, "too little free memory"),
        (torch.AcceleratorError("CUDA error: out of memory"), Overloaded, "too little free memory"),
        (torch.AcceleratorError("illegal access\nadvice"), DeviceFault, "failed: illegal access$"),
        (RuntimeError("Triton Error [CUDA]: launch failure"), DeviceFault, "launch failure"),
        (RuntimeError("a bug of ours"), RuntimeError, "a bug of ours"),
    ],
)
def test_a_full_gpu_is_told_from_a_broken_one(stored, device, raised, reported, message):
    kernel = TritonKernel(*upload(stored.buffer, stored.pieces, device))
    run, failures = kernel._run, [raised]

    def fail_once(*arguments):
        if failures:
            raise failures.pop()
        run(*arguments)

    kernel._run = fail_once
    pooler = GpuPooler(kernel, open_gpu(device))
    with pytest.raises(reported, match=message):
        pooler.pool([job([0], [1], [2])])
    assert pooler.pool([job([0], [1], [2])])[0].tolist() == [[3] * 4]


def test_rows_that_do_not_fit_stop_the_load(stored, device, monkeypatch):
    if device.type == "cpu":

        def no_room(*arguments, **options):
            raise torch.OutOfMemoryError

        monkeypatch.setattr(torch, "empty", no_room)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**30, 80 * 2**30))
    piece = StoredPiece("large", 0, 2**30, 1024, "fp32")
    with pytest.raises(InvalidModel, match=r"need 4.0 TiB on .* GiB free of .* more shards"):
        open_gpu_pooler(stored.buffer, [piece], "triton", device)


def test_a_gpu_that_cannot_be_set_up_ends_the_process(monkeypatch):
    def refuse(_):
        raise RuntimeError("CUDA error: out of memory")

    monkeypatch.setattr("shardbag_shards.kernels.gpu.device.PinnedMemory", refuse)
    with pytest.raises(DeviceFault, match="cannot start on cpu"):
        Gpu(torch.device("cpu"))


def test_every_wait_for_the_gpu_is_watched(stored, monkeypatch):
    watched, copy = [], torch.Tensor.copy_

    def noting(*arguments, **options):
        watched.append([ticks for _, ticks in WATCHDOG._running.values()])
        return copy(*arguments, **options)

    pooler = open_gpu_pooler(stored.buffer, stored.pieces[:1], "triton", torch.device("cpu"))
    monkeypatch.setattr(torch.Tensor, "copy_", noting)
    upload(stored.buffer, stored.pieces[:1], torch.device("cpu"))
    # A long bag gets more time. Asking for stored rows spares the interpreter.
    bags, offsets, _ = job([0], [1] * 200_000, [0] * 200_000)
    pooler.pool([Job(bags._replace(stored=True), offsets)])
    assert watched == [[20], [22]]
