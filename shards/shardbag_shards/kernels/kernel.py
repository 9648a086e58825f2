"""What a pooler asks of a kernel: sums of rows, with tensors on one device in and out."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from shardbag_shards.kernels.interface import StoredPiece

PoolBags = Callable[[Tensor, Tensor, Tensor | None, bool], Tensor]
"""From int32 ids, int32 offsets, fp32 weights and `half`, to `[batch size, sum of dims]`.

The tensors are contiguous and trusted. On a GPU the call only queues work on the current stream.
"""

# Callers choose the tuples of pieces, so a pooler keeps only this many prepared.
PREPARED_LIMIT = 256


class Kernel(Protocol):
    """A way to pool the pieces of one buffer of rows."""

    name: str
    rows: Tensor
    pieces: Sequence[StoredPiece]
    tolerance: float
    """The error that one row may add to a sum, relative to the row's largest value."""

    def prepare(self, pieces: tuple[int, ...]) -> PoolBags:
        """Work out, once, everything about a call that does not depend on its bags."""

    def check_rows(self, piece: int, rows: Tensor) -> None:
        """Refuse new packed rows for this piece, if the kernel would pool them wrongly."""
