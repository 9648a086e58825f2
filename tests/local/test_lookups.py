"""What copies change about a lookup, and what they must not."""

import json
import time

import numpy as np
import pytest
from safetensors.numpy import save_file

from shardbag import Client, InvalidRequest, Unavailable
from shardbag.model.schema import Table
from tests.support.cluster import Cluster, router, run, wait_until
from tests.support.copies import cache_of, held_by, ids_pooled_by, wait_until_unasked, warm
from tests.support.faults import wait_state
from tests.support.models import Reference, counting_rows

# A tenth of the rows is room for all but the two big tables. Row i holds i + 1.
MODEL = Reference(
    [
        Table("big", 20_000, 8, ("big",), "sum", sharding="table_wise"),
        Table("other", 20_000, 8, ("other",), "sum", sharding="table_wise"),
        Table("small", 1000, 8, ("small",), "sum", sharding="row_wise"),
        Table("tiny", 10, 8, ("tiny",), "mean", sharding="table_wise"),
        Table("lenient", 10, 8, ("lenient",), "sum", ids="skip"),
    ],
    counting_rows,
)
SMALL = {"small": [[1, 999], [2]], "tiny": [[3, 4], []]}
MIXED = {"big": [[5], [6, 7]], **SMALL}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    path = MODEL.write(tmp_path_factory.mktemp("models") / "m")
    with Cluster(path, 2, router_arguments=["--max-ids=500"]) as running:
        yield running


def test_by_default_the_shards_pool_only_the_big_tables(cluster, client):
    warm(client, SMALL, MIXED)
    before = ids_pooled_by(cluster.shards)
    MODEL.check(client.lookup(MIXED), MIXED)
    assert ids_pooled_by(cluster.shards) - before == 3


def test_the_router_keeps_copies_for_callers_that_have_none(cluster):
    def look_up():
        answer = cluster.router.json("/v1/lookup", {"features": SMALL})
        np.testing.assert_array_equal(answer["values"], MODEL.values(SMALL))

    wait_until_unasked(cluster.shards, look_up)
    assert cluster.router.metric("shardbag_local_table_bytes", table="small") == 1000 * 32
    assert cluster.router.metric("shardbag_local_fetched_bytes_total") >= 1010 * 32


def test_a_lookup_of_local_tables_alone_still_asks_a_shard(cluster, client):
    warm(client, SMALL, SMALL)

    def answered():
        return sum(s.metric("shardbag_shard_requests_total", outcome="ok") for s in cluster.shards)

    before = answered()
    MODEL.check(client.lookup(SMALL), SMALL)
    assert answered() == before + 1


def test_one_lookup_fetches_nothing(client):
    client.lookup(MIXED)
    time.sleep(0.5)
    assert cache_of(client).fetched_bytes == 0


@pytest.mark.parametrize(("room", "tables"), [(320, {"tiny"}), (32_319, {"tiny"}), (32_320, SMALL)])
def test_the_bound_goes_to_the_tables_that_save_most_for_their_size(cluster, mode, room, tables):
    with Client(cluster.address, local_bytes=room, **mode) as client:
        warm(client, tables, MIXED)
        assert sum(copy.rows.nbytes for copy in cache_of(client).held.values()) <= room


def test_zero_turns_copies_off(cluster, mode):
    with Client(cluster.address, local_bytes=0, **mode) as client:
        for _ in range(20):
            MODEL.check(client.lookup(MIXED), MIXED)
            time.sleep(0.02)
        assert cache_of(client).fetched_bytes == 0


@pytest.mark.parametrize("bad", [-1, 1.5, "32MiB", True])
def test_a_bound_that_is_no_count_is_refused(bad):
    with pytest.raises(InvalidRequest, match="local_bytes"):
        Client("127.0.0.1:1", local_bytes=bad)


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({"small": [[1000], [2]]}, {}),
        ({"tiny": [[1], [-1]]}, {}),
        ({"tiny": [[1] * 500, []]}, {}),
        ({"small": [[1], [999] * 70]}, {"dtype": "fp16"}),
        ({}, {"tables": ["absent"]}),
    ],
    ids=["id", "negative id", "limit", "overflow", "table"],
)
def test_a_refusal_is_the_same_with_and_without_copies(cluster, client, changes, options):
    warm(client, SMALL, MIXED)
    with Client(cluster.address, direct=True, local_bytes=0) as without:
        refusals = []
        for each in (client, without):
            with pytest.raises(InvalidRequest) as refusal:
                each.lookup(MIXED | changes, **options)
            refusals.append(str(refusal.value))
    assert refusals[0] == refusals[1]


def test_only_the_tables_that_are_asked_for_answer(client):
    warm(client, SMALL, MIXED)
    pooled = client.lookup(MIXED, tables=["tiny", "big"])
    MODEL.check(pooled, {key: MIXED[key] for key in ("big", "tiny")})


def test_the_router_counts_what_a_client_pools_itself_and_no_fetch(cluster):
    features = {"tiny": [[3, 4], []], "lenient": [[1, 77], [-1]]}
    series = {
        ("shardbag_requests_total", "outcome", "ok"): 1,
        ("shardbag_feature_ids_total", "feature", "tiny"): 2,
        ("shardbag_feature_bags_total", "feature", "tiny"): 2,
        ("shardbag_feature_empty_bags_total", "feature", "tiny"): 1,
        ("shardbag_feature_skipped_ids_total", "feature", "lenient"): 2,
    }

    def counts():
        return np.array([cluster.router.metric(name, **{k: v}) for name, k, v in series])

    before, lookups = counts(), 0
    with Client(cluster.address) as client:
        while lookups < 1 or held_by(client) != set(features):
            lookups += bool(client.lookup(features))
            assert lookups < 3000
        client.lookup(features)
    assert (counts() - before).tolist() == [(lookups + 1) * each for each in series.values()]


def test_verify_and_explain_ask_the_shards(cluster, tmp_path):
    checkpoint = tmp_path / "model.safetensors"
    save_file({f"embedding_bags.{n}.weight": rows for n, rows in MODEL.source.items()}, checkpoint)
    tables = [{"name": t.name, "pooling": t.pooling, "ids": t.ids} for t in MODEL.schema.tables]
    (config := tmp_path / "tables.json").write_text(json.dumps({"tables": tables}))
    wait_until_unasked(
        cluster.shards, lambda: cluster.router.json("/v1/lookup", {"features": SMALL})
    )
    with router(cluster.shards, "--local-bytes=0", "--max-ids=500") as without:
        pooled = []
        for each in (cluster.router, without.wait_ready()):
            before = ids_pooled_by(cluster.shards)
            each.json("/v1/explain", {"features": SMALL})
            explained = ids_pooled_by(cluster.shards)
            done = run("verify", each.address, checkpoint, "--config", config, "--rows=20")
            assert done.returncode == 0, done.stderr
            pooled.append((explained - before, ids_pooled_by(cluster.shards) - explained))
    assert pooled[0] == pooled[1] and min(pooled[0]) > 0


def test_a_copy_answers_for_a_lost_shard(cluster, client):
    warm(client, SMALL, MIXED)
    lost = next(piece.shard for piece in client.model().pieces if piece.table == "big")
    cluster.shards[lost].kill()
    try:
        wait_state(cluster.router, cluster.shards[lost], "down")
        MODEL.check(client.lookup(SMALL), SMALL)
        pooled = client.lookup(MIXED, allow_partial=True)
        assert pooled.missing == ["big"] and not pooled["big"].any()
        np.testing.assert_array_equal(pooled["small"], MODEL.outputs(SMALL)["small"])
        with pytest.raises(Unavailable, match="output 'big'"):
            client.lookup(MIXED)

        # Copies alone never answer: nobody could say that they are current.
        cluster.shards[1 - lost].kill()
        wait_state(cluster.router, cluster.shards[1 - lost], "down")
        with pytest.raises(Unavailable):
            client.lookup(SMALL)
    finally:
        for shard in cluster.shards:
            shard.kill()
            shard.start()
        cluster.wait_whole()
    wait_until(lambda: held_by(client), "the copies are still there")
