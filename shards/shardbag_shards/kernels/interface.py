"""What the shard server asks of the code that holds and pools its rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import Error, InvalidModel
from shardbag.model.plan import MAX_PIECE_ROWS
from shardbag.model.schema import Dtype, row_bytes
from shardbag.routing.bags import Bags

DeviceChoice = Literal["auto", "cpu", "cuda"]
KernelChoice = Literal["auto", "fbgemm", "triton"]


class DeviceFault(Error):
    """The GPU failed, and this process cannot use it again."""


class DoesNotFit(InvalidModel):
    """There is too little memory for these rows. Letting go of other versions may help."""


@dataclass(frozen=True)
class StoredPiece:
    """Where a piece's rows lie in a buffer of bytes."""

    table: str
    offset: int
    rows: int
    dim: int
    dtype: Dtype
    spare: range = range(0)
    """Writable places for updated rows, past the piece's own and counted from its start."""
    is_keyed: bool = False
    """It may have no rows at all, and updates may add any number."""

    @property
    def row_bytes(self) -> int:
        return row_bytes(self.dtype, self.dim)

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    @property
    def nbytes_with_spare(self) -> int:
        return max(self.rows, self.spare.stop) * self.row_bytes

    def with_spare(self, first: int, count: int) -> "StoredPiece":
        return replace(self, spare=range(first, max(first, min(first + count, MAX_PIECE_ROWS))))


class Job(NamedTuple):
    """Bags that the shard has validated, with their `len(lengths) + 1` offsets."""

    bags: Bags
    offsets: NDArray[np.int32]


class Pooler(Protocol):
    """A shard's pieces and their spare rows on a device, ready to be pooled.

    It knows nothing of versions or raw ids, and trusts that each id is a place in its piece.
    """

    device: str
    """`cpu`, or a GPU such as `cuda:1`."""
    kernel: str
    """`fbgemm` or `triton`."""
    pieces: Sequence[StoredPiece]

    def pool(self, jobs: Sequence[Job]) -> list[NDArray[Any]]:
        """Sum each job's bags into a contiguous `[batch size, sum of dims]` array.

        Blocks until the results are in host memory, and may be called by many threads at once.
        The results are the caller's to keep. `Bags.sparse` is not the pooler's concern.
        """

    def gather(self, starts: NDArray[np.int64], out: NDArray[np.uint8]) -> None:
        """Fill each row of `out` with the stored row at that byte offset, in whichever piece."""

    def device_memory(self) -> tuple[int, int] | None:
        """The GPU's used and total bytes, or None on a CPU."""

    def read(self, piece: int, places: NDArray[np.int64]) -> NDArray[np.uint8]:
        """Packed rows, as `[len(places), row_bytes]`."""

    def write(self, piece: int, places: NDArray[np.int64], rows: NDArray[np.uint8]) -> None:
        """Fill spare places that no lookup is reading. Any later `pool` sees them."""
