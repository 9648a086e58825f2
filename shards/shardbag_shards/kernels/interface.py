"""What the shard server asks of the code that holds and pools its rows."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import Error, InvalidModel
from shardbag.model.plan import MAX_PIECE_ROWS
from shardbag.model.schema import Dtype, row_bytes
from shardbag.routing.bags import Bags
from shardbag.transport.outbox import Allocate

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
    lookups: float = 1.0
    """The ids that it is expected to get for one sample."""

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
    needs_row_map: bool = False
    """Its ids are still rows, and the pooler is to find their places in its own map."""


Places = Sequence[memoryview | None]
"""For each job, memory of just its block's size. Where there is none, the pooler finds some."""


class RowMoves(NamedTuple):
    """Distinct rows of one piece, and how far each now lies from its own place."""

    rows: NDArray[np.int64]
    moved_by: NDArray[np.int32]


class Use(Enum):
    """How much a copy of the rows deserves GPU memory, from most to least."""

    SERVING = "lookups that name no version read it"
    NEEDED = "it is wanted, leased or kept"
    IDLE = "it stays only for a quick rollback"


class Pooler(ABC):
    """A shard's pieces and their spare rows on a device, ready to be pooled.

    It knows nothing of versions or raw ids, and trusts that each id is a place in its piece.
    """

    device: str
    """`cpu`, or a GPU such as `cuda:1`."""
    kernel: str
    """`fbgemm` or `triton`."""
    pieces: Sequence[StoredPiece]
    on_gpu: frozenset[int] = frozenset()
    """The pieces that a GPU pools just now."""
    allocate: Allocate | None = None
    """If it may use a GPU: gives the memory that jobs and their blocks are best put in."""

    @property
    def uses_gpu(self) -> bool:
        return self.allocate is not None

    @abstractmethod
    def pool(self, jobs: Sequence[Job], into: Places = ()) -> list[NDArray[Any]]:
        """Each job's block, as `Bags` describes it, in a contiguous array that the caller may keep.

        Blocks until the results are in host memory, and may be called by many threads at once.
        """

    @abstractmethod
    def read(self, piece: int, places: NDArray[np.int64]) -> NDArray[np.uint8]:
        """Packed rows, as `[len(places), row_bytes]`."""

    @abstractmethod
    def write(self, piece: int, places: NDArray[np.int64], rows: NDArray[np.uint8]) -> None:
        """Fill spare places that no lookup is reading. Any later `pool` sees them."""

    def map_rows(self, moves: Mapping[int, RowMoves]) -> bool:
        """Told of every update. True if it has a map with them all, for `Job.needs_row_map`."""
        return False

    def set_use(self, use: Use) -> None:
        """Only matters under `--gpu-memory`. It returns at once."""
        return

    def device_memory(self) -> tuple[int, int] | None:
        """The GPU's used and total bytes a moment ago, or None on a CPU. It makes no CUDA call."""
        return None
