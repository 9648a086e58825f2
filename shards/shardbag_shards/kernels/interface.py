"""What the shard server asks of the code that holds and pools its rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from shardbag.core.bags import Bags
from shardbag.core.errors import Error
from shardbag.core.schema import Dtype, row_bytes

DeviceChoice = Literal["auto", "cpu", "cuda"]
KernelChoice = Literal["auto", "fbgemm", "triton"]


class DeviceFault(Error):
    """The GPU failed, and this process cannot use it again."""


@dataclass(frozen=True)
class StoredPiece:
    """Where a piece's rows lie in a buffer of bytes."""

    table: str
    offset: int
    rows: int
    dim: int
    dtype: Dtype

    @property
    def nbytes(self) -> int:
        return self.rows * row_bytes(self.dtype, self.dim)


class Job(NamedTuple):
    """Bags that the shard has validated, with their `len(lengths) + 1` offsets."""

    bags: Bags
    offsets: NDArray[np.int32]


class Pooler(Protocol):
    """One version of a shard's pieces, ready to be pooled on a device."""

    @property
    def device(self) -> str:
        """`cpu`, or a GPU such as `cuda:1`."""

    @property
    def kernel(self) -> str:
        """`fbgemm` or `triton`."""

    def pool(self, jobs: Sequence[Job]) -> list[NDArray[Any]]:
        """Sum each job's bags into a contiguous `[batch size, sum of dims]` array.

        Blocks until the results are in host memory, and may be called by many threads at once.
        The results are the caller's to keep. `Bags.sparse` is not the pooler's concern.
        """

    def device_memory(self) -> tuple[int, int] | None:
        """The GPU's used and total bytes, or None on a CPU."""
