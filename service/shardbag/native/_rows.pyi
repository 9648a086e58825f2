from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardbag.model.schema import Dtype
from shardbag.native.lookup import TableLookup

INSTRUCTIONS: str

def pool(
    lookups: Sequence[TableLookup],
    ids: NDArray[Any],
    lengths: NDArray[Any],
    weights: NDArray[np.float32] | None,
    out: NDArray[Any],
) -> bool: ...
def gather(
    rows: NDArray[np.uint8], dtype: Dtype, dim: int, ids: NDArray[Any], out: NDArray[Any]
) -> bool: ...
