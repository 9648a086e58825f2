"""The ids that a shard is sent for one kernel call."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardbag.base.jagged import Integers


class Bags(NamedTuple):
    """The input of one kernel call: equally many bags for each piece, piece after piece.

    With pieces (4, 0), lengths [2, 0, 1, 1] and ids [7, 8, 1, 1], the batch size is 2. Sample 0
    sums rows 7 and 8 of piece 4, and takes row 1 of piece 0. Rows count from the piece's start.
    The result is `[batch size, sum of the pieces' dims]`. A piece may be named more than once.
    """

    pieces: tuple[int, ...]
    lengths: NDArray[np.int32]
    ids: Integers
    weights: NDArray[np.float32] | None = None
    half: bool = False
    """Narrow the sums to fp16. One that does not fit becomes infinite."""
    sparse: bool = False
    """Leave empty bags out of the reply, and list the rest by sample. The pieces share a dim."""
    is_raw: bool = False
    """The ids are int64 and not yet rows: the shard maps them, as for ZCH and keyed tables."""
    stored: bool = False
    """As `sparse`, but no bag has more than one id, and the reply has that id's stored row."""

    @property
    def batch_size(self) -> int:
        return len(self.lengths) // len(self.pieces)
