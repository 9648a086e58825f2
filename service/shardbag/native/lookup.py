"""What both implementations are asked to pool."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardbag.model.schema import Dtype


class TableLookup(NamedTuple):
    """One table pooled over one key's bags. `rows.c` reads the fields by position."""

    rows: NDArray[np.uint8]  # [num_rows, row_bytes], stored form, contiguous
    dtype: Dtype
    dim: int
    key: int  # whose bags: lengths[key * batch : (key + 1) * batch]
    column: int  # where the sums go in `out`
    is_mean: bool
    is_weighted: bool
