"""The shard process: it loads its pieces, and pools them for routers and direct clients.

A *piece* is a range of one table's rows. A *slot* is a shard's number in the plan, which its
replicas share. Imports point down: `server` answers calls, `versions` holds and finds the rows of
each version, and `kernels` sums rows. `server/shard.py` is where a lookup starts, and
`versions/manager.py` where a change of version does.
"""
