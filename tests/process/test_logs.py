"""A request's id follows it from the caller through the router to the shards' logs."""

import json
from datetime import datetime

import pytest

from shardbag import Client, InvalidRequest
from shardbag.v1.embeddings_pb2 import LookupRequest
from tests.support.cluster import Cluster, router
from tests.support.raw import unary_lookup

EVERY_REQUEST_IS_SLOW = ["--log-format=json", "--slow-seconds=0"]


@pytest.fixture(scope="module")
def cluster(counting_dir):
    options = [*EVERY_REQUEST_IS_SLOW, "--max-queued-bytes=16KiB"]
    with Cluster(counting_dir, 2, *options, router_arguments=EVERY_REQUEST_IS_SLOW) as running:
        yield running


def events(cluster, request_id):
    """By process. Every line that any of them wrote must be JSON."""
    logs = [process.log() for process in (cluster.router, *cluster.shards)]
    lines = [json.loads(line) for log in logs for line in log.splitlines()]
    return {line["process"]: line for line in lines if request_id in line.get("request_ids", ())}


def test_a_slow_lookup_is_logged_by_every_process_that_it_reached(cluster, client, mode):
    client.lookup({"sum": [[0, 3]]}, request_id=(name := f"slow-{mode['direct']}"))
    found = events(cluster, name)
    assert set(found) == {"shard 0", "shard 1"} | (set() if mode["direct"] else {"router"})
    for event in found.values():
        assert (event["level"], event["message"]) == ("warning", "slow request")
        assert event["outcome"] == "ok"
        assert event["seconds"] > 0
        assert datetime.fromisoformat(event["time"]).tzname() == "UTC"


def test_the_id_of_an_error_leads_to_the_shard_that_refused(cluster):
    # The request is small enough for the shard, but not together with its reply.
    with Client(cluster.address, 30) as client, pytest.raises(InvalidRequest) as raised:
        client.lookup({"big": [[1]] * 1200})
    found = events(cluster, raised.value.request_id)
    assert set(found) == {"router", "shard 0"}
    for event in found.values():
        assert event["outcome"] == "invalid_request"
        assert event["message"] == f"request failed: {raised.value}"


def test_http_and_plain_grpc_callers_name_their_requests(cluster):
    body = {"features": {"sum": [[3]]}}
    cluster.router.request("/v1/lookup", body, {"X-Request-Id": "over-http"})
    kjt = {"keys": ["sum"], "lengths": (1).to_bytes(4, "little"), "values": bytes(8)}
    request = LookupRequest(batch_size=1, features=[kjt])
    unary_lookup(cluster.address, request, metadata=[("x-request-id", "over-grpc")])
    assert set(events(cluster, "over-http")) == {"router", "shard 1"}
    assert set(events(cluster, "over-grpc")) == {"router", "shard 0"}


def test_text_logs_have_a_line_for_a_failure_and_none_for_a_success(cluster):
    with router(cluster.shards, "--slow-seconds=100").wait_ready() as front:
        for name, feature in [("good", "sum"), ("bad", "forged\nline")]:
            front.request("/v1/lookup", {"features": {feature: [[1]]}}, {"X-Request-Id": name})
        (line,) = [line for line in front.log().splitlines() if "request" in line]
    assert " warning router: request failed: " in line
    assert "forged\\nline" in line
    assert 'request_ids=["bad"] outcome="invalid_request"' in line
