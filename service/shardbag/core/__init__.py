"""Batches, schemas, plans, routes, split and merge: NumPy only, and no I/O."""
