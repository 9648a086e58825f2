"""Holding a shard's rows on a device, and pooling them. `open.open_pooler` is the way in."""
