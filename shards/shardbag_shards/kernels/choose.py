"""Choosing a device and a kernel, and trusting neither until the self-check has passed."""

import logging
import os
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
import torch
from numpy.typing import NDArray

from shardbag.base.errors import Error, Overloaded
from shardbag.base.sizes import format_bytes
from shardbag_shards.kernels.gpu.budget import GpuBudget
from shardbag_shards.kernels.gpu.device import gpu_errors, open_gpu
from shardbag_shards.kernels.gpu.pooler import GpuPooler
from shardbag_shards.kernels.gpu.tiered import TieredPooler
from shardbag_shards.kernels.gpu.upload import upload
from shardbag_shards.kernels.host import HostPooler, view_rows
from shardbag_shards.kernels.interface import (
    DeviceChoice,
    DeviceFault,
    DoesNotFit,
    KernelChoice,
    Pooler,
    StoredPiece,
)
from shardbag_shards.kernels.kernel import Kernel
from shardbag_shards.kernels.remap import with_spare_rows
from shardbag_shards.kernels.self_check import self_check
from shardbag_shards.kernels.spare_rows import SpareRows

log = logging.getLogger(__name__)

# One budget serves all the models of a process, and several may be loading.
_budget_of, _budget_lock = cache(GpuBudget), threading.Lock()
_warn_once = cache(log.warning)


def choose_gpu(choice: DeviceChoice, number: int) -> torch.device | None:
    if choice == "cpu":
        return None
    if torch.cuda.is_available():
        return torch.device("cuda", number % torch.cuda.device_count())
    if choice == "cuda":
        raise Error(f"--device cuda needs a GPU, but {_why_no_gpu()}")
    if torch.version.cuda:
        _warn_once("pooling on the CPU, since %s; --device cpu says that is meant", _why_no_gpu())
    return None


def _why_no_gpu() -> str:
    if not torch.version.cuda:
        return f"this build of torch has no CUDA (torch {torch.__version__})"
    reason = "no GPU is visible"
    try:
        torch.cuda.init()  # type: ignore[no-untyped-call]
    except RuntimeError as error:  # It tells a missing driver from one that is too old.
        reason = " ".join(str(error).split())
    return f"torch {torch.__version__}, for CUDA {torch.version.cuda}, can use none ({reason})"


def open_host_pooler(
    buffer: NDArray[np.uint8],
    pieces: Sequence[StoredPiece],
    kernel: KernelChoice,
    spare_rows: SpareRows | None = None,
) -> Pooler:
    """Pool from the mapped file. The interpreter is far too slow for `auto` to fall back on."""
    if torch.cuda.is_available():
        # FBGEMM would pin each result, and so start CUDA in a shard that was told not to use it.
        os.environ.setdefault("FBGEMM_TBE_CPU_OUTPUT_DISABLE_PINNED_MEMORY", "1")
    laid_out, placed = buffer, pieces
    if spare_rows is not None:
        counts = spare_rows.counts_for(pieces, on_gpu=False)
        laid_out, placed = with_spare_rows(buffer, pieces, counts)
    rows = view_rows(laid_out)

    def start(name: str) -> Pooler:
        loaded = load_kernel(name, rows, placed)
        pooler = HostPooler(loaded)
        self_check(pooler, buffer, pieces, loaded.tolerance)
        return pooler

    return _first_that_starts(["fbgemm" if kernel == "auto" else kernel], start)


def open_gpu_pooler(
    buffer: NDArray[np.uint8],
    pieces: Sequence[StoredPiece],
    kernel: KernelChoice,
    device: torch.device,
    spare_rows: SpareRows | None = None,
) -> Pooler:
    """Pool from a copy on `device`. The self-check reads `buffer`, so it checks the copy too."""
    if spare_rows is not None:
        counts = zip(pieces, spare_rows.counts_for(pieces, on_gpu=True), strict=True)
        pieces = [piece.with_spare(piece.rows, count) for piece, count in counts]

    def start(name: str) -> Pooler:
        with gpu_errors(device):
            loaded = load_kernel(name, rows, placed)
        pooler = GpuPooler(loaded, gpu)
        self_check(pooler, buffer, pieces, loaded.tolerance)
        pooler.is_warm = True
        return pooler

    try:
        gpu = open_gpu(device)
        with gpu_errors(device):
            rows, placed = upload(buffer, pieces, device)
        return _first_that_starts(["fbgemm", "triton"] if kernel == "auto" else [kernel], start)
    except Overloaded:
        raise DoesNotFit(
            f"{device} has too little free memory for this shard's rows and a small batch; "
            "use more shards on more GPUs or a smaller dtype, or set a --gpu-memory that fits"
        ) from None


def open_tiered_pooler(
    buffer: NDArray[np.uint8],
    pieces: Sequence[StoredPiece],
    kernel: KernelChoice,
    device: torch.device,
    spare_rows: SpareRows,
    gpu_memory: int,
) -> Pooler:
    """Pool from the mapped file, and on `device` those pieces that the budget has room for."""
    gpu = open_gpu(device)
    if gpu.memory and gpu_memory > gpu.memory[1]:
        sizes = format_bytes(gpu_memory), format_bytes(gpu.memory[1])
        raise Error(f"--gpu-memory is {sizes[0]}, but {device} has only {sizes[1]}")
    host = open_host_pooler(buffer, pieces, "fbgemm", spare_rows)
    upload_some = partial(open_gpu_pooler, buffer, kernel=kernel, device=device)
    pooler = TieredPooler(host, gpu, pieces, spare_rows, upload_some)
    with _budget_lock:
        budget = _budget_of(gpu_memory)
    budget.add(pooler)
    return pooler


def load_kernel(name: str, rows: torch.Tensor, pieces: Sequence[StoredPiece]) -> Kernel:
    """Import only the kernel that is asked for: the other one's library may be absent."""
    if name == "triton":
        from shardbag_shards.kernels.triton import TritonKernel

        return TritonKernel(rows, pieces)
    from shardbag_shards.kernels.fbgemm import FbgemmKernel

    return FbgemmKernel(rows, pieces)


def _first_that_starts(names: Sequence[str], start: Callable[[str], Pooler]) -> Pooler:
    # The shard runs batches on threads of its own.
    torch.set_num_threads(1)
    failures: list[str] = []
    kind: type[Error] = Error
    for name in names:
        if failures:
            log.warning("%s; trying the %s kernel", failures[-1], name)
        try:
            pooler = start(name)
        except Error as error:
            # A build that lacks code for this GPU is a fault too, yet the next kernel may work.
            failures.append(str(error))
            kind = DeviceFault if kind is DeviceFault else type(error)
        except Exception as error:
            # A library that is missing, or built for another torch, can raise anything.
            failures.append(f"the {name} kernel did not start: {_with_cause(error)}")
        else:
            log.info("pooling on %s with the %s kernel", pooler.device, name)
            return pooler
    raise kind("; ".join(failures))


def _with_cause(error: BaseException) -> str:
    """torch says only that it could not load a library. The cause says what that one lacks."""
    text = f"{type(error).__name__}: {error}"
    if error.__cause__ is not None:
        return f"{text} ({_with_cause(error.__cause__)})"
    if "libnvidia-ml" in text or "libcuda.so" in text:
        return f"{text}; FBGEMM's CUDA build needs NVIDIA's driver: without one, use the cpu extra"
    return text
