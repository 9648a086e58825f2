"""Local tables: copies of the small tables, pooled by the process that is nearest the caller.

`tables` is what a client or a router uses. Its `cache` chooses tables by the `demand` for them, and
has `fetch` bring their rows from a `source`, to `receivers` that make each `copy`. `keys` finds
keys in them, `copies` pools them, and `finish` puts those sums and the shards' together.
"""
