"""Every kernel on every device. `gpu_code_on_cpu` is the GPU's pooler, run on CPU tensors."""

import os
from importlib.util import find_spec
from typing import NamedTuple

import pytest
import torch

from shardbag_shards.kernels.choose import open_gpu_pooler
from shardbag_shards.kernels.open import open_pooler

needs_fbgemm = pytest.mark.skipif(not find_spec("fbgemm_gpu"), reason="FBGEMM is not installed")


def require_gpu():
    if torch.cuda.is_available():
        return
    if os.environ.get("SHARDBAG_TEST_DEVICE") == "cuda":
        pytest.fail("SHARDBAG_TEST_DEVICE is cuda, but torch sees no GPU")
    pytest.skip("there is no GPU")


class Backend(NamedTuple):
    kernel: str
    device: str

    def __str__(self):
        return f"{self.kernel}-{self.device}"

    def require(self):
        if self.device == "cuda":
            require_gpu()
        if self.kernel == "fbgemm":
            fbgemm = pytest.importorskip("fbgemm_gpu")
            if self.device == "cuda" and fbgemm.__variant__ == "cpu":
                pytest.skip("FBGEMM is the CPU build")

    def open(self, buffer, pieces, spare_rows=None):
        if self.device == "gpu_code_on_cpu":
            return open_gpu_pooler(buffer, pieces, self.kernel, torch.device("cpu"), spare_rows)
        return open_pooler(
            buffer, pieces, device=self.device, kernel=self.kernel, spare_rows=spare_rows
        )

    @property
    def tolerance(self):
        """For bags of a few standard normal rows. FBGEMM dequantizes in fp16 on a GPU."""
        return 2e-2 if self == ("fbgemm", "cuda") else 1e-5


BACKENDS = [
    Backend(kernel, device)
    for kernel in ("fbgemm", "triton")
    for device in ("cpu", "gpu_code_on_cpu", "cuda")
]
