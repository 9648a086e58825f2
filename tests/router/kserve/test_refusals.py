"""KServe requests that must get an error, and never an answer."""

import gzip
import json
import re
import signal
import socket

import pytest

from tests.support import kserve
from tests.support.cluster import router, wait_until
from tests.support.kserve import JSON_LENGTH, Refused, call, jagged, tensor

VALUES, LENGTHS = jagged({"user": [[7]]})
USER = tensor("user", "INT64", [7], [1, 1])
TAGS = tensor("tags", "INT64", [0, 1, 2, 3], [1, 4])


def refused(cause, status=400):
    return pytest.raises(Refused, match=f"^{status}: .*{re.escape(cause)}")


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ([USER | {"name": "usr"}], "unknown feature 'usr'"),
        ([VALUES | {"name": "user.offsets"}], "input 'user.offsets' has shape [1]; give"),
        ([VALUES | {"name": "user"}], "give FEATURE as [batch, n]"),
        ([USER, USER], "'user' is given twice"),
        ([VALUES], "needs either"),
        ([LENGTHS], "needs either"),
        ([USER, LENGTHS], "needs either"),
        ([USER, tensor("tags.weights", "FP32", [1])], "feature 'tags' has 'tags.weights', but"),
        ([USER | {"datatype": "FP32"}], "is 'FP32', but must be INT64 or"),
        ([USER | {"datatype": "FP64"}], "is 'FP64'"),
        ([VALUES, LENGTHS | {"datatype": "INT64"}], "must be INT32"),
        ([TAGS, tensor("tags.weights", "FP64", [1] * 4)], "must be FP32"),
        ([USER | {"shape": []}], "one or two whole numbers"),
        ([USER | {"shape": [1, 1, 1]}], "one or two whole numbers"),
        ([USER | {"shape": [-1, -1]}], "one or two whole numbers"),
        ([USER | {"shape": [1, 2]}], "[1, 2] needs"),
        ([USER | {"data": [7, 7]}], "[1, 1] needs"),
        ([USER, *jagged({"history": [[1], [2]]})], "'history' has 2 samples, but feature 'user'"),
        ([VALUES, LENGTHS | {"data": [-1, 2], "shape": [2]}], "length -1 (sample 0) is negative"),
        # Together these have as many ids as their lengths say.
        (
            [
                *(VALUES, LENGTHS | {"data": [2]}),
                *(tensor("history.values", "INT64", [1]), tensor("history.lengths", "INT32", [0])),
            ],
            "feature 'user': the lengths sum to 2, but there are 1 ids",
        ),
        ([USER | {"data": [2**32 + 1]}], "id 4294967297 (sample 0) is outside"),
        ([TAGS], "has no weights"),
        ([USER, tensor("user.weights", "FP32", [1])], "none of its tables is weighted"),
        ([TAGS, tensor("tags.weights", "FP32", [1] * 4, [2, 2])], "but its ids have [1, 4]"),
        ([TAGS, tensor("tags.weights", "FP32", [1, 1, 1, float("nan")])], "not a finite"),
        ([tensor("user", "BYTES", ["7"], [1, 1])], "has strings, but table 'user' takes integers"),
        ([USER | {"parameters": {"shared_memory_region": "a"}}], "'shared_memory_region'"),
        ([USER | {"shape": [2**40, 0], "data": []}], "--max-batch-size"),
        ([USER | {"shape": [2, 2**62]}], "--max-ids"),
        ([USER | {"name": str(n)} for n in range(9)], "--max-keys"),
        ([USER] * 25, "--max-keys"),
        ([tensor(str(n), "INT64", [], [65536, 0]) for n in range(5)], "bytes of lengths"),
    ],
)
def test_bad_inputs(infer, inputs, cause):
    with refused(cause):
        infer("ctr", inputs)


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        ({"outputs": ["other"]}, 400, "unknown output 'other'; the model has 'user'"),
        ({"outputs": ["user", "tags"]}, 400, "needs feature 'tags', which has no input"),
        ({"outputs": ["user", "user"]}, 400, "asked for twice"),
        ({"outputs": [{"name": "user", "parameters": {"classification": 2}}]}, 400, "'classif"),
        ({"parameters": {"sequence_id": 5}}, 400, "'sequence_id', which is not supported"),
        ({"parameters": {"timeout": 0.5}}, 400, "timeout, in microseconds, must be a whole"),
        ({"parameters": {"base": "1"}}, 400, "base must be a whole number"),
        ({"parameters": {"base": 1}, "version": "1"}, 400, "not both"),
        ({"version": "latest"}, 400, "version must be a whole number"),
        ({"version": "2"}, 404, "version 2 of model 'ctr' is not held"),
        ({"model": "other", "outputs": ["user"]}, 404, "model 'other' is not served"),
    ],
)
def test_bad_options(infer, options, status, cause):
    with refused(cause, status):
        infer(**{"model": "ctr", "inputs": [USER]} | options)


def test_string_tables(infer):
    with refused("key 'nowhere'"):
        infer("words", jagged({"strict": [["7", "nowhere"]]}, datatype="BYTES"))
    with refused("has integers, but table 'word' takes strings"):
        infer("words", jagged({"word": [[7]]}, datatype="INT32"))


@pytest.mark.parametrize("wire", ["raw", "binary"])
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "are not 1 strings"),
        (b"\1\0\0", "are not 1 strings"),
        (b"\2\0\0\0a", "are not 1 strings"),
        (b"\1\0\0\0ab", "are not 1 strings"),
        (b"\1\0\0\0\xff", "not UTF-8"),
    ],
)
def test_damaged_strings(infer, data, cause):
    with refused(cause):
        infer("words", [tensor("word", "BYTES", data, [1, 1])])


@pytest.mark.parametrize(
    ("contents", "raw", "cause"),
    [
        ({"int_contents": [7]}, [], "has int_contents, but INT64 goes in int64_contents"),
        ({"int64_contents": [7]}, [bytes(8)], "both contents and raw_input_contents"),
        ({}, [bytes(8)] * 2, "1 inputs, but 2 raw_input_contents"),
        ({}, [bytes(2**20)], "--max-request-bytes"),
    ],
)
def test_bad_messages(cluster, contents, raw, cause):
    head = {"name": "user", "datatype": "INT64", "shape": [1, 1], "contents": contents}
    request = {"model_name": "ctr", "inputs": [head], "raw_input_contents": raw}
    with refused(cause):
        call(cluster.router, "ModelInfer", request)


@pytest.mark.parametrize("method", ["ModelInfer", "ModelMetadata", "ModelReady"])
def test_bytes_that_are_no_message(cluster, method):
    with refused("not a valid"):
        call(cluster.router, method, b"\xff\xff\xff")


def only(**fields):
    return {"inputs": [USER | fields]}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (only(data=[7.0]), "7.0, which is not an INT64"),
        (only(data=[True]), "True, which is not an INT64"),
        (only(data=["7"]), "'7', which is not an INT64"),
        (only(data=[2**64 - 1]), "18446744073709551615, which is not an INT64"),
        (only(data=[2**32 + 7], datatype="INT32"), "4294967303, which is not an INT32"),
        (only(data=[7], datatype="BYTES"), "7, which is not a string"),
        (only(data=["\ud800"], datatype="BYTES"), "not valid text"),
        (only(data=[[1], [2, 3, 4]], shape=[2, 2]), "rows that do not fit"),
        (only(data=[[1, 2]], shape=[2, 1]), "rows that do not fit"),
        (only(shape=[True, 1]), "whole numbers"),
        (only(data=None), "needs data to be a list"),
        (only(name=7), "needs name to be a string"),
        (only(contents=[]), "unknown field 'contents'"),
        (only(parameters={"binary_data_size": 0}), "both data and"),
        (only(data=None, parameters={"binary_data_size": 8}), "0 bytes follow the JSON"),
        (only(data=None, parameters={"binary_data_size": -8}), "must be a whole number"),
        (only() | {"parameters": {"binary_data_output": "no"}}, "must be true or false"),
        (only() | {"model_name": "mixed"}, "but the URL has 'ctr'"),
        (only() | {"model_version": "2"}, "unknown field 'model_version'"),
        ({"inputs": [TAGS, tensor("tags.weights", "FP32", [3e38] * 4)]}, "overflows"),
        ({"inputs": [TAGS, tensor("tags.weights", "FP32", ["1"] * 4)]}, "not a number"),
        ({"inputs": [7]}, "an input must be a JSON object"),
        ({}, "needs inputs to be a list"),
        ('{"inputs": [], "inputs": []}', "'inputs' is given twice"),
        pytest.param("[" * 200_000, "not valid JSON", id="deep"),
        pytest.param('{"shape": [100001]' + " " * 2**18, "--max-ids", id="refused unparsed"),
    ],
)
def test_bad_json(cluster, body, cause):
    text = body if isinstance(body, str) else json.dumps(body)
    response = kserve.post(cluster.router, "ctr", text, {"X-Request-Id": "mine"})
    assert (response.status_code, response.headers["x-request-id"]) == (400, "mine")
    assert cause in response.json()["error"]


def test_bad_bodies_and_urls(cluster):
    text = json.dumps(only()).encode()
    for body, headers, status, cause in [
        (text + b"12", {JSON_LENGTH: str(len(text))}, 400, "2 bytes follow the JSON"),
        *[(text, {JSON_LENGTH: n}, 400, JSON_LENGTH) for n in ("0", "-1", "x", "9999")],
        (text.rjust(2**20 + 1), {}, 413, "--max-request-bytes"),
        (gzip.compress(text), {"Content-Encoding": "gzip"}, 415, "gzip"),
    ]:
        response = kserve.post(cluster.router, "ctr", body, headers)
        assert (response.status_code, cause in response.json()["error"]) == (status, True)
    assert cluster.router.request("/v2/models/ctr/infer?version=2", text)[0] == 400


def test_an_unfinished_body_holds_its_bytes_in_the_one_queue(cluster):
    with router(cluster.shards, "--max-queued-bytes=1000").wait_ready() as small:
        with socket.create_connection(("127.0.0.1", small.http_port), timeout=30) as link:
            head = b"POST /v2/models/ctr/infer HTTP/1.1\r\nHost: a\r\nContent-Length: 2000\r\n\r\n"
            link.sendall(head + b" " * 999)
            wait_until(lambda: small.metric("shardbag_queued_bytes") == 999, "they are held")
            for wire in "raw", "json":
                with refused("overloaded", 429):
                    kserve.infer(small, wire, "ctr", [USER])
        wait_until(lambda: small.metric("shardbag_queued_bytes") == 0, "they are given back")


def test_a_frozen_shard_misses_the_timeout_and_a_lost_one_makes_the_model_unready(cluster):
    lost = cluster.shards[1]
    with router(cluster.shards, "--local-bytes=0").wait_ready() as own:
        lost.send_signal(signal.SIGSTOP)
        try:
            for wire in "raw", "json":
                with refused("", 504):
                    inputs = jagged({"cut": [list(range(101))]})
                    kserve.infer(own, wire, "mixed", inputs, parameters={"timeout": 20_000})
        finally:
            lost.kill()
        wait_until(lambda: not call(own, "ModelReady", {"name": "mixed"}).ready, "it is unready")
        status, text = own.request("/v2/models/mixed/ready")
        assert (status, "shard 1 of 2" in text) == (503, True)
    lost.start()
    cluster.wait_whole()
