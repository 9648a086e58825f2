"""The process's GPU: what the poolers of all its versions and models share."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

import torch

from shardbag.base.errors import Error, Overloaded
from shardbag_shards.kernels.gpu.pinned import PinnedMemory
from shardbag_shards.kernels.gpu.watchdog import PATIENCE_TICKS, WATCHDOG
from shardbag_shards.kernels.interface import DeviceFault

_SAMPLE_SECONDS = 1.0


class Gpu:
    """Streams, pinned memory, and a thread that makes the CUDA calls that no request waits for."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.memory: tuple[int, int] | None = None
        """Used and total bytes, as last sampled."""
        self._idle: deque[tuple[torch.cuda.Stream, torch.cuda.Event]] = deque()
        self._releases_due = 0
        try:
            with gpu_errors(device):
                self.pinned = PinnedMemory(_pin if device.type == "cuda" else lambda *_: None)
            if device.type == "cuda":
                self._sample()
        except (Error, MemoryError) as error:
            # The process must end: CUDA would go on taking the freed buffers for pinned ones.
            raise DeviceFault(f"cannot start on {device}: {error}") from None
        if device.type == "cuda":
            threading.Thread(target=self._keep_sampling, name="gpu", daemon=True).start()

    @contextmanager
    def own_stream(self, ticks: int = PATIENCE_TICKS) -> Iterator[None]:
        """The work queued inside overlaps with other threads', and is done when this ends."""
        with WATCHDOG.watching(ticks), gpu_errors(self.device):
            if self.device.type != "cuda":
                yield
                return
            try:
                stream, done = self._idle.pop()
            except IndexError:
                stream = torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]
                # The thread sleeps on such an event. By default it would spin, and take a core.
                done = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
            try:
                with torch.cuda.stream(stream):
                    yield
            finally:
                # After a failure too: a buffer must not be lent again while it is being copied.
                done.record(stream)
                done.synchronize()
                self._idle.append((stream, done))

    def release_soon(self) -> None:
        """Hand freed memory back to the driver. torch would keep it from other processes."""
        self._releases_due = 2  # At the first sample, the tensors may not have gone yet.

    def _keep_sampling(self) -> None:
        try:
            while True:
                time.sleep(_SAMPLE_SECONDS)
                with suppress(Overloaded):
                    self._sample()
        except DeviceFault as fault:
            WATCHDOG.fault = fault

    def _sample(self) -> None:
        with gpu_errors(self.device):
            if self._releases_due:
                self._releases_due -= 1
                torch.cuda.empty_cache()
            free, total = torch.cuda.mem_get_info(self.device)
        self.memory = total - free, total


_opening = threading.Lock()
_open_once = cache(Gpu)


def open_gpu(device: torch.device) -> Gpu:
    with _opening:  # Several models may be loading.
        return _open_once(device)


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


def _pin(address: int, size: int) -> None:
    runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
    if (code := runtime.cudaHostRegister(address, size, 0)) != runtime.cudaError.success:
        raise Error(f"CUDA cannot pin host memory: {runtime.cudaGetErrorString(code)}")
