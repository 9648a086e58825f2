"""Ways to see, and to wait for, the copies of small tables that a client or a router holds."""

from tests.support.cluster import wait_until

ROOMY = 2**24


def cache_of(client):
    return getattr(client, "_client", client)._session.local.cache


def held_by(client, model=None):
    """The tables that a client's next lookup would offer."""
    copies = cache_of(client).copies_for((model, None, None))
    return set(copies.by_table) if copies else set()


def warm(client, tables, *lookup, **options):
    """Repeat a lookup until the client holds exactly these tables."""

    def has_them():
        client.lookup(*lookup, **options)
        return held_by(client, options.get("model")) == set(tables)

    wait_until(has_them, f"the client has copies of {sorted(tables)}")


def ids_pooled_by(shards):
    return sum(shard.metric("shardbag_shard_ids_total") for shard in shards)


def wait_until_unasked(shards, look_up):
    """Repeat a lookup until it costs the shards no row: somebody has copies of all its tables."""

    def is_local():
        before = ids_pooled_by(shards)
        look_up()
        return ids_pooled_by(shards) == before

    wait_until(is_local, "the shards pool nothing")
