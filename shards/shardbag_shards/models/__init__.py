"""The models that a shard serves: one model directory, or all those under a root."""
