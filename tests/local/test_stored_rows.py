"""Stored rows on the wire: in replies, where they are smaller, and in calls for copies."""

import numpy as np
import pytest

from shardbag.messages.rows import MAX_RANGES, MAX_ROW_BYTES
from shardbag.model.schema import Table
from shardbag.store.packing import pack_rows
from shardbag.transport.channels import ROUTER_STREAM, SHARD_STREAM
from shardbag.v1.copies_pb2 import RowsRequest
from shardbag.v1.embeddings_pb2 import LookupRequest
from shardbag.v1.model_pb2 import VALUE_TYPE_FLOAT16
from shardbag.v1.shards_pb2 import BLOCK_TYPE_ROWS
from shardbag.v1.stream_pb2 import METHOD_POOL, METHOD_ROWS
from tests.support.cluster import Cluster
from tests.support.faults import lookup_call, pool_request
from tests.support.models import Reference
from tests.support.raw import raw_stream

INVALID_ARGUMENT, UNAVAILABLE = 3, 14
ROWS, BAGS = 10_000, 400
MODEL = Reference(
    [
        Table("fp32", ROWS, 128, ("fp32",), "sum"),
        Table("int8", 50, 128, ("int8",), "sum", dtype="int8"),
        Table("history", 50, 128, ("history",), "none", dtype="int8"),
        Table("plain", 50, 128, ("plain",), "none"),
    ]
)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    path = MODEL.write(tmp_path_factory.mktemp("models") / "m")
    with Cluster(path, 1, router_arguments=["--local-bytes=0"]) as running:
        yield running
        for process in (running.router, *running.shards):
            assert "Traceback" not in process.log()


def call(address, path, method, message):
    with raw_stream(address, path) as stream:
        return stream.call({"method": method, "request": message.SerializeToString()})[0]


@pytest.mark.parametrize(
    ("key", "bag", "options", "bytes_for_a_bag"),
    [
        ("int8", [7], {"accepts_blocks": True}, 144),
        ("int8", [7], {"accepts_blocks": True, "value_type": VALUE_TYPE_FLOAT16}, 144),
        ("int8", [7], {}, 512),
        ("int8", [7, 8], {"accepts_blocks": True}, 512),
        ("history", [7, 8], {"accepts_blocks": True}, 2 * 144),
        ("history", [7, 8], {}, 2 * 512),
        ("plain", [7], {"accepts_blocks": True, "value_type": VALUE_TYPE_FLOAT16}, 256),
    ],
)
def test_rows_travel_in_the_smaller_form_to_a_caller_that_can_unpack_them(
    cluster, key, bag, options, bytes_for_a_bag
):
    fields = lookup_call({key: [bag] * BAGS})
    request = LookupRequest.FromString(fields["request"])
    request.ClearField("accepts_blocks")
    request.MergeFrom(LookupRequest(**options))
    reply, data = call(cluster.address, ROUTER_STREAM, fields["method"], request)
    assert (reply.code, len(data)) == (0, BAGS * bytes_for_a_bag)
    if bytes_for_a_bag % 144 == 0:
        assert data == pack_rows(MODEL.source[key][bag], "int8").tobytes() * BAGS


@pytest.mark.parametrize(
    ("lengths", "ids", "weights"), [([2], [1, 2], b""), ([1], [ROWS], b""), ([1], [1], bytes(4))]
)
def test_a_shard_refuses_stored_rows_for_bags_that_need_a_sum(cluster, lengths, ids, weights):
    request = pool_request(cluster.router, lengths, ids)
    request.bags[0].block_type, request.bags[0].weights = BLOCK_TYPE_ROWS, weights
    reply, _ = call(cluster.shards[0].address, SHARD_STREAM, METHOD_POOL, request)
    assert reply.code == INVALID_ARGUMENT


@pytest.fixture(params=["router", "shard"])
def ask_for_rows(request, cluster):
    served = cluster.router.json("/v1/shards")
    tables = [piece["table"] for piece in cluster.router.json("/v1/model")["pieces"]]
    is_router = request.param == "router"
    hop = (
        (cluster.address, ROUTER_STREAM) if is_router else (cluster.shards[0].address, SHARD_STREAM)
    )

    def ask(*ranges, **changes):
        fields = {"version_uid": served["version_uid"], "plan_id": served["plan_id"]} | changes
        ranges = [{"piece": tables.index("fp32")} | each for each in ranges]
        return call(*hop, METHOD_ROWS, RowsRequest(ranges=ranges, **fields))

    return ask


def test_a_range_of_rows_comes_as_it_is_stored(ask_for_rows):
    last = MAX_ROW_BYTES // 512
    reply, data = ask_for_rows({"start": 3, "stop": last}, {"start": 0, "stop": 3})
    assert reply.code == 0
    assert data == np.roll(MODEL.source["fp32"][:last], -3, axis=0).tobytes()


def test_rows_since_an_unknown_version_all_come(ask_for_rows):
    _, data = ask_for_rows({"stop": 2, "since_uid": "unheard of"})
    assert data == MODEL.source["fp32"][:2].tobytes()


@pytest.mark.parametrize(
    "ranges",
    [
        [],
        [{"start": 2, "stop": 2}],
        [{"start": ROWS - 1, "stop": ROWS + 1}],
        [{"piece": 4, "stop": 1}],
        [{"stop": MAX_ROW_BYTES // 512 + 1}],
        [{"stop": 1}] * (MAX_RANGES + 1),
    ],
    ids=["none", "empty", "past the end", "piece", "bytes", "ranges"],
)
def test_ranges_past_a_piece_or_a_limit_are_refused(ask_for_rows, ranges):
    reply, data = ask_for_rows(*ranges)
    assert (reply.code, data) == (INVALID_ARGUMENT, b"")


@pytest.mark.parametrize("changes", [{"version_uid": "other"}, {"plan_id": "other"}, {"slot": 1}])
def test_rows_come_from_the_named_version_or_not_at_all(ask_for_rows, changes):
    reply, data = ask_for_rows({"stop": 1}, **changes)
    assert (reply.code, data) == (UNAVAILABLE, b"")
