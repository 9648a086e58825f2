"""Every kind of keyed table, through every front, against Python dicts."""

import asyncio
import json
from types import SimpleNamespace

import grpc
import numpy as np
import pytest

from shardbag import AsyncClient, Client, InvalidRequest, JaggedBatch, Pooled, hash_strings
from shardbag.v1.embeddings_pb2 import LookupRequest
from shardbag.v1.shards_pb2 import Bags, PoolRequest
from shardbag.v1.stream_pb2 import METHOD_POOL
from tests.compatibility.user import run
from tests.support.cluster import Cluster, wait_until
from tests.support.copies import ROOMY, cache_of, ids_pooled_by, warm
from tests.support.keyed import every_kind
from tests.support.raw import raw_stream, unary_lookup

MODEL = every_kind()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path, random = tmp_path_factory.mktemp("keyed") / "model", np.random.default_rng(0)
    MODEL.publish(path, random)
    MODEL.update(path, random)
    return path


@pytest.fixture(scope="module")
def cluster(path):
    with Cluster(path, 2, "--poll-seconds=0.02", router_arguments=["--local-bytes=0"]) as running:
        yield running


@pytest.fixture
def client(cluster, mode):
    with Client(cluster.address, local_bytes=0, **mode) as connected:
        yield connected


def known(name):
    return next(iter(MODEL.tables[name].rows))


def absent(name):
    table = MODEL.tables[name]
    return next(key for key in table.universe[::-1] if key not in table.rows)


# Large replies come in blocks, bags of one id as stored rows, and long sequences without repeats.
@pytest.mark.parametrize(("size", "longest"), [(1, 3), (7, 4), (300, 1), (150, 9)])
@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_answers_equal_the_dicts(client, size, longest, dtype):
    request = MODEL.request(np.random.default_rng(size), size, longest)
    MODEL.check(client.lookup(*request, dtype=dtype), *request, 2e-2 if dtype == "fp16" else 1e-5)


def test_a_call_that_a_shard_cuts_up_reports_each_unknown_key(client):
    table = MODEL.tables["skip_mean"]
    pair, count = [known("skip_mean"), absent("skip_mean")], 60_000
    keys = hash_strings(pair) if isinstance(pair[0], str) else np.array(pair)
    pooled = client.lookup(JaggedBatch(["skip_mean"], np.tile(keys, 3 * count), [6] * count))
    np.testing.assert_allclose(pooled.values, np.tile(table.rows[pair[0]], (count, 1)), atol=1e-5)
    assert pooled.unknown == {"skip_mean": 3 * count}


def test_http_takes_strings_and_counts_unknown_keys(cluster):
    features, weights = MODEL.request(np.random.default_rng(1), 5)
    answer = cluster.router.json("/v1/lookup", {"features": features, "weights": weights})
    sequences = {
        name: (each["values"], each["lengths"]) for name, each in answer["sequences"].items()
    }
    pooled = Pooled(answer["keys"], answer["dims"], np.array(answer["values"]), 0, [], sequences)
    pooled._unknown = {name: np.array(count) for name, count in answer["unknown"].items()}
    MODEL.check(pooled, features, weights)


def test_stock_grpc_sends_hashes(cluster):
    bag = [known("zeros_mean"), absent("zeros_mean")]
    tensor = {"keys": ["zeros_mean"], "lengths": np.array([2, 0], "<i4").tobytes()}
    request = LookupRequest(
        batch_size=2, features=[tensor | {"values": hash_strings(bag).tobytes()}]
    )
    request.string_features.append("zeros_mean")
    reply = unary_lookup(cluster.address, request)
    expected = MODEL.tables["zeros_mean"].answer([bag, []])
    np.testing.assert_allclose(np.frombuffer(reply.values, "<f4"), np.ravel(expected), atol=1e-6)
    [unknown] = reply.unknown
    assert (unknown.output, unknown.count) == ("zeros_mean", 1) and reply.has_checked_strings
    assert np.frombuffer(unknown.in_each_bag, "<i4").tolist() == [1, 0]
    request.integer_features.append("zeros_mean")
    with pytest.raises(grpc.RpcError, match="has integers, but table 'zeros_mean' takes strings"):
        unary_lookup(cluster.address, request)


@pytest.mark.parametrize("name", ["error_sum", "error_mean", "error_weighted", "error_none"])
def test_an_unknown_key_is_named_as_it_was_written(cluster, client, name):
    features = {name: [[known(name)], [], [known(name), absent(name)]]}
    weights = {name: [[1], [], [1, 1]]} if name == "error_weighted" else None
    message = f"feature {name!r}: key {absent(name)!r} (sample 2) is not in table {name!r}"
    with pytest.raises(InvalidRequest) as caught:
        client.lookup(features, weights)
    assert str(caught.value) == message
    status, text = cluster.router.request("/v1/lookup", {"features": features, "weights": weights})
    assert (status, json.loads(text)["error"]) == (400, message)


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"skip_sum": [["7"]]}, "'skip_sum' has strings, but table 'skip_sum' takes integers"),
        ({"zeros_sum": [[7]]}, "'zeros_sum' has integers, but table 'zeros_sum' takes strings"),
        ({"zeros_sum": np.array([[7]])}, "has integers"),
        ({"zeros_sum": [["a"], [7]]}, "feature 'zeros_sum': 7 is not a string"),
        ({"skip_sum": [[7], ["a"]]}, "'a' is not a 64-bit integer"),
        ({"zeros_sum": [[b"a"]]}, "b'a' is not a 64-bit integer"),
        ({"zeros_sum": ["sku-1"]}, "one list for each sample"),
    ],
)
def test_keys_of_the_wrong_type_are_refused(client, features, message):
    with pytest.raises(InvalidRequest, match=message):
        client.lookup(features)


def test_every_form_of_a_key_gives_one_answer(client):
    text = next(key for key in MODEL.tables["zeros_sum"].rows if key.startswith("sku"))
    expected = MODEL.tables["zeros_sum"].rows[text]
    forms = [{"zeros_sum": np.array([[text]], kind)} for kind in (str, object)]
    for form in [*forms, JaggedBatch(["zeros_sum"], hash_strings([text]), [1])]:
        np.testing.assert_array_equal(client.lookup(form).values[0], expected)
    key = min(MODEL.tables["error_sum"].rows)
    assert key < 0
    np.testing.assert_array_equal(
        client.lookup({"error_sum": [[key + 2**64]]}).values[0], MODEL.tables["error_sum"].rows[key]
    )


def test_joined_requests_keep_their_own_counts_and_errors(cluster, mode):
    random = np.random.default_rng(2)
    requests = [MODEL.request(random, size) for size in random.integers(1, 4, 24)]
    requests[5][0]["error_sum"][0] = [absent("error_sum")]
    requests[9][0]["zeros_sum"] = [[7]] * len(requests[9][0]["zeros_sum"])

    async def look_up():
        async with AsyncClient(cluster.address, local_bytes=0, **mode) as client:
            lookups = [client.lookup(*request) for request in requests]
            return await asyncio.gather(*lookups, return_exceptions=True)

    for at, (answer, request) in enumerate(zip(asyncio.run(look_up()), requests, strict=True)):
        if at in (5, 9):
            assert isinstance(answer, InvalidRequest)
        else:
            MODEL.check(answer, *request)


def test_a_variable_batch_counts_a_shared_bag_once(client):
    shared, own = [known("skip_mean"), absent("skip_mean")], [[known("zeros_sum")], [], []]
    features = {"skip_mean": [shared], "zeros_sum": own}
    pooled = client.lookup(features, inverse_indices={"skip_mean": [0, 0, 0]})
    expected = MODEL.tables["skip_mean"].answer([shared] * 3)
    np.testing.assert_allclose(pooled["skip_mean"], expected, atol=1e-6)
    assert pooled.unknown == {"skip_mean": 1}


def test_metrics_count_keys_that_are_held_and_unknown(cluster):
    def counts():
        at_router = cluster.router.metric("shardbag_feature_unknown_keys_total", table="skip_none")
        return at_router, sum(s.metric("shardbag_shard_unknown_keys_total") for s in cluster.shards)

    before = counts()
    cluster.router.json("/v1/lookup", {"features": {"skip_none": [[absent("skip_none")] * 3]}})
    assert np.subtract(counts(), before).tolist() == [3, 3]
    held = [
        shard.metric("shardbag_shard_table_keys", table="error_sum") for shard in cluster.shards
    ]
    assert sum(held) == len(MODEL.tables["error_sum"].rows) and all(held)


def test_explain_marks_unknown_keys(cluster):
    names = "skip_mean", "default_sum", "zeros_weighted"
    features = {name: [[absent(name), known(name)]] for name in names}
    body = {"features": features, "weights": {"zeros_weighted": [[1, 2]]}}
    outputs = {each["name"]: each for each in cluster.router.json("/v1/explain", body)["outputs"]}
    pieces = cluster.router.json("/v1/model")["pieces"]
    for name in names:
        table, [lacking, found] = MODEL.tables[name], outputs[name]["samples"][0]["ids"]
        assert (lacking["is_unknown"], found["is_unknown"]) == (True, False)
        assert found.get("string", found["id"]) == known(name)
        assert found["shard"] in [piece["shard"] for piece in pieces if piece["table"] == name]
        np.testing.assert_allclose(found["vector"], table.rows[known(name)], atol=1e-6)
        if name == "skip_mean":
            assert lacking["vector"] is None
        else:
            np.testing.assert_allclose(
                lacking["vector"], table.answer([[absent(name)]])[0], 0, 1e-6
            )


def test_a_shard_refuses_keys_outside_its_range_and_rows_for_keys(cluster, client):
    model = client.model()
    position = [piece.table for piece in model.plan.by_shard[0]].index("error_sum")
    common = {"pieces": np.array([position], "<i4").tobytes(), "lengths": b"\1\0\0\0"}
    target = {"version_uid": model.version_uid, "plan_id": model.plan.id}
    calls = [
        {"method": METHOD_POOL, "request": PoolRequest(bags=[bags], **target).SerializeToString()}
        for bags in (Bags(raw_ids=b"\xff" * 8, **common), Bags(ids=bytes(4), **common))
    ]
    with raw_stream(cluster.shards[0].address, "/shardbag.v1.Shard/Stream") as stream:
        (outside, _), (as_row, _) = stream.call(*calls)
    assert "outside this shard's range" in outside.error and "take raw_ids" in as_row.error


def test_the_commands_understand_keyed_tables(cluster, path):
    shown = run("inspect", path, "--check")
    count = len(MODEL.tables["zeros_sum"].rows)
    assert ["zeros_sum", str(count)] in [line.split()[:2] for line in shown.splitlines()]
    assert "string keys, planned for 30; unknown: zeros" in shown and "deletes" in shown
    assert "error_sum[50% of keys]" in " ".join(run("plan", path, "--shards=2").split())

    before = sum(shard.metric("shardbag_shard_unknown_keys_total") for shard in cluster.shards)
    summary = json.loads(run("bench", cluster.address, "--seconds=0.2", "--warmup=0", "--json"))
    assert summary["answered"] and not summary["errors"]
    assert sum(s.metric("shardbag_shard_unknown_keys_total") for s in cluster.shards) == before


def test_copies_answer_as_the_shards_do_and_follow_updates(cluster, path, mode):
    random = np.random.default_rng(3)
    request = MODEL.request(random, 9)
    with Client(cluster.address, local_bytes=ROOMY, **mode) as client:
        warm(client, MODEL.tables, *request)
        whole = cache_of(client).fetched_bytes
        for _ in range(2):
            version = MODEL.update(path, random, most=3)
            wait_until(lambda v=version: client.model().version == v, "the update is served")
            request = MODEL.request(random, 9)
            seen = SimpleNamespace(ids=None)

            def is_local(request=request, seen=seen, version=version):
                seen.ids, seen.unknown = ids_pooled_by(cluster.shards), router_unknown(cluster)
                seen.pooled = client.lookup(*request, version=version)
                MODEL.check(seen.pooled, *request)
                return ids_pooled_by(cluster.shards) == seen.ids

            wait_until(is_local, "the copies are of the new version")
            counted = router_unknown(cluster) - seen.unknown
            assert counted == (0 if mode["direct"] else sum(seen.pooled.unknown.values()))
        with pytest.raises(InvalidRequest, match="is not in table 'error_sum'"):
            client.lookup({"error_sum": [[absent("error_sum")]]})
        assert whole > 0


def router_unknown(cluster):
    return cluster.router.metric("shardbag_feature_unknown_keys_total")
