"""KServe's answers, in each encoding, and what the router says of itself."""

import json
import re
import secrets
import subprocess
import sys
from contextlib import suppress
from functools import partial

import grpc
import numpy as np
import pytest
from google.protobuf import descriptor_pool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import shardbag
from shardbag.v1.kserve import inference_pb2 as pb
from tests.support import kserve
from tests.support.cluster import ROOT, environment, free_port, router, shard, wait_until
from tests.support.documented import code_blocks
from tests.support.kserve import MIXED, SERVICE, WORDS, Refused, call, jagged, tensor

GENERATOR = ROOT / ".venv/protoc/bin/python"
USER_7 = [tensor("user", "INT64", [7], [1, 1])]


def lists(answer):
    return {name: array.tolist() for name, array in answer.arrays.items()}


@pytest.mark.parametrize(("size", "datatype"), [(0, "INT64"), (5, "INT32"), (4000, "INT64")])
def test_the_answer_is_our_own_clients(cluster, infer, size, datatype):
    features, weights = MIXED.request(np.random.default_rng(size), size, longest=3)
    with shardbag.Client(cluster.address, 30, local_bytes=0) as client:
        pooled = client.lookup(features, weights=weights, model="mixed")
    rows, lengths = pooled.sequences["steps"]
    expected = {key: pooled[key] for key in pooled.keys}
    expected |= {"steps.values": rows, "steps.lengths": lengths}
    answer = infer("mixed", jagged(features, weights, datatype)[::-1])
    assert (answer.model, answer.version, list(answer.arrays)) == ("mixed", "1", list(expected))
    for name, array in expected.items():
        np.testing.assert_allclose(answer.arrays[name], array, atol=1e-5, strict=True)


@pytest.mark.parametrize("weights_shape", [[4], [2, 2]])
def test_bags_of_one_length_need_no_lengths(infer, weights_shape):
    inputs = [
        tensor("tags.weights", "FP32", [1, 10, 100, 0.5], weights_shape),
        tensor("tags", "INT32", [0, 1, 2, 3], [2, 2]),
        tensor("user", "INT64", [], [2, 0]),
        *jagged({"history": [[3, 4], []]}),
    ]
    expected = {"user": [[0, 0], [0, 0]], "history": [[4.5, 4.5], [0, 0]], "tags": [[21], [302]]}
    assert lists(infer("ctr", inputs)) == expected


def test_a_feature_may_be_named_like_another_features_input(infer):
    answer = infer("mixed", [tensor("a.values", "INT64", [7], [1, 1])])
    assert lists(answer) == {"a.values": [MIXED.rows["whole"][7].tolist()]}


def test_no_inputs_give_no_outputs(infer):
    assert infer("ctr", [])[:4] == ("ctr", "1", "", {})


def test_named_outputs_come_in_their_order_and_spare_the_other_tables(infer):
    inputs = jagged({"shared": [[200]], "steps": [[1, 2]]})  # Table "cut" has no row 200.
    answer = infer("mixed", inputs, ["steps.lengths", "shared@whole"])
    expected = [("steps.lengths", [2]), ("shared@whole", [MIXED.rows["whole"][200].tolist()])]
    assert list(lists(answer).items()) == expected


def test_naming_every_output_gives_those_that_have_inputs(infer):
    assert lists(infer("ctr", USER_7, ["tags", "user", "history"])) == {"user": [[8, 8]]}


def test_strings_are_keys_and_so_are_their_hashes(infer):
    bags = [[word] for word in WORDS] + [["a", "7", "b"]]
    answer = infer("words", jagged({"word": bags, "kept": bags}, datatype="BYTES"))
    assert answer.arrays["word"][:, 0].tolist() == [1, 2, 3, 4, 5, 2]
    assert answer.arrays["kept.values"][:, 0].tolist() == [1, 2, 3, 4, 5, 2]
    assert answer.arrays["kept.lengths"].tolist() == [1] * 6
    assert answer.unknown == {"word": 2, "kept.values": 2}
    hashes = shardbag.hash_strings(WORDS[:2]).tolist()
    for datatype, keys in ("BYTES", WORDS[:2]), ("INT64", hashes):
        assert lists(infer("words", [tensor("word", datatype, keys, [1, 2])])) == {"word": [[3, 3]]}


def test_unsigned_ids_keep_all_their_bits_beside_signed_ones(infer):
    hashes = shardbag.hash_strings(WORDS)
    assert hashes.min() < 0
    unsigned = tensor("word", "UINT64", hashes.view(np.uint64).tolist(), [1, len(WORDS)])
    signed = tensor("strict", "INT64", hashes.tolist(), [1, len(WORDS)])
    assert lists(infer("words", [unsigned, signed])) == {"word": [[15, 15]], "strict": [[15, 15]]}


def test_versions_and_lines(cluster, root, infer, wire):
    def has_reached(version):
        found = call(cluster.router, "ModelReady", {"name": wire, "version": str(version)}).ready
        return found and infer(wire, USER_7).version == str(version)

    def answer(**options):
        answer = infer(wire, USER_7, **options)
        return answer.version, answer.arrays["user"].item()

    shardbag.publish(root / wire, {"user": np.full((8, 1), 1.0)}, pooling="sum")
    wait_until(lambda: has_reached(1), "version 1 is served")
    assert answer(version="1") == answer(parameters={"base": 1}) == ("1", 1)
    shardbag.publish(root / wire, {"user": np.full((8, 1), 2.0)}, pooling="sum")
    wait_until(lambda: has_reached(2), "version 2 is served")
    assert answer() == answer(version="2") == ("2", 2)
    assert answer(version="1") == answer(parameters={"base": 1}) == ("1", 1)
    assert cluster.router.json(f"/v2/models/{wire}")["versions"] == ["1", "2"]
    assert cluster.router.json(f"/v2/models/{wire}/versions/1")["versions"] == ["1"]


def test_an_id_comes_back_and_names_a_failure_in_the_log(cluster, infer, wire):
    assert infer("ctr", USER_7, id="any text\n商品").id == "any text\n商品"
    for headers, logged in ({}, f"body-{wire}"), ({"x-request-id": f"own-{wire}"}, f"own-{wire}"):

        def is_logged(headers=headers, logged=logged):  # The log has a bounded rate.
            with pytest.raises(Refused):
                infer("ctr", jagged({"user": [[99]]}), id=f"body-{wire}", headers=headers)
            return logged in cluster.router.log()

        wait_until(is_logged, "the failure is logged")


def test_each_inference_is_counted_once(cluster, infer):
    def counts():
        return np.array(
            [
                cluster.router.metric("shardbag_requests_total", outcome="ok", model="ctr"),
                cluster.router.metric("shardbag_requests_total", outcome="invalid_request"),
            ]
        )

    before = counts()
    infer("ctr", USER_7, parameters={"priority": 1, "timeout": 30_000_000})
    large = [tensor("user", "INT64", [10**6] * 90_000)]
    for inputs, outputs in (USER_7 * 2, []), (USER_7, ["other"]), (large, []):
        with pytest.raises(Refused, match="400"):
            infer("ctr", inputs, outputs)
    assert (counts() - before).tolist() == [1, 3]


def test_an_answer_that_json_cannot_hold_is_counted_as_refused(cluster):
    def counts():
        count = partial(cluster.router.metric, "shardbag_requests_total", model="ctr")
        return np.array([count(outcome="ok"), count(outcome="invalid_request")])

    before, features, weights = counts(), {"tags": [[3]]}, {"tags": [[3e38]]}
    with pytest.raises(Refused, match="overflows"):
        kserve.infer(cluster.router, "json", "ctr", jagged(features, weights))
    body = json.dumps({"model": "ctr", "features": features, "weights": weights}).encode()
    for path in "/v1/lookup", "/v1/explain":
        assert cluster.router.request(path, body)[0] == 400
    assert (counts() - before).tolist() == [0, 3]


def test_the_manuals_example_and_rows_in_json(cluster):
    request, answer = code_blocks("clients/kserve.md", "json")[:2]
    for body in request, request.replace("[7, 9]", "[[7], [9]]"):
        response = kserve.post(cluster.router, "ctr", body, {"X-Request-Id": "mine"})
        assert response.json() == json.loads(answer)
        assert response.headers["x-request-id"] == "mine"


@pytest.mark.parametrize("size", [1, 20_000])
def test_outputs_in_json_may_go_beside_binary_ones(cluster, size):
    ids = np.arange(size) % 40
    inputs = [tensor(name, "INT32", ids.tolist(), [size, 1]) for name in ("a.values", "steps")]
    outputs = ["steps.lengths", {"name": "a.values", "parameters": {"binary_data": False}}]
    arrays = kserve.infer(cluster.router, "binary", "mixed", inputs, outputs).arrays
    assert np.array_equal(arrays["a.values"], MIXED.rows["whole"][ids])
    assert arrays["steps.lengths"].tolist() == [1] * size


def test_metadata_is_the_same_on_both_ports(cluster):
    def described(model, side):
        tensors = cluster.router.json(f"/v2/models/{model}")[side]
        return {each["name"]: (each["datatype"], each["shape"]) for each in tensors}

    assert described("words", "outputs") == {
        "word": ("FP32", [-1, 2]),
        "strict": ("FP32", [-1, 2]),
        "kept.values": ("FP32", [-1, 2]),
        "kept.lengths": ("INT32", [-1]),
    }
    assert described("words", "inputs")["word.values"] == ("BYTES", [-1])
    assert {name: each for name, each in described("ctr", "inputs").items() if "tags" in name} == {
        "tags.values": ("INT64", [-1]),
        "tags.lengths": ("INT32", [-1]),
        "tags.weights": ("FP32", [-1]),
        "tags": ("INT64", [-1, -1]),
    }
    get, named = cluster.router.json, {"name": "words"}
    assert get("/v2")["version"] == shardbag.__version__
    assert call(cluster.router, "ServerMetadata", {}) == pb.ServerMetadataResponse(**get("/v2"))
    metadata = pb.ModelMetadataResponse(**get("/v2/models/words"))
    assert call(cluster.router, "ModelMetadata", named) == metadata
    config = pb.ModelConfig(**get("/v2/models/words/versions/1/config"))
    assert call(cluster.router, "ModelConfig", named).config == config
    assert [each.name for each in config.input if each.optional] == [
        each.name for each in metadata.inputs
    ]


@pytest.mark.parametrize(
    ("name", "version", "status"), [("ctr", "1", 200), ("ctr", "2", 404), ("other", "1", 404)]
)
def test_model_readiness(cluster, name, version, status):
    assert cluster.router.request(f"/v2/models/{name}/versions/{version}/ready")[0] == status
    reply = call(cluster.router, "ModelReady", {"name": name, "version": version})
    assert reply.ready == (status == 200)


def test_only_the_probes_go_without_the_token(cluster, tmp_path):
    (tmp_path / "token").write_text("secret")
    with router(cluster.shards, f"--token-file={tmp_path / 'token'}").wait_ready() as guarded:
        assert guarded.json("/v2/health/live")["live"] and call(guarded, "ServerLive", {}).live
        assert guarded.json("/v2/health/ready")["ready"] and call(guarded, "ServerReady", {}).ready
        for path in "", "/models/ctr", "/models/ctr/ready", "/models/ctr/config":
            assert guarded.request(f"/v2{path}")[0] == 401
        for method in "ServerMetadata", "ModelReady", "ModelMetadata", "ModelConfig":
            with pytest.raises(Refused, match="401"):
                call(guarded, method, {})
        for wire in "raw", "json":
            with pytest.raises(Refused, match="401"):
                kserve.infer(guarded, wire, "ctr", USER_7, headers={"authorization": "Bearer no"})
            token = {"authorization": "Bearer secret"}
            assert kserve.infer(guarded, wire, "ctr", USER_7, headers=token).version == "1"


@pytest.fixture(scope="module")
def traced(cluster, root):
    """A router that prints its spans, in front of a shard with one model."""
    env = {"OTEL_TRACES_EXPORTER": "console", "OTEL_BSP_SCHEDULE_DELAY": "20"}
    with shard(root / "ctr", 0, 1) as rows, router([rows], env=env).wait_ready() as front:
        yield front


def test_one_model_directory_answers_only_to_its_name(traced, wire):
    assert kserve.infer(traced, wire, "ctr", USER_7, ["user"])[:2] == ("ctr", "1")
    assert call(traced, "ModelInfer", {}).model_name == "ctr"
    for inputs in USER_7, []:
        with pytest.raises(Refused, match="404: model 'other'"):
            kserve.infer(traced, wire, "other", inputs)


def test_a_traceparent_is_followed(traced, wire):
    def send(inputs):
        trace, parent = secrets.token_hex(16), secrets.token_hex(8)
        with suppress(Refused):
            headers = {"traceparent": f"00-{trace}-{parent}-01"}
            kserve.infer(traced, wire, "ctr", inputs, headers=headers)
        span = f'"shardbag.router",[^}}]*"0x{trace}"[^}}]*}},[^}}]*"parent_id": "0x{parent}"'
        wait_until(lambda: re.search(span, traced.log()), "the router's span has that parent")

    send(USER_7)
    send(USER_7 * 2)


def test_a_router_without_shards_is_live_but_not_ready():
    with router([f"127.0.0.1:{free_port()}"]).wait_ready("/v2/health/live") as alone:
        assert call(alone, "ServerLive", {}).live
        assert not call(alone, "ServerReady", {}).ready
        assert not call(alone, "ModelReady", {"name": "ctr"}).ready
        for path in "health/ready", "models/ctr/ready", "models/ctr":
            assert alone.request(f"/v2/{path}")[0] == 503
        for wire, inputs in ("raw", []), ("json", USER_7):
            with pytest.raises(Refused, match="503"):
                kserve.infer(alone, wire, "ctr", inputs)


def test_reflection_has_the_protocols_own_names(cluster):
    with grpc.insecure_channel(cluster.address) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert SERVICE in database.get_services()
        service = descriptor_pool.DescriptorPool(database).FindServiceByName(SERVICE)
    method = service.methods_by_name["ModelInfer"]
    assert method.input_type.full_name == "inference.ModelInferRequest"


def test_a_client_does_not_load_the_protocol():
    code = "import sys, shardbag; shardbag.Client; print([m for m in sys.modules if 'kserve' in m])"
    assert subprocess.check_output([sys.executable, "-c", code], env=environment()) == b"[]\n"


@pytest.mark.skipif(not GENERATOR.exists(), reason="`make test` installs protoc")
def test_the_generated_code_is_that_of_the_proto(tmp_path):
    flags = ["-Ishardbag/v1/kserve=protos/kserve", f"--python_out={tmp_path}"]
    command = [GENERATOR, "-m", "grpc_tools.protoc", *flags, f"--pyi_out={tmp_path}"]
    subprocess.run([*command, "protos/kserve/inference.proto"], cwd=ROOT, check=True)
    for name in "inference_pb2.py", "inference_pb2.pyi":
        path = f"shardbag/v1/kserve/{name}"
        assert (ROOT / "service" / path).read_text() == (tmp_path / path).read_text()
