"""Decides which rows go to which shard."""
