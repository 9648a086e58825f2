"""Errors, and helpers for arrays, sizes and JSON. It knows nothing of models or of the network."""
