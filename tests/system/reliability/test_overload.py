"""Deadlines, cancellation, full queues, and callers that do not read."""

import asyncio
import time
from collections import Counter

import grpc
import numpy as np
import psutil
import pytest
import uvloop

from shardbag import AsyncClient, Client, DeadlineExceeded, Overloaded
from shardbag.fanout.batcher import MAX_IDS
from shardbag.model.schema import Table
from shardbag.transport.channels import ROUTER_STREAM, SHARD_STREAM
from shardbag.v1.stream_pb2 import CallFrame
from tests.support.cluster import Cluster, wait_until
from tests.support.faults import frozen, lookup_call, one_id_bags, pool_call
from tests.support.models import Reference, counting_rows
from tests.support.raw import raw_stream, unary_lookup

MIB = 2**20
# Each id asks for 4 KiB, so that small requests have large replies.
WIDE = Reference([Table("wide", 4, 1024, ("wide",), "sum")], counting_rows)
SMALL = {"wide": [[1]]}
UNBATCHED = MAX_IDS // 2 + 1  # A request with this many ids shares no message.
LIMITS = ["--max-queued-requests=8", "--max-queued-bytes=32MiB"]
OK, DEADLINE_EXCEEDED, RESOURCE_EXHAUSTED = 0, 4, 8


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    directory = WIDE.write(tmp_path_factory.mktemp("models") / "wide")
    with Cluster(directory, 1, *LIMITS, router_arguments=LIMITS) as running:
        running.shard = running.shards[0]
        yield running


@pytest.fixture(params=["router", "shard"])
def hop(request, cluster):
    """A server, its stream's path, its metrics' prefix, and a maker of calls with one-id bags."""
    if request.param == "router":
        found = cluster.router, ROUTER_STREAM, "shardbag"
        yield *found, lambda count: lookup_call(one_id_bags("wide", count))
    else:
        found = cluster.shard, SHARD_STREAM, "shardbag_shard"
        yield *found, lambda count: pool_call(cluster.router, [1] * count, [1] * count)
    wait_empty(cluster)


def wait_empty(cluster):
    for process, prefix in ((cluster.router, "shardbag"), (cluster.shard, "shardbag_shard")):
        wait_until(lambda p=process, x=prefix: not p.metric(f"{x}_queued_requests"), "it is empty")
        assert process.metric(f"{prefix}_queued_bytes") == 0


def rows_pooled(cluster):
    return cluster.shard.metric("shardbag_shard_ids_total")


def test_expired_and_cancelled_calls_are_not_computed(cluster, hop):
    server, path, _, call = hop
    before = rows_pooled(cluster)
    with raw_stream(server.address, path) as stream:
        [(expired, _)] = stream.call(call(10) | {"timeout_us": 1})
        assert expired.code == DEADLINE_EXCEEDED
        stream.write(CallFrame(calls=[call(100) | {"id": 50}], cancel=[50]))
        [(reply, data)] = stream.call(call(1))
    assert (reply.code, np.frombuffer(data, "f").tolist()) == (OK, [2] * 1024)
    assert rows_pooled(cluster) == before + 1


@pytest.mark.parametrize("direct", [False, True])
def test_lookups_that_expire_or_are_cancelled_while_they_wait_are_not_computed(cluster, direct):
    async def main():
        async with AsyncClient(cluster.address, 30, direct=direct) as client:
            await client.lookup(SMALL)
            before = rows_pooled(cluster)
            with frozen(cluster.shard):
                ahead = []
                for _ in range(2):  # Two batches in flight make the next ones wait.
                    ahead.append(asyncio.create_task(client.lookup(SMALL)))
                    await asyncio.sleep(0.02)
                cancelled = asyncio.create_task(client.lookup({"wide": [[1] * 10]}))
                with pytest.raises(DeadlineExceeded, match="no answer came within"):
                    await client.lookup({"wide": [[1] * 100]}, timeout=0.1)
                cancelled.cancel()
                await asyncio.sleep(0)
            await asyncio.gather(*ahead)
            await client.lookup(SMALL)
            assert rows_pooled(cluster) == before + 3

    uvloop.run(main())


def test_a_stock_stubs_deadline_frees_its_place(cluster):
    with frozen(cluster.shard):
        with pytest.raises(grpc.RpcError) as caught:
            unary_lookup(cluster.address, lookup_call(SMALL)["request"], timeout=0.3)
        assert caught.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        wait_until(lambda: not cluster.router.metric("shardbag_queued_requests"), "it is freed", 3)


def test_past_the_bound_on_requests_or_bytes_calls_are_refused(hop):
    server, path, _, call = hop
    with raw_stream(server.address, path) as stream:
        replies = stream.call(*[call(1)] * 20)
        assert [reply.code for reply, _ in replies] == [OK] * 8 + [RESOURCE_EXHAUSTED] * 12
        assert "overloaded: it holds its limit of 8 requests" in replies[-1][0].error
        assert {data for _, data in replies[:8]} == {np.full(1024, 2, "f").tobytes()}
    with raw_stream(server.address, path) as stream:
        (first, _), (second, _), (small, _) = stream.call(call(5000), call(5000), call(1))
        assert (first.code, second.code, small.code) == (OK, RESOURCE_EXHAUSTED, OK)
        assert f"would pass its limit of {32 * MIB}" in second.error


@pytest.mark.parametrize("direct", [False, True])
def test_a_caller_gets_overloaded_from_whichever_queue_is_full(cluster, direct):
    async def outcomes(count, **options):
        async with AsyncClient(cluster.address, 30, direct=direct, **options) as client:
            await client.lookup(SMALL)
            batch = {"wide": [[1] * UNBATCHED]}
            lookups = [client.lookup(batch) for _ in range(count)]
            return await asyncio.gather(*lookups, return_exceptions=True)

    *served, refused = uvloop.run(outcomes(4, max_pending=3))
    assert [each.values[0, 0] for each in served] == [2 * UNBATCHED] * 3
    assert isinstance(refused, Overloaded)
    assert str(refused) == "the client is overloaded: it holds its limit of 3 requests"

    results = uvloop.run(outcomes(40))
    refusals = [each for each in results if isinstance(each, Overloaded)]
    assert len(refusals) >= 40 - 16
    assert {each.values[0, 0] for each in results if each not in refusals} == {2 * UNBATCHED}


@pytest.mark.parametrize("direct", [False, True])
def test_calls_that_a_server_has_not_even_read_are_bounded_too(cluster, direct):
    async def main():
        async with AsyncClient(cluster.address, 30, direct=direct) as client:
            await client.lookup(SMALL)
            batch = {"wide": [[1] * UNBATCHED]}
            with frozen(cluster.shard if direct else cluster.router):
                lookups = [asyncio.create_task(client.lookup(batch)) for _ in range(20)]
                with pytest.raises(Overloaded, match="has yet to answer 16 requests"):
                    await lookups[-1]
            await asyncio.gather(*lookups, return_exceptions=True)
            assert lookups[0].result().values[0, 0] == 2 * UNBATCHED

    uvloop.run(main())


def test_a_caller_that_stops_reading_cannot_make_a_server_grow(cluster, hop):
    server, path, prefix, call = hop
    memory, large = psutil.Process(server.popen.pid).memory_info, call(1000)
    before = peak = memory().rss
    with raw_stream(server.address, path) as stream:
        for number in range(150):  # They ask for 600 MB.
            stream.write(CallFrame(calls=[large | {"id": number}]))
            time.sleep(0.003)
            peak = max(peak, memory().rss)
        wait_until(lambda: server.metric(f"{prefix}_queued_bytes") > 24 * MIB, "it is full")
        assert max(peak, memory().rss) - before < 150 * MIB
        if server is cluster.router:
            # While the caller is still there, its replies are dropped and others are served.
            wait_empty(cluster)
            with Client(cluster.address, 30) as client:
                assert client.lookup(one_id_bags("wide", 1000)).values.min() == 2


def test_a_caller_that_stops_reading_is_not_read_either(cluster):
    """Refusals take no place in the queue, so they need a bound of their own."""
    counted = lambda: cluster.router.metric("shardbag_requests_total")  # noqa: E731
    before, large = counted(), lookup_call(one_id_bags("wide", 1000))
    with raw_stream(cluster.address, ROUTER_STREAM) as stream:
        stream.write(CallFrame(calls=[large | {"id": number} for number in range(8)]))
        wait_until(lambda: counted() == before + 8, "the first replies wait")
        for frame in range(1, 21):
            calls = [{"id": 1000 * frame + n, "method": large["method"]} for n in range(1000)]
            stream.write(CallFrame(calls=calls))
        wait_until(lambda: counted() > before + 1000, "it has read some")
        time.sleep(0.5)
        assert counted() < before + 5000
    wait_empty(cluster)


def test_once_lookups_expire_a_client_sends_fewer_and_then_recovers(cluster):
    async def outcomes(client, count):
        calls = (client.lookup(SMALL) for _ in range(count))
        return Counter(type(each) for each in await asyncio.gather(*calls, return_exceptions=True))

    async def main():
        async with AsyncClient(cluster.address, timeout=1) as client:
            await client.lookup(SMALL, timeout=30)
            with frozen(cluster.router):
                assert await outcomes(client, 100) == {DeadlineExceeded: 100}
            second = await outcomes(client, 100)
            assert (second[Overloaded], second.total()) == (84, 100)
            await asyncio.sleep(1.1)
            assert Overloaded not in await outcomes(client, 100)

    uvloop.run(main())
