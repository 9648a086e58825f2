"""Lookups, answers and models, to and from protobuf messages."""
