"""Copies under updates, swaps, rollbacks and restarts. Each answer is checked for its version."""

import numpy as np
import pytest

from shardbag import Client
from tests.support.cluster import Cluster, wait_until
from tests.support.copies import ROOMY, cache_of, held_by, wait_until_unasked
from tests.support.versions import QUICK, TABLES, History, Traffic

ROOM = [f"--local-bytes={ROOMY}"]
DEFAULT = None, None, None  # No model, version or base is named.


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    return History(tmp_path_factory.mktemp("models") / "model")


@pytest.fixture(scope="module")
def cluster(history):
    with Cluster(history.path, 2, *QUICK, router_arguments=ROOM) as running:
        yield running


@pytest.fixture(params=["routed", "direct", "router"])
def client(request, cluster):
    """Named for who holds the copies."""
    room = 0 if request.param == "router" else ROOMY
    with Client(cluster.address, 30, direct=request.param == "direct", local_bytes=room) as client:
        yield client


def settle(cluster, history, client, version, **options):
    """Until this version answers, from copies alone."""
    wait_until(lambda: history.check(client, **options) == version, f"version {version} answers")
    if client._client._local_bytes:  # Once a client offers copies, the router uses none of its own.
        wait_until(lambda: history.check(client, **options) and held_by(client), "it has copies")
    wait_until_unasked(cluster.shards, lambda: history.check(client, **options))


def test_copies_follow_updates_swaps_and_rollbacks(cluster, history, client):
    first = history.swap()
    settle(cluster, history, client, first)
    for _ in range(3):
        settle(cluster, history, client, history.update())
    try:
        for version in (first + 1, first, first + 2):
            history.directory.activate(version)
            settle(cluster, history, client, version)
    finally:
        history.directory.activate(None)
    settle(cluster, history, client, history.update())
    settle(cluster, history, client, history.swap())


def test_a_copy_is_never_staler_than_the_shards(cluster, history, client):
    settle(cluster, history, client, history.swap())
    with Client(cluster.address, 30, direct=client._client._is_direct, local_bytes=0) as other:
        other._client._use_no_copies()
        version = history.update()
        wait_until(lambda: history.check(other) == version, "the update is served")
        if client._client._is_direct:  # It learns of versions by itself, as it does with no copies.
            wait_until(lambda: history.check(client) == version, "the client has heard")
    assert history.check(client) == version


def test_two_named_versions_each_get_their_own_rows(cluster, history, client):
    old = history.swap()
    settle(cluster, history, client, old)
    history.check(client, version=old)
    new = history.update()
    settle(cluster, history, client, new)

    def both():
        assert [history.check(client, version=each) for each in (old, new)] == [old, new]

    wait_until_unasked(cluster.shards, both)


@pytest.mark.parametrize("direct", [False, True])
def test_only_changed_rows_travel(cluster, history, direct):
    with Client(cluster.address, 30, direct=direct, local_bytes=ROOMY) as client:
        settle(cluster, history, client, history.swap())
        cache = cache_of(client)
        before, copies = cache.fetched_bytes, dict(cache.copies_for(DEFAULT).by_table)
        assert before >= sum(table.nbytes for table in TABLES)
        version = history.update(only="cut")
        settle(cluster, history, client, version)
        assert cache.fetched_bytes - before == 6 * (4 + TABLES[0].row_bytes)
        kept = {n for n, copy in cache.copies_for(DEFAULT).by_table.items() if copy is copies[n]}
        assert kept == {"whole", "copied"}


def test_copies_outlast_a_restart_and_follow_what_came_meanwhile(cluster, history, client):
    settle(cluster, history, client, history.swap())
    for shard in cluster.shards:
        shard.kill()
    history.update()
    version = history.update()
    for shard in cluster.shards:
        shard.start()
    cluster.wait_whole()
    settle(cluster, history, client, version)


def test_no_answer_mixes_versions_under_random_changes(cluster, history):
    random, first = np.random.default_rng(0), history.swap()
    with Traffic(history, cluster.address, local_bytes=ROOMY) as traffic:
        traffic.reach(first)
        for _ in range(40):
            if (draw := random.random()) < 0.25:
                version = int(random.integers(first, history.newest + 1))
                history.directory.activate(version)
                traffic.reach(version, answers=int(random.choice([1, 30])))
                history.directory.activate(None)
            else:
                only = random.choice([None, *(table.name for table in TABLES)])
                history.swap() if draw < 0.35 else history.update(only)
            traffic.reach(history.newest, answers=int(random.choice([1, 30])))
        assert all(cache_of(client).fetched_bytes for client in traffic.clients)
