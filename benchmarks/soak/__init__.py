"""Faults and overload on real processes, with every answer checked."""
