"""Metrics hold the numbers of the lookups that were made."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from shardbag import Client, InvalidRequest, NotFound
from tests.support.cluster import Cluster
from tests.support.documented import DOCUMENTED


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """After three lookups that succeed, and three that fail."""
    model = DOCUMENTED.write(tmp_path_factory.mktemp("models") / "ctr")
    with Cluster(model, 2, "--device=cpu") as running, Client(running.address, 30) as client:
        # Rows 0 to 3 of `history` are on shard 0, and rows 4 to 7 on shard 1.
        client.lookup({"history": [[0, 1, 7], [], []]})
        running.router.json("/v1/lookup", {"features": {"history": [[2], [3]]}})
        client.lookup({}, batch_size=5)
        with pytest.raises(InvalidRequest):
            client.lookup({"not-a-feature": [[1]]})
        with pytest.raises(NotFound):
            client.lookup({"history": [[1]]}, version=9)
        running.router.request("/v1/lookup", b"{")
        yield running


def test_requests_by_outcome(cluster):
    counts = {"ok": 3, "invalid_request": 2, "not_found": 1, "unavailable": 0, "internal": 0}
    metric = cluster.router.metric
    assert {key: metric("shardbag_requests_total", outcome=key) for key in counts} == counts
    assert metric("shardbag_requests_total") == 6
    for shard, calls in zip(cluster.shards, [2, 1], strict=True):
        assert shard.metric("shardbag_shard_requests_total", outcome="ok") == calls


def test_latency_by_stage_and_by_shard(cluster):
    metric = cluster.router.metric
    assert metric("shardbag_request_seconds_count") == 3
    assert metric("shardbag_request_seconds_bucket", le="+Inf") == 3
    for stage in ("decode", "split", "shards", "merge"):
        assert metric("shardbag_stage_seconds_count", stage=stage) == 3
        assert metric("shardbag_stage_seconds_sum", stage=stage) > 0
    # The stages are parts of the whole, on one clock.
    assert metric("shardbag_stage_seconds_sum") <= metric("shardbag_request_seconds_sum")
    for slot, calls in enumerate([2, 1]):
        assert metric("shardbag_call_seconds_count", shard=str(slot)) == calls
        on_shard = cluster.shards[slot].metric
        assert on_shard("shardbag_shard_stage_seconds_count", stage="kernel") == calls


def test_batch_sizes_and_ids(cluster):
    metric = cluster.router.metric
    assert metric("shardbag_batch_samples_sum") == 3 + 2 + 5
    assert metric("shardbag_batch_samples_bucket", le="4.0") == 2
    for kind, count in {"ids": 5, "bags": 5, "empty_bags": 2}.items():
        assert metric(f"shardbag_feature_{kind}_total", feature="history") == count
        assert metric(f"shardbag_feature_{kind}_total", feature="user") == 0
    assert [shard.metric("shardbag_shard_ids_total") for shard in cluster.shards] == [4, 1]


def test_what_is_held_where(cluster):
    assert cluster.router.metric("shardbag_model_version", model="ctr") == 1
    for slot, shard in enumerate(cluster.shards):
        # Four rows, each padded to 16 bytes.
        assert shard.metric("shardbag_shard_table_bytes", table="item") == 64
        assert cluster.router.metric("shardbag_table_bytes", table="item", shard=str(slot)) == 64
        assert cluster.router.metric("shardbag_replicas", shard=str(slot)) == 1
        assert shard.metric("shardbag_shard_info", shard=str(slot), device="cpu") == 1


def test_names_are_ours_and_labels_never_come_from_a_request(cluster):
    for process in (cluster.router, *cluster.shards):
        text = process.request("/metrics")[1]
        prefixes = {family.name.split("_")[0] for family in text_string_to_metric_families(text)}
        assert prefixes == {"shardbag"}
        assert "not-a-feature" not in text
