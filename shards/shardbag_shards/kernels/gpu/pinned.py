"""Host memory that a GPU copies to and from by itself, and that gRPC can send as it is."""

import mmap
from collections.abc import Callable, Mapping

import numpy as np

from shardbag import native
from shardbag.transport.outbox import FRAME_BYTES

# A frame is a little larger than its data.
_MARGIN = 2**16
# How many buffers there are of each size: 195 MiB in all.
COUNTS = {2**16: 64, 2**20: 28, FRAME_BYTES + _MARGIN: 24, 2 * FRAME_BYTES + _MARGIN: 8}


class PinnedMemory:
    """A fixed set of buffers, all pinned at the start, so that taking one is no CUDA call."""

    def __init__(self, pin: Callable[[int, int], None], counts: Mapping[int, int] = COUNTS) -> None:
        """`pin` takes an address and a size."""
        self._buffers: dict[int, list[native.ByteBuffer]] = {}
        for size, count in sorted(counts.items()) if native.IMPLEMENTATION == "compiled" else ():
            # Whole pages are pinned, and none may be pinned twice, so a page lies in between.
            self._buffers[size] = [native.ByteBuffer(size + mmap.PAGESIZE) for _ in range(count)]
            for buffer in self._buffers[size]:
                pin(np.frombuffer(buffer, np.uint8).ctypes.data, size)

    def allocate(self, size: int) -> native.ByteBuffer:
        """It is free again once nothing refers to it. Any thread may call this.

        When none is free it gives ordinary memory, which CUDA copies through a buffer of its own.
        """
        for capacity, buffers in self._buffers.items():
            for buffer in buffers if size <= capacity else ():
                if (loan := buffer.lend(size)) is not None:
                    return loan
        return native.ByteBuffer(size)
