"""Pools and gathers stored rows without torch: in C where that was built, and otherwise in NumPy.

`twin.py` states the contract, which both keep.
"""

from shardbag.native.lookup import TableLookup

try:
    from shardbag.native._rows import gather, pool

    IMPLEMENTATION = "compiled"
except ImportError:
    from shardbag.native.twin import gather, pool

    IMPLEMENTATION = "numpy"

__all__ = ["IMPLEMENTATION", "TableLookup", "gather", "pool"]
