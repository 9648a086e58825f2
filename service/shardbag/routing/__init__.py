"""Splits a lookup into work for each shard, and merges their replies. NumPy only, with no I/O.

A lookup passes through these files in order:

1. `route`: from the request's keys alone, decide which kernel calls to make on which shards.
   It is built with `selection` and `output_group`, and reused by requests with the same keys.
   `shortcuts` make variants of it that move fewer bytes.
2. `prepare`: check the ids and weights, and turn raw ids into rows with `rewrite`.
3. `split`: give each kernel call its `bags`. The fan-out sends them to the shards.
4. `merge`: put the shards' replies together into the answer, minding `unknown_keys`.

An *output* is one feature looked up in one table. A *part* is one `JaggedBatch` of the request,
and a *key* is a feature's position in its part. A *piece* is a range of a table's rows on one
shard, and a table is *cut* if it has several ranges. A *block* is the reply to one kernel call.
"""
