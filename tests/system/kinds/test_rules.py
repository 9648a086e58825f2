"""One rule each. Every column of row i holds i + 1."""

import numpy as np
import pytest
import torch
from torchrec import KeyedJaggedTensor

from shardbag import Client, InvalidRequest, JaggedBatch
from shardbag.model.id_map import IdMap
from shardbag.model.schema import Schema, Table
from shardbag.store.write import write_model
from tests.support.cluster import Cluster
from tests.support.models import counting_rows

TABLES = (
    Table("skip", 10, 1, ("skip",), "mean", ids="skip", sharding="row_wise"),
    Table("signed", 10, 1, ("hash",), "sum", ids="modulo", sharding="row_wise"),
    Table("unsigned", 10, 1, ("hash",), "sum", ids="modulo_unsigned", sharding="row_wise"),
    Table("zch", 4, 1, ("zch",), "sum", ids="zch"),
    Table("placed", 10, 1, ("placed",), "sum", ids="skip", position_weights=((100.0, 1.0),)),
    Table("clicks", 10, 16, ("clicks",), "none", sharding="row_wise"),
)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("kinds") / "m"
    id_map = IdMap(np.array([-7, 5, 2**50, 2**63 - 1]), np.array([2, 0, 1, 3]))
    write_model(path, Schema(TABLES), {t.name: counting_rows(t) for t in TABLES}, {"zch": id_map})
    return path


@pytest.fixture(scope="module")
def cluster(directory):
    with Cluster(directory, 2) as running:
        yield running


@pytest.fixture
def client(cluster):
    with Client(cluster.address, timeout=30) as connected:
        yield connected


def test_skipped_ids_leave_the_mean_and_are_counted(client, cluster):
    def skipped():
        return cluster.router.metric("shardbag_feature_skipped_ids_total", feature="skip")

    before = skipped()
    pooled = client.lookup({"skip": [[1, -1, 9, 10, 2**32 + 1], [2**63 - 1]]})
    assert pooled.values.tolist() == [[6], [0]]
    assert skipped() - before == 4


@pytest.mark.parametrize(
    "minus_one", [[-1], [2**64 - 1], np.int32([-1]), np.uint64([2**64 - 1]), [np.uint64(2**64 - 1)]]
)
def test_the_same_64_bits_signed_and_unsigned(client, minus_one):
    pooled = client.lookup(JaggedBatch(["hash"], minus_one, [1]))
    assert pooled.values.tolist() == [[-1 % 10 + 1, (2**64 - 1) % 10 + 1]]


def test_many_large_ids_are_not_narrowed_on_the_wire(client):
    ids = np.full(5000, 2**32 + 1)
    assert client.lookup({"hash": ids[None]}).values.tolist() == [[5000 * 8] * 2]


def test_unknown_zch_ids_share_the_last_row(client):
    pooled = client.lookup({"zch": [[-7], [5], [2**50], [0], [5 + 2**32], [-(2**63)]]})
    assert pooled.values[:, 0].tolist() == [3, 1, 2, 4, 4, 4]


def test_positions_count_the_ids_that_are_kept_and_have_an_end(client):
    assert client.lookup({"placed": [[1, 2], [99, 2, 1], []]}).values[:, 0].tolist() == [
        203,
        302,
        0,
    ]
    with pytest.raises(InvalidRequest, match=r"'placed': sample 1 has 3 ids, .* only 2 positions"):
        client.lookup({"placed": [[], [1, 2, 3]]})
    with pytest.raises(InvalidRequest, match="has weights, but none of its tables is weighted"):
        client.lookup({"placed": [[1]]}, {"placed": [[2.0]]})


def test_a_repeated_id_is_fetched_once(client, cluster):
    def fetched():
        return sum(shard.metric("shardbag_shard_ids_total") for shard in cluster.shards)

    before, ids = fetched(), np.random.default_rng(0).integers(10, size=(4, 100))
    pooled = client.lookup({"clicks": ids})
    assert fetched() - before == 10
    assert (pooled.keys, pooled.values.shape) == ([], (4, 0))
    values, lengths = pooled.sequences["clicks"]
    assert lengths.tolist() == [100] * 4
    np.testing.assert_array_equal(values, (ids + 1).reshape(-1, 1).repeat(16, axis=1))


def test_sequences_check_their_ids_and_may_be_empty(client):
    with pytest.raises(InvalidRequest, match=r"'clicks': id 10 \(sample 1\)"):
        client.lookup({"clicks": [[1], [2, 10]]})
    for bags in [], [[], []]:
        values, lengths = client.lookup({"clicks": bags}).sequences["clicks"]
        assert (values.shape, lengths.tolist()) == ((0, 16), [0] * len(bags))
    assert client.model().sequence_keys == ["clicks"]


def test_a_shared_bag_is_sent_and_pooled_once(client, cluster):
    def sent():
        return cluster.router.metric("shardbag_feature_ids_total", feature="skip")

    before, features = sent(), {"skip": [[1, 3]], "zch": [[5], [-7], [5]]}
    pooled = client.lookup(features, inverse_indices={"skip": [0, 0, 0]})
    assert pooled.values.tolist() == [[3, 1], [3, 3], [3, 1]]
    assert sent() - before == 2


def test_inverse_indices_apply_even_when_all_keys_have_as_many_bags(client):
    inverse = (["zch", "skip"], torch.tensor([[1, 0, 1], [0, 0, 1]]))
    kjt = KeyedJaggedTensor(
        ["skip", "zch"],
        torch.tensor([0, 1, 5, -7]),
        lengths=torch.ones(4, dtype=torch.int32),
        inverse_indices=inverse,
    )
    assert client.lookup(kjt).values.tolist() == [[1, 3], [1, 1], [2, 3]]


def test_a_variable_batch_splits_as_in_torchrec():
    sizes, lengths, values = [1, 3, 0, 2], [2, 1, 0, 1, 1, 2], list(range(7))
    batch = JaggedBatch(list("abcd"), values, lengths, batch_size_per_key=sizes)
    kjt = KeyedJaggedTensor(
        list("abcd"),
        torch.tensor(values),
        lengths=torch.tensor(lengths),
        stride_per_key_per_rank=[[size] for size in sizes],
    )
    for ours, theirs in zip(batch.split([1, 2, 1]), kjt.split([1, 2, 1]), strict=True):
        assert list(ours.batch_size_per_key) == theirs.stride_per_key()
        assert ours.lengths.tolist() == theirs.lengths().tolist()
        assert ours.values.tolist() == theirs.values().tolist()


def test_a_lost_shard_zeroes_a_whole_sequence_output(directory):
    with Cluster(directory, 2) as cluster, Client(cluster.address, timeout=30) as client:
        cluster.shards[1].kill()
        pooled = client.lookup({"clicks": [[0, 9]]}, allow_partial=True)
    assert pooled.missing == ["clicks"]
    assert pooled.sequences["clicks"].values.tolist() == [[0] * 16] * 2


def test_explain_shows_each_kind_of_id(cluster, client):
    features = {"skip": [[12, 9]], "zch": [[5], [0]], "placed": [[4, 0], []], "clicks": [[2], []]}
    body = {"features": features, "inverse_indices": {"skip": [0, 0]}}
    outputs = {
        out["name"]: out["samples"] for out in cluster.router.json("/v1/explain", body)["outputs"]
    }
    shard = next(p.shard for p in client.model().pieces if (p.table, p.stop) == ("skip", 10))
    skipped = {"id": 12, "row": None, "shard": None, "weight": None, "vector": None}
    kept = {"id": 9, "row": 9, "shard": shard, "weight": None, "vector": [10]}
    assert outputs["skip"] == [{"ids": [skipped, kept], "result": [10]}] * 2
    assert [(s["ids"][0]["row"], s["ids"][0]["vector"]) for s in outputs["zch"]] == [
        (None, [1]),
        (None, [4]),
    ]
    assert [(step["weight"], step["vector"]) for step in outputs["placed"][0]["ids"]] == [
        (100, [5]),
        (1, [1]),
    ]
    assert outputs["placed"][0]["result"] == [501]
    assert (outputs["clicks"][0]["ids"][0]["vector"], outputs["clicks"][0]["result"]) == (
        [3] * 16,
        None,
    )


def test_explain_counts_a_bag_once_for_each_sample_that_shows_it(cluster):
    body = {"features": {"skip": [[1] * 100]}, "inverse_indices": {"skip": [0] * 100}}
    status, text = cluster.router.request("/v1/explain", body)
    assert status == 400
    assert "2048 bags and ids at most, not 10100" in text
