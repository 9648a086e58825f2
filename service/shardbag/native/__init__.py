"""The loops over ids and rows that need no torch: in C where that was built, or else in NumPy.

The `twin_` modules state the contracts, which both keep.
"""

from shardbag.native.lookup import TableLookup
from shardbag.native.twin_bags import ALL_ROWS
from shardbag.native.twin_keys import NOT_FOUND

try:
    from shardbag.native._compiled import (
        ByteBuffer,
        are_finite,
        check_bags,
        copy_runs,
        find_keys,
        find_places,
        gather,
        join_bags,
        mix_keys,
        place,
        pool,
        scatter,
        take_bags,
    )

    IMPLEMENTATION = "compiled"
except ImportError:
    from shardbag.native.twin_bags import ByteBuffer, check_bags, join_bags, scatter, take_bags
    from shardbag.native.twin_keys import find_keys, mix_keys
    from shardbag.native.twin_places import copy_runs, find_places
    from shardbag.native.twin_rows import are_finite, gather, place, pool

    IMPLEMENTATION = "numpy"

__all__ = [
    "ALL_ROWS",
    "IMPLEMENTATION",
    "NOT_FOUND",
    "ByteBuffer",
    "TableLookup",
    "are_finite",
    "check_bags",
    "copy_runs",
    "find_keys",
    "find_places",
    "gather",
    "join_bags",
    "mix_keys",
    "place",
    "pool",
    "scatter",
    "take_bags",
]
