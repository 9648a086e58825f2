"""Choosing a device and a kernel, and trusting neither until the self-check has passed."""

import logging
import os
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from shardbag.base.errors import Error, Overloaded
from shardbag_shards.kernels.gpu import GpuPooler, gpu_errors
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
from shardbag_shards.kernels.upload import upload

log = logging.getLogger(__name__)


def choose_device(choice: DeviceChoice, gpu: int) -> torch.device:
    if choice != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", gpu % torch.cuda.device_count())
    if choice == "cuda":
        cause = "no GPU is visible" if torch.version.cuda else "this build of torch has no CUDA"
        raise Error(f"--device cuda needs a GPU, but {cause} (torch {torch.__version__})")
    return torch.device("cpu")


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
        pooler = GpuPooler(loaded, device)
        self_check(pooler, buffer, pieces, loaded.tolerance)
        return pooler

    try:
        with gpu_errors(device):
            rows, placed = upload(buffer, pieces, device)
        return _first_that_starts(["fbgemm", "triton"] if kernel == "auto" else [kernel], start)
    except Overloaded:
        raise DoesNotFit(
            f"{device} has too little free memory for this shard's rows and a small batch; "
            "use more shards on more GPUs, or import the model with a smaller dtype"
        ) from None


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
            failures.append(f"the {name} kernel did not start: {type(error).__name__}: {error}")
        else:
            log.info("pooling on %s with the %s kernel", pooler.device, name)
            return pooler
    raise kind("; ".join(failures))
