"""Keyed tables in a data file: rows in the order of their mixed keys, the keys, and a directory."""
