"""Where a lookup's time went: with its answer, and in the line about a slow one."""

import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from shardbag import AsyncClient, Client, JaggedBatch
from shardbag.messages.timings import decode_timings
from shardbag.transport.channels import SHARD_STREAM
from shardbag.v1.embeddings_pb2 import LookupRequest
from shardbag.v1.stream_pb2 import CallFrame
from tests.support.cluster import Cluster, run, wait_until
from tests.support.documented import code_blocks
from tests.support.faults import frozen, one_id_bags, pool_call
from tests.support.raw import raw_stream, unary_lookup

FEATURES = {"sum": [[0, 3]]}  # One id on each shard.
FAN_OUT = {"queue", "split", "shards", "merge", "finish"}
IN_A_SHARD = {"network", "validate", "kernel"}


@pytest.fixture(scope="module")
def cluster(counting_dir):
    flags = ["--local-bytes=0", "--log-format=json", "--slow-seconds=0.2"]
    with Cluster(counting_dir, 2, router_arguments=flags) as running:
        yield running


@pytest.fixture
def mode(mode):
    return mode | {"local_bytes": 0}


def check(timings, stages):
    assert timings["stages"].keys() - {"other"} == stages
    assert min(timings["stages"].values()) >= 0
    assert sum(timings["stages"].values()) == pytest.approx(timings["seconds"], abs=2e-5)


def check_fan_out(cluster, timings, more=(), slots=(0, 1)):
    check(timings, FAN_OUT | set(more))
    expected = [(slot, cluster.shards[slot].address, 1, True) for slot in slots]
    names = "shard", "address", "attempts", "is_answered"
    assert [tuple(call[name] for name in names) for call in timings["calls"]] == expected
    for call in timings["calls"]:
        check(call, IN_A_SHARD | (call["stages"].keys() & {"queue"}))  # Only on its threads.
        assert call["seconds"] <= timings["stages"]["shards"]


def check_in_client(cluster, timings, direct, slots=(0, 1)):
    if direct:
        check_fan_out(cluster, timings, slots=slots)
        return
    check(timings, {"queue", "router", "finish"})
    (call,) = timings["calls"]
    assert call["address"] == cluster.address
    check_fan_out(cluster, call, ["network", "decode"], slots)


def test_a_client_gets_timings_only_when_it_asks(cluster, client, mode):
    started = time.monotonic()
    pooled = client.lookup(FEATURES, timings=True)
    assert 0 < pooled.timings["seconds"] < time.monotonic() - started
    assert pooled.values.tolist() == [[5, 5]]
    check_in_client(cluster, pooled.timings, mode["direct"])
    assert client.lookup(FEATURES).timings is None


def test_a_reply_that_has_a_frame_of_its_own_has_timings(cluster, client, mode):
    pooled = client.lookup(one_id_bags("shared", 60_000), tables=["big"], timings=True)
    assert (pooled.values == 2).all()
    check_in_client(cluster, pooled.timings, mode["direct"], slots=[0])


def test_each_member_of_a_batch_gets_what_it_asked_for(cluster, mode):
    async def main():
        async with AsyncClient(cluster.address, **mode) as client:
            lookups = [client.lookup(FEATURES, timings=asks) for asks in (False, True, True)]
            return await asyncio.gather(*lookups)

    plain, first, second = asyncio.run(main())
    assert plain.timings is None
    check_in_client(cluster, first.timings, mode["direct"])
    assert first.timings["calls"] == second.timings["calls"]


@pytest.mark.parametrize("samples", [1, 65_536])
def test_stock_grpc_gets_timings(cluster, samples):
    lengths, ids = np.full(samples, 2, "<i4"), np.tile(np.array([0, 3], "<i8"), samples)
    kjt = {"keys": ["sum"], "lengths": lengths.tobytes(), "values": ids.tobytes()}
    request = LookupRequest(batch_size=samples, features=[kjt])
    plain = unary_lookup(cluster.address, request)
    request.timings = True
    timed = unary_lookup(cluster.address, request)
    assert not plain.HasField("timings")
    assert timed.values == plain.values == np.full(2 * samples, 5, "<f4").tobytes()
    check_fan_out(cluster, decode_timings(timed.timings), ["decode"])


def test_http_gets_timings(cluster):
    body = {"features": FEATURES}
    assert "timings" not in cluster.router.json("/v1/lookup", body)
    timings = cluster.router.json("/v1/lookup", body | {"timings": True})["timings"]
    check_fan_out(cluster, timings, ["read", "decode"])
    status, text = cluster.router.request("/v1/lookup", body | {"timings": "yes"})
    assert (status, json.loads(text)) == (400, {"error": "timings must be true or false"})


def test_the_command_prints_timings(cluster):
    done = run(
        "lookup", cluster.address, "-", "--timings", stdin=json.dumps({"features": FEATURES})
    )
    check_in_client(cluster, json.loads(done.stdout)["timings"], direct=False)


def line_about(cluster, request_id):
    def lines():
        return [line for line in cluster.router.log().splitlines() if f'"{request_id}"' in line]

    (line,) = wait_until(lines, f"the router has logged {request_id}")
    return json.loads(line)


@pytest.mark.parametrize("slot", [0, 1])
def test_a_slow_lookups_line_names_the_stage_and_the_shard(cluster, slot):
    with Client(cluster.address, 30, local_bytes=0) as client, ThreadPoolExecutor() as threads:
        with frozen(cluster.shards[slot]):
            waiting = threads.submit(client.lookup, FEATURES, request_id=f"slow-{slot}")
            wait_until(lambda: cluster.router.metric("shardbag_queued_requests"), "it has arrived")
            time.sleep(0.5)
        waiting.result()
    line = line_about(cluster, f"slow-{slot}")
    assert (line["message"], line["slowest_stage"]) == ("slow request", "shards")
    assert line["slowest_shard"] == slot
    assert line["slowest_call"]["address"] == cluster.shards[slot].address
    assert 0.4 < line["slowest_call"]["seconds"] <= line["stages"]["shards"] <= line["seconds"]


def test_a_lookup_that_times_out_names_the_shard_that_it_still_waits_for(cluster):
    with frozen(cluster.shards[1]):
        body = {"features": FEATURES, "timeout": 0.5}
        assert cluster.router.request("/v1/lookup", body, {"X-Request-Id": "late"})[0] == 504
    line = line_about(cluster, "late")
    assert (line["slowest_stage"], line["slowest_shard"]) == ("shards", 1)
    assert "read" in line["stages"]  # The line, like the histogram, counts from the first byte.
    assert sum(line["stages"].values()) == pytest.approx(line["seconds"], abs=2e-5)
    assert (line["slowest_call"]["is_answered"], line["slowest_call"]["stages"]) == (False, {})


def test_a_lookup_in_slices_has_a_call_for_each(cluster, client, mode):
    ids = np.zeros(2**21 + 64, np.int32)
    timings = client.lookup(JaggedBatch(["big"], ids, [len(ids) // 64] * 64), timings=True).timings
    fan_out = timings if mode["direct"] else timings["calls"][0]
    assert len(fan_out["calls"]) > 1
    check_in_client(cluster, timings, mode["direct"], slots=[0] * len(fan_out["calls"]))
    assert sum(call["seconds"] for call in fan_out["calls"]) <= fan_out["stages"]["shards"]


def test_a_shard_that_took_long_says_why_unasked(cluster):
    ids = np.zeros(2**24, np.int32)
    with raw_stream(cluster.shards[0].address, SHARD_STREAM) as stream:
        stream.write(CallFrame(calls=[{"id": 7} | pool_call(cluster.router, [len(ids)], ids)]))
        timings = stream.read().timings[7]
    assert timings.seconds >= 0.01
    assert timings.stages.keys() >= {"validate", "queue", "kernel"}


def test_the_manuals_example_runs(cluster, capsys):
    (code,) = code_blocks("operations/tracing.md", "python")
    exec(code.replace("127.0.0.1:50051", cluster.address), {})
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["0", "1"]
