"""The way in to the kernels. Importing this file does not import torch."""

import logging
from collections.abc import Sequence
from importlib import metadata
from importlib.util import find_spec

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import Error
from shardbag_shards.kernels.interface import DeviceChoice, KernelChoice, Pooler, StoredPiece
from shardbag_shards.kernels.spare_rows import SpareRows

log = logging.getLogger(__name__)

_FBGEMM_BUILDS = ("fbgemm-gpu-cpu", "fbgemm-gpu")


def open_pooler(
    buffer: NDArray[np.uint8],
    pieces: Sequence[StoredPiece],
    *,
    device: DeviceChoice,
    kernel: KernelChoice,
    gpu: int = 0,
    spare_rows: SpareRows | None = None,
    gpu_memory: int | None = None,
) -> Pooler:
    """Put `pieces` on a device, and return a pooler that is warm and has checked itself.

    `buffer` ends in 128 bytes of padding, as kernels read a little past a row. Pieces start at
    multiples of 16 and do not overlap. `gpu` is taken modulo the number of visible GPUs.
    """
    check_installed(device, kernel)
    from shardbag_shards.kernels import choose

    if (chosen := choose.choose_gpu(device, gpu)) is not None:
        if gpu_memory is None:
            return choose.open_gpu_pooler(buffer, pieces, kernel, chosen, spare_rows)
        if not find_spec("fbgemm_gpu"):
            raise _missing("FBGEMM for the rows that --gpu-memory leaves on the host", "cuda")
        spare_rows = spare_rows or SpareRows()
        return choose.open_tiered_pooler(buffer, pieces, kernel, chosen, spare_rows, gpu_memory)
    if gpu_memory is not None:
        log.warning("this shard pools on the CPU, so it ignores --gpu-memory")
    # Triton alone passed the first check if a GPU was still possible.
    check_installed("cpu", kernel)
    return choose.open_host_pooler(buffer, tuple(pieces), kernel, spare_rows)


def check_installed(device: DeviceChoice, kernel: KernelChoice) -> None:
    """Say what to install if these choices cannot work, without importing any of it."""
    if not find_spec("torch"):
        raise _missing("torch", device)
    if kernel == "triton":
        if not find_spec("triton"):
            raise Error("--kernel triton needs Triton, which is not installed: pip install triton")
        return
    if all(_is_installed(build) for build in _FBGEMM_BUILDS):
        raise Error(
            "both fbgemm-gpu-cpu and fbgemm-gpu are installed, and they overwrite each other's "
            f"files: run pip uninstall {' '.join(_FBGEMM_BUILDS)}, then install {_extra(device)}"
        )
    triton_may_do = kernel == "auto" and device != "cpu" and find_spec("triton")
    if not find_spec("fbgemm_gpu") and not triton_may_do:
        raise _missing("FBGEMM", device)


def _is_installed(distribution: str) -> bool:
    return any(True for _ in metadata.distributions(name=distribution))


def _missing(library: str, device: DeviceChoice) -> Error:
    return Error(f"a shard needs {library}, which is not installed: install {_extra(device)}")


def _extra(device: DeviceChoice) -> str:
    if device == "auto":
        return "the cpu or cuda extra (in a checkout, pip install '.[cpu]' or '.[cuda]')"
    return f"the {device} extra (in a checkout, pip install '.[{device}]')"
