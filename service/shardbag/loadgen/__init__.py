"""Workloads, trace replay and the load driver behind `shardbag bench`."""
