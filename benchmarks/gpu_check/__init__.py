"""Checks shardbag on a GPU, in under eight minutes, and writes a JSON report."""
