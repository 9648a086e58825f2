"""Rows on a GPU. With CPU tensors the same code runs, without streams or pinning, for tests."""
