"""Replicas, batching, and sending a split request and gathering it."""
