"""A shard with no replica left."""

import asyncio
import time

import pytest

from shardbag import AsyncClient, Client, Unavailable
from tests.support.cluster import Cluster, wait_until
from tests.support.faults import frozen, wait_state
from tests.support.load import Load


@pytest.fixture(scope="module")
def cluster(model_dir):
    with Cluster(model_dir, 2, router_arguments=["--local-bytes=0"]) as running:
        with Client(running.address) as client:
            slots = {piece.table: piece.shard for piece in client.model().pieces}
        assert slots["left"] != slots["right"]
        running.slot, running.left = slots["left"], running.shards[slots["left"]]
        yield running


def answers(client):
    try:
        return client.lookup({"left": [[3]]})
    except Unavailable:
        return None


def test_requests_that_need_it_fail_fast_and_resume_soon_after_its_return(cluster, reference):
    with Load(reference, cluster.address, keys=["right", "copied"]) as others:
        others.advance()
        cluster.left.kill()
        for client in others.clients * 5:
            started = time.monotonic()
            with pytest.raises(Unavailable, match=f"shard {cluster.slot} of 2 has no live replica"):
                client.lookup({"left": [[3]], "right": [[4]]})
            assert time.monotonic() - started < 2  # of a timeout of 20 s
            time.sleep(0.15)
        assert cluster.router.request("/readyz")[0] == 200

        cluster.left.start().wait_ready()
        ready_at = time.monotonic()
        for client in others.clients:
            pooled = wait_until(lambda client=client: answers(client), "it serves again")
            reference.check(pooled, {"left": [[3]]})
        assert time.monotonic() - ready_at < 2
        others.advance()
    assert others.errors == []


def test_partial_results_are_zeros_exactly_where_they_say(cluster, reference):
    # A copy of a small table would answer for the lost shard.
    partial = Load(reference, cluster.address, lookup={"allow_partial": True}, local_bytes=0)
    with partial, Load(reference, cluster.address) as strict:
        partial.advance()
        strict.advance()
        assert partial.missing == {()}
        cluster.left.kill()
        partial.advance(20)
        cluster.left.start().wait_ready()
        strict.advance()
    assert partial.errors == []
    assert ("left", "cut", "cut_too", "scored") in partial.missing
    assert not {"right", "copied"} & {name for names in partial.missing for name in names}
    assert strict.missing == {()}
    assert {type(error) for error in strict.errors} == {Unavailable}


def test_a_frozen_last_replica_is_given_up_on_and_found_again(cluster, reference):
    with Load(reference, cluster.address) as load:
        load.advance()
        with frozen(cluster.left):
            wait_state(cluster.router, cluster.left, "down")
            for client in load.clients:
                with pytest.raises(Unavailable, match=f"shard {cluster.slot} of 2"):
                    client.lookup({"left": [[3]]})
        load.advance()
    assert {type(error) for error in load.errors} == {Unavailable}


@pytest.mark.parametrize("direct", [False, True])
def test_a_client_whose_loop_rested_through_a_restart_fails_no_lookup(cluster, reference, direct):
    client, features = AsyncClient(cluster.wait_whole().address, 20, direct=direct), {"left": [[3]]}
    with asyncio.Runner() as loop:
        loop.run(client.lookup(features))
        cluster.left.kill()
        wait_state(cluster.router, cluster.left, "down")
        cluster.left.start()
        cluster.wait_whole()
        reference.check(loop.run(client.lookup(features)), features)
        loop.run(client.close())
