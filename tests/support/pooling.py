"""A shard's pooling, with no server."""

import asyncio
import math

from shardbag.base.context import CallContext
from shardbag_shards.server.keys import FoundKeys
from shardbag_shards.server.workers import Workers


def pool_as_a_shard(loaded, work):
    workers = Workers(2, lambda _: None)
    if workers.is_small(loaded, work, 1):
        return workers.pool_now(loaded, work, math.inf)
    return asyncio.run(workers.pool(loaded, FoundKeys(work), CallContext(math.inf), 1)).data
