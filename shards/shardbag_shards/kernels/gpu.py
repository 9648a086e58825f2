"""Pooling on a GPU: all of a call's jobs go in with one copy, and come out with one.

With CPU tensors the same code runs without streams or pinning, which is how it is tested.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardbag.base.errors import Overloaded
from shardbag_shards.kernels.interface import DeviceFault, Job
from shardbag_shards.kernels.kernel import PREPARED_LIMIT, Kernel, PoolBags
from shardbag_shards.kernels.row_access import gather_rows, read_rows, write_rows

_SMALLEST_BUFFER = 2**16


class GpuPooler:
    """A Pooler for rows on a GPU. Calls that run at once never share a stream or a buffer."""

    def __init__(self, kernel: Kernel, device: torch.device) -> None:
        self.device = str(device)
        self.kernel, self.pieces = kernel.name, kernel.pieces
        self._kernel, self._device = kernel, device
        self._prepare = lru_cache(PREPARED_LIMIT)(kernel.prepare)
        self._idle: deque[_Workspace] = deque()

    def pool(self, jobs: Sequence[Job]) -> list[NDArray[Any]]:
        if not jobs:
            return []
        with gpu_errors(self._device):
            try:
                workspace = self._idle.pop()
            except IndexError:
                workspace = _Workspace(self._device)
            try:
                # This list outlives the GPU's work, so a call that another thread pushes out of
                # the cache does not lose its tensors meanwhile.
                calls = [self._prepare(job.bags.pieces) for job in jobs]
                return workspace.pool(calls, jobs)
            finally:
                self._idle.append(workspace)

    def gather(self, starts: NDArray[np.int64], out: NDArray[np.uint8]) -> None:
        with gpu_errors(self._device):
            gather_rows(self._kernel, starts, out)

    def read(self, piece: int, places: NDArray[np.int64]) -> NDArray[np.uint8]:
        with gpu_errors(self._device):
            return read_rows(self._kernel, piece, places)

    def write(self, piece: int, places: NDArray[np.int64], rows: NDArray[np.uint8]) -> None:
        with gpu_errors(self._device):
            write_rows(self._kernel, piece, places, rows)

    def device_memory(self) -> tuple[int, int] | None:
        if self._device.type != "cuda":
            return None
        with gpu_errors(self._device):
            free, total = torch.cuda.mem_get_info(self._device)
        return total - free, total


@contextmanager
def gpu_errors(device: torch.device) -> Iterator[None]:
    """Make `device` this thread's GPU, and tell a full GPU from a broken one."""
    try:
        if device.type == "cuda":
            # A new thread starts on GPU 0, and would take memory there for a context.
            torch.cuda.set_device(device)
        yield
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        if isinstance(error, torch.OutOfMemoryError) or "out of memory" in cause:
            raise Overloaded(f"{device} has too little free memory for this batch") from None
        # torch, Triton and FBGEMM share no error class, but each names CUDA.
        if isinstance(error, torch.AcceleratorError) or "CUDA" in str(error):
            raise DeviceFault(f"{device} failed: {cause}") from error
        raise


class _Workspace:
    """The stream and buffers that one call has to itself, so its copies overlap other calls."""

    def __init__(self, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        self._device = device
        self._stream = torch.cuda.Stream(device) if on_gpu else None  # type: ignore[no-untyped-call]
        self._inputs = _HostBuffer(pinned=on_gpu)
        self._outputs = _HostBuffer(pinned=on_gpu)

    def pool(self, calls: Sequence[PoolBags], jobs: Sequence[Job]) -> list[NDArray[Any]]:
        with torch.cuda.stream(self._stream):
            try:
                inputs = self._copy_in(jobs)
                sums = [
                    call(ids, offsets, weights, job.bags.half)
                    for call, job, (ids, offsets, weights) in zip(calls, jobs, inputs, strict=True)
                ]
                arrived = self._copy_out(sums)
            finally:
                # After a failure too: the next call must not refill a buffer that is being read.
                if self._stream is not None:
                    self._stream.synchronize()
        return [
            data.copy().view(np.float16 if job.bags.half else np.float32).reshape(tensor.shape)
            for data, job, tensor in zip(arrived, jobs, sums, strict=True)
        ]

    def _copy_in(self, jobs: Sequence[Job]) -> list[tuple[Tensor, Tensor, Tensor | None]]:
        """Ids, offsets and weights all have four bytes a value, so they travel as int32."""
        arrays: list[NDArray[np.int32]] = []
        for bags, offsets in jobs:
            weights = offsets[:0] if bags.weights is None else bags.weights.view(np.int32)
            arrays += [bags.ids, offsets, weights]
        sizes = [len(array) for array in arrays]
        host = self._inputs.take(4 * sum(sizes)).view(torch.int32)
        np.concatenate(arrays, out=host.numpy())
        parts = host.to(self._device, non_blocking=True).split_with_sizes(sizes)
        return [
            (ids, offsets, weights.view(torch.float32) if weights.numel() else None)
            for ids, offsets, weights in zip(parts[0::3], parts[1::3], parts[2::3], strict=True)
        ]

    def _copy_out(self, sums: Sequence[Tensor]) -> list[NDArray[np.uint8]]:
        """Each result's bytes, valid once the stream is idle and until the next `pool`."""
        parts = [tensor.view(-1).view(torch.uint8) for tensor in sums]
        joined = parts[0] if len(parts) == 1 else torch.cat(parts)
        host = self._outputs.take(joined.numel()).copy_(joined, non_blocking=True)
        return np.split(host.numpy(), list(accumulate(part.numel() for part in parts[:-1])))


class _HostBuffer:
    """Pinning memory is slow, so the buffer is kept, and grows to the next power of two."""

    def __init__(self, pinned: bool) -> None:
        self._pinned = pinned
        self._bytes = torch.empty(_SMALLEST_BUFFER, dtype=torch.uint8, pin_memory=pinned)

    def take(self, size: int) -> Tensor:
        if size > self._bytes.numel():
            capacity = 1 << (size - 1).bit_length()
            self._bytes = torch.empty(capacity, dtype=torch.uint8, pin_memory=self._pinned)
        return self._bytes[:size]
