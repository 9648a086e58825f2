"""On SIGTERM a process turns unready, tells its streams, finishes what it has and exits 0."""

import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from shardbag import Client
from shardbag.transport.channels import ROUTER_STREAM
from tests.support.cluster import router, shard, wait_until
from tests.support.faults import frozen, lookup_call
from tests.support.raw import raw_stream, unary_lookup

FEATURES = {"left": [[1, 2], [3]]}


@pytest.fixture(scope="module")
def only_shard(model_dir):
    with shard(model_dir, 0, 1) as process:
        yield process.wait_ready()


def test_requests_under_way_are_finished_on_every_front(only_shard, reference, keep):
    front = keep(router([only_shard])).wait_ready()
    client, threads = keep(Client(front.address, 30)), keep(ThreadPoolExecutor())
    stream = keep(raw_stream(front.address, ROUTER_STREAM))
    client.lookup(FEATURES)
    with frozen(only_shard):
        ours = threads.submit(client.lookup, FEATURES)
        unary = threads.submit(unary_lookup, front.address, lookup_call(FEATURES)["request"])
        http = threads.submit(front.json, "/v1/lookup", {"features": FEATURES})
        wait_until(lambda: front.metric("shardbag_queued_requests") == 3, "it holds all three")
        front.send_signal(signal.SIGTERM)
        assert stream.read().draining
        assert front.request("/readyz") == (503, '{"error": "shutting down"}\n')
    expected = reference.values(FEATURES)
    reference.check(ours.result(), FEATURES)
    np.testing.assert_allclose(np.frombuffer(unary.result().values, "f"), expected.ravel(), 1e-5)
    np.testing.assert_allclose(http.result()["values"], expected, 1e-5)
    assert front.popen.wait(15) == 0  # The raw stream never closes, and the grace is 20 s.
    assert "Traceback" not in front.log()


def test_a_stock_stub_is_served_during_the_delay_and_told_by_the_health_service(only_shard, keep):
    front = keep(router([only_shard], "--drain-delay-seconds=2")).wait_ready()
    health = HealthStub(keep(grpc.insecure_channel(front.address)))
    watch = health.Watch(HealthCheckRequest(), timeout=60)
    assert next(watch).status == HealthCheckResponse.SERVING
    front.send_signal(signal.SIGTERM)
    assert next(watch).status == HealthCheckResponse.NOT_SERVING
    assert unary_lookup(front.address, lookup_call(FEATURES)["request"]).keys == ["left"]
    assert front.popen.wait(15) == 0  # The watch is still open, and the grace is 20 s.
    assert "Traceback" not in front.log()
