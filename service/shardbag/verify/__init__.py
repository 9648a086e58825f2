"""Compares what a running service answers with the checkpoint that it should be serving."""
