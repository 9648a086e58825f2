"""Answers a router's calls: checks each one, and runs the kernels for it."""
