"""Splits a lookup into work for each shard, and merges their replies. NumPy only, with no I/O."""
