"""How many spare rows follow each piece, to take row updates."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardbag_shards.kernels.interface import StoredPiece

DEFAULT_GPU_SHARE = 0.1
LEAST_GPU_BYTES = 64 * 2**20
# On a CPU, spare rows are only address space until they are written to.
_CPU_SHARE, _LEAST_CPU_BYTES = 2.0, 2**30
# More than this many copies of a small piece would never be in use at once.
_MOST_COPIES = 1024


@dataclass(frozen=True)
class SpareRows:
    """How much space to set aside for updated rows. It is fixed once the pieces are loaded."""

    gpu_share: float = DEFAULT_GPU_SHARE
    """On a GPU: the bytes of spare rows, as a share of the pieces' bytes."""
    extra_rows: Sequence[int] = ()
    """For each piece, what is known to be needed, such as by the updates that exist already."""
    least_gpu_bytes: int = LEAST_GPU_BYTES

    def counts_for(self, pieces: Sequence[StoredPiece], on_gpu: bool) -> list[int]:
        """The number of spare rows for each piece.

        Half of the space is shared out by size, and half evenly, since small tables change most
        often.
        """
        held = sum(piece.nbytes for piece in pieces)
        if on_gpu:
            total = self.gpu_share and max(self.gpu_share * held, self.least_gpu_bytes)
        else:
            total = max(_CPU_SHARE * held, _LEAST_CPU_BYTES)
        counts = []
        for piece, extra in zip(pieces, self.extra_rows or [0] * len(pieces), strict=True):
            size = total / 2 * (piece.nbytes / max(held, 1) + 1 / len(pieces))
            rows = int(size // piece.row_bytes)
            counts.append(
                (rows if piece.is_keyed else min(rows, _MOST_COPIES * piece.rows)) + extra
            )
        return counts
