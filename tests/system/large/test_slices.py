"""A very large request goes in slices, and gets the answer or the error that it would whole."""

import numpy as np
import pytest

import shardbag
from shardbag import Client, InvalidRequest, JaggedBatch
from shardbag.routing.slices import SLICED_FROM_IDS
from tests.support.cluster import Cluster, wait_until
from tests.support.faults import states

ROWS = 40
POOLING = {"sum": "sum", "mean": "mean", "scored": "sum", "rows": "none", "skipped": "none"}
KEYED = {"keyed mean": "mean", "keyed rows": "none", "strict": "sum"}


@pytest.fixture(scope="module")
def rows():
    return np.random.default_rng(0).standard_normal((ROWS, 4), np.float32)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, rows):
    shardbag.publish(
        path := tmp_path_factory.mktemp("models") / "model",
        dict.fromkeys(POOLING, rows) | dict.fromkeys(KEYED, (np.arange(ROWS), rows)),
        pooling=POOLING | KEYED,
        is_weighted={"scored": True},
        ids={"skipped": "skip"},
        unknown={"keyed mean": "skip", "keyed rows": "skip"},
        sharding="row_wise",
    )
    with Cluster(path, 2) as running:
        yield running


@pytest.fixture
def both_ways(cluster, monkeypatch):
    """A direct client slices in this process, where the slices can be made small."""

    def look_up(*arguments, **options):
        for sliced_from in (SLICED_FROM_IDS, 0):
            monkeypatch.setattr("shardbag.fanout.admitted.SLICED_FROM_IDS", sliced_from)
            try:
                yield client.lookup(*arguments, **options)
            except InvalidRequest as error:
                yield error

    monkeypatch.setattr("shardbag.routing.slices._IDS_PER_SLICE", 50)
    with Client(cluster.address, 30, direct=True, local_bytes=0) as client:
        yield look_up


def random_request(seed, keys):
    random = np.random.default_rng(seed)
    size, longest = (1, 500) if seed % 3 == 0 else (random.integers(2, 20), 30)
    lengths = {
        key: random.integers(longest, size=size) * (random.random(size) < 0.8) for key in keys
    }
    reach = {key: ROWS + 9 * (key == "skipped" or key.startswith("keyed")) for key in keys}
    features = {key: [random.integers(reach[key], size=n) for n in lengths[key]] for key in keys}
    return features, {key: list(map(random.random, lengths[key])) for key in {"scored"} & {*keys}}


def assert_same(whole, sliced):
    for name in ("keys", "dims", "version", "missing", "unknown"):
        assert getattr(sliced, name) == getattr(whole, name)
    np.testing.assert_array_equal(sliced.values, whole.values, strict=True)
    assert list(sliced.sequences) == list(whole.sequences)
    np.testing.assert_equal(sliced.sequences, whole.sequences)


@pytest.mark.parametrize("keys", [[*POOLING, *KEYED], ["rows", "skipped", "keyed rows"], ["mean"]])
def test_slices_give_the_same_bits(cluster, both_ways, keys):
    def calls():
        return sum(shard.metric("shardbag_shard_requests_total") for shard in cluster.shards)

    before = calls()
    for seed in range(12):
        assert_same(*both_ways(*random_request(seed, keys), dtype=["fp32", "fp16"][seed % 2]))
    assert calls() - before > 12 * 2 * 2


@pytest.mark.parametrize("key", ["sum", "rows", "strict"])
def test_an_error_counts_samples_as_the_caller_does(both_ways, key):
    whole, sliced = both_ways({key: [[1] * 20] * 17 + [[2, 77]] + [[3]] * 5})
    assert str(sliced) == str(whole) and "sample 17" in str(whole)


@pytest.mark.parametrize("key", ["sum", "rows"])
def test_the_router_answers_millions_of_ids_in_small_calls(cluster, rows, key):
    ids = np.random.default_rng(0).integers(ROWS, size=(100, SLICED_FROM_IDS // 99), dtype="i4")
    before = cluster.shards[0].metric("shardbag_shard_requests_total")
    with Client(cluster.address, 60, local_bytes=0) as client:
        pooled = client.lookup(JaggedBatch([key], ids.ravel(), [ids.shape[1]] * 100))
    assert cluster.shards[0].metric("shardbag_shard_requests_total") - before >= 8
    assert cluster.router.metric("shardbag_feature_ids_total", feature=key) == ids.size
    if key == "rows":
        np.testing.assert_array_equal(pooled.sequences[key].values, rows[ids.ravel()])
    else:
        np.testing.assert_allclose(pooled.values, rows[ids].sum(axis=1, dtype=float), atol=0.5)


def test_an_output_that_one_slice_lacks_is_all_zeros(cluster, both_ways):
    features = {key: [[1] * 20] * 9 + [[1, ROWS - 1]] for key in ("sum", "rows")}
    cluster.shards[1].kill()
    wait_until(lambda: "down" in states(cluster.router).values(), "the shard is missed")
    whole, sliced = both_ways(features, allow_partial=True)
    assert_same(whole, sliced)
    assert sliced.missing == ["sum", "rows"] and not sliced.values.any()
