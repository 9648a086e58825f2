"""Runs lookups on the shards: batching, the fan-out of one lookup, retries and hedging."""
