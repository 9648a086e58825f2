"""Choosing a device and a kernel."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from shardbag.core.errors import Error
from shardbag_shards.kernels.fbgemm import FbgemmKernel
from shardbag_shards.kernels.host import HostPooler, view_rows
from shardbag_shards.kernels.interface import DeviceChoice, KernelChoice, Pooler, StoredPiece


def choose_pooler(
    buffer: NDArray[np.uint8],
    pieces: Sequence[StoredPiece],
    device: DeviceChoice,
    kernel: KernelChoice,
    gpu: int,
) -> Pooler:
    if device == "cuda" or kernel == "triton":
        raise Error("only --device cpu with --kernel fbgemm is supported")
    # The shard runs batches on threads of its own.
    torch.set_num_threads(1)
    return HostPooler(FbgemmKernel(view_rows(buffer), pieces))
