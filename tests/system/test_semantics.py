"""The rules of docs/semantics.md, routed and direct. Every column of row i holds i + 1."""

import numpy as np
import pytest
import torch
from torchrec import KeyedJaggedTensor

from shardbag import Client, InvalidRequest, JaggedBatch, NotFound, Unavailable
from tests.support.cluster import Cluster, free_port, router, wait_until
from tests.support.models import Reference
from tests.support.torchrec_reference import make_kjt


def test_outputs_are_in_model_order_whatever_the_order_of_keys(client):
    features = {"copied": [[0]], "tags": [[1]], "big": [[2]], "mean": [[3]], "sum": [[0, 1]]}
    for keys in (list(features), list(reversed(features))):
        pooled = client.lookup({key: features[key] for key in keys}, {"tags": [[10]]})
        assert pooled.keys == ["sum", "mean", "big", "copied", "tags"]
        assert pooled.dims == [2, 2, 3, 1, 2]
        assert pooled.values.tolist() == [[3, 3, 4, 4, 3, 3, 3, 1, 20, 20]]
        assert (pooled.values.dtype, pooled.version, pooled.missing) == (np.float32, 1, [])


def test_tables_picks_among_the_outputs_of_the_keys(client):
    pooled = client.lookup({"shared": [[1, 999]], "sum": [[0]]}, tables=["big", "means"])
    assert (pooled.keys, pooled.values.tolist()) == (["shared@big"], [[1002] * 3])
    assert client.lookup({"sum": [[0]]}, tables=[]).values.shape == (1, 0)
    with pytest.raises(InvalidRequest, match="unknown table 'bgi'"):
        client.lookup({"sum": [[0]]}, tables=["bgi"])


def test_a_feature_of_two_tables_on_different_shards_gives_both_outputs(client):
    shard_of = {piece.table: piece.shard for piece in client.model().pieces}
    assert shard_of["big"] != shard_of["other"]
    pooled = client.lookup({"shared": [[1, 3]]})
    assert pooled.keys == ["shared@big", "shared@other"]
    assert pooled["shared@big"].tolist() == [[6] * 3]
    assert pooled["shared@other"].tolist() == [[3] * 3]


def test_an_unweighted_table_ignores_the_weights_of_a_feature_that_it_shares(client):
    pooled = client.lookup({"both": [[1, 8]]}, {"both": [[0.5, 2]]})
    assert pooled.keys == ["both@copied", "both@scored"]
    assert pooled.values.tolist() == [[11, 19, 19]]
    assert client.lookup({"both": [[1, 8]]}, tables=["copied"]).values.tolist() == [[11]]


@pytest.mark.parametrize(
    ("features", "batch_size", "rows"),
    [
        ({}, 8, 8),
        ({}, None, 0),
        ([], 3, 3),
        ([], None, 0),
        (KeyedJaggedTensor.empty(), None, 0),
        (KeyedJaggedTensor([], torch.empty(0), lengths=torch.empty(0), stride=7), None, 7),
        (JaggedBatch([], [], [], batch_size=5), None, 5),
    ],
)
def test_a_dense_only_request_gets_no_keys(client, features, batch_size, rows):
    pooled = client.lookup(features, batch_size=batch_size)
    assert (pooled.keys, pooled.dims, pooled.values.shape, pooled.version) == ([], [], (rows, 0), 1)


def test_before_any_shard_dense_only_requests_get_version_zero(mode):
    with router([f"127.0.0.1:{free_port()}"]) as alone, Client(alone.address, **mode) as client:
        alone.wait_ready("/healthz")
        pooled = client.lookup({}, batch_size=8)
        assert (pooled.values.shape, pooled.version) == ((8, 0), 0)
        with pytest.raises(Unavailable, match=r"no complete model yet.*nothing is listening"):
            client.lookup({"sum": [[0]]})


def test_a_model_with_no_tables_is_served(tmp_path, mode):
    with (
        Cluster(Reference([]).write(tmp_path / "m"), 2) as up,
        Client(up.address, **mode) as client,
    ):
        pooled = client.lookup({}, batch_size=4)
        assert (pooled.keys, pooled.values.shape, pooled.version) == ([], (4, 0), 1)
        assert client.model().tables == ()
        with pytest.raises(InvalidRequest, match="unknown feature 'a'"):
            client.lookup({"a": [[1]]})


def test_a_batch_of_zero_and_empty_bags(client):
    assert client.lookup({"sum": []}).values.shape == (0, 2)
    assert client.lookup({"big": [], "tags": []}, {"tags": []}).values.shape == (0, 5)
    empty = [[], [], []]
    pooled = client.lookup(dict.fromkeys(["sum", "mean", "big", "tags"], empty), {"tags": empty})
    assert pooled.values.tolist() == [[0] * 9] * 3


@pytest.mark.parametrize("id_type", [np.int32, np.int64])
@pytest.mark.parametrize("length_type", [np.int32, np.int64])
@pytest.mark.parametrize("form", ["lengths", "offsets"])
def test_every_integer_form_gives_the_same_and_changes_nothing(client, id_type, length_type, form):
    ids = np.array([0, 3, 0, 3], id_type)
    sizes = np.array({"lengths": [2, 0, 2, 0], "offsets": [0, 2, 2, 4, 4]}[form], length_type)
    before = ids.tolist(), sizes.tolist()
    batch = JaggedBatch(["sum", "mean"], values=ids, **{form: sizes})
    for _ in range(2):
        assert client.lookup(batch).values.tolist() == [[5, 5, 2.5, 2.5], [0, 0, 0, 0]]
    assert (ids.tolist(), sizes.tolist()) == before


def test_torchrec_tensors_alone_and_as_a_list(client):
    ids, scores = make_kjt({"sum": [[0], [1]]}), make_kjt({"tags": [[9], []]}, {"tags": [[2], []]})
    assert client.lookup(ids).values.tolist() == [[1, 1], [2, 2]]
    pooled = client.lookup([scores, KeyedJaggedTensor.empty(), ids])
    assert pooled.values.tolist() == [[1, 1, 20, 20], [2, 2, 0, 0]]


ONE = JaggedBatch(["sum"], [0], [1])


@pytest.mark.parametrize(
    ("features", "weights", "message"),
    [
        ({"nope": [[0]]}, None, "unknown feature 'nope'; the model has 'tags'"),
        ({"\ud800": [[0]]}, None, "not valid text|unknown feature"),
        ([ONE, ONE], None, "'sum' is given twice"),
        ([ONE, JaggedBatch(["mean"], [], [0, 0])], None, "'mean' has 2 samples, but .* is 1"),
        ({"sum": [[1.5]]}, None, "feature 'sum': 1.5 is not a 64-bit integer"),
        ({"sum": [[2**64]]}, None, "feature 'sum': 18446744073709551616 is not"),
        ({"big": [[], [1000]]}, None, r"'big': id 1000 \(sample 1\) .* 'big', which has 1000 rows"),
        ({"big": [[-1]]}, None, "'big': id -1 "),
        ({"copied": [[2**32]]}, None, "'copied': id 4294967296 "),
        ({"shared": [[900]]}, None, "outside table 'other', which has 900 rows"),
        ({"tags": [[1]]}, None, "'tags' has no weights, but its table 'scored' is weighted"),
        ({"both": [[1]]}, None, "'both' has no weights"),
        ({"sum": [[1]]}, {"sum": [[1]]}, "'sum' has weights, but none of its tables is weighted"),
        ({"tags": [[1]]}, {"tags": [[float("nan")]]}, "'tags': weight nan .* not a finite"),
        ({"tags": [[], [1]]}, {"tags": [[], [1e39]]}, r"weight inf \(sample 1\)"),
    ],
)
def test_an_invalid_request_names_its_cause(client, features, weights, message):
    with pytest.raises(InvalidRequest, match=message):
        client.lookup(features, weights)
    assert client.lookup(ONE).values.tolist() == [[1, 1]]


def test_fp16_replies_are_rounded_once_and_never_overflow(client):
    pooled = client.lookup({"sum": [[0, 3]], "big": [[999] * 65]}, dtype="fp16")
    assert pooled.values.dtype == np.float16
    assert pooled.values.tolist() == [[5, 5, 64992, 64992, 64992]]
    # The sums on the way to these are far past fp16.
    assert (
        client.lookup({"shared": [[899] * 99]}, tables=["other"], dtype="fp16").values[0, 0] == 900
    )
    assert (
        client.lookup({"tags": [[0, 9]]}, {"tags": [[-1e6, 1e5]]}, dtype="fp16").values[0, 0] == 0
    )
    for features, weights in [({"big": [[999] * 66]}, None), ({"tags": [[9]]}, {"tags": [[-7e3]]})]:
        with pytest.raises(InvalidRequest, match=r"does not fit in fp16.*ask for fp32"):
            client.lookup(features, weights, dtype="fp16")


@pytest.mark.parametrize("features", [ONE, {}])
def test_another_model_or_version_is_not_found(cluster, mode, features):
    with Client(cluster.address, model="ctr", **mode) as client:
        assert client.lookup(features, version=1).version == 1
        with pytest.raises(NotFound, match="version 7 of model 'ctr' is not held"):
            client.lookup(features, version=7)
    with Client(cluster.address, model="cvr", **mode) as client:
        for call in (client.model, lambda: client.lookup(features)):
            with pytest.raises(NotFound, match="model 'cvr' is not served here; 'ctr' is"):
                call()


def test_a_lost_shard_is_named_and_gives_zeros_only_on_request(counting_dir, mode):
    with Cluster(counting_dir, 2) as cluster, Client(cluster.address, **mode) as client:
        high = next(p.shard for p in client.model().pieces if (p.table, p.start) == ("sums", 2))
        client.lookup(ONE)
        cluster.shards[high].kill()
        with pytest.raises(Unavailable, match=f"shard {high} of 2 has no live replica"):
            client.lookup({"sum": [[0], [3]]})

        features = {"sum": [[0], [3]], "copied": [[1], [2]]}
        pooled = client.lookup(features, allow_partial=True)
        assert (pooled.missing, pooled.values.tolist()) == (["sum"], [[0, 0, 2], [0, 0, 3]])
        pooled = client.lookup({"sum": [[0], [1]], "copied": [[1], [2]]}, allow_partial=True)
        assert (pooled.missing, pooled.values.tolist()) == ([], [[1, 1, 2], [2, 2, 3]])

        cluster.shards[1 - high].kill()
        wait_until(lambda: cluster.router.metric("shardbag_replicas") == 0, "both shards are lost")
        pooled = client.lookup({}, batch_size=2)
        assert (pooled.values.shape, pooled.version) == ((2, 0), 1)
        assert cluster.router.request("/readyz")[0] == 200
