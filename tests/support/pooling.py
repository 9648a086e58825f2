"""A shard's pooling, with no server."""

import asyncio
import math

from shardbag_shards.server.workers import Workers


def pool_as_a_shard(loaded, work):
    workers = Workers(2, lambda _: None)
    blocks = workers.pool_if_small(loaded, work, math.inf)
    return blocks or asyncio.run(workers.pool(loaded, work, math.inf))
