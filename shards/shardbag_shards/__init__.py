"""The shard process: it loads its pieces, and pools them for routers and direct clients."""
