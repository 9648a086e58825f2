"""Balancing, retries and hedging, over real streams to servers whose answers the test decides."""

import asyncio
import time
from collections import Counter
from contextlib import asynccontextmanager

import pytest
import uvloop

from shardbag.base.context import CallContext
from shardbag.base.errors import InvalidRequest, Overloaded
from shardbag.fanout.hedged_call import RetryBudget, call_any
from shardbag.process.rpc import RpcServer
from shardbag.process.settings import Settings
from shardbag.transport.channels import SHARD_STREAM
from shardbag.transport.connection import Outgoing
from shardbag.transport.outbox import ReplyBody
from shardbag.transport.peers import Peers, targets_of
from shardbag.transport.security import Security
from shardbag.v1.stream_pb2 import METHOD_POOL


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)


@asynccontextmanager
async def replicas(*handlers):
    """Yields a function that makes one call, and the count of retries by reason."""
    servers = [RpcServer(Settings(), SHARD_STREAM, {}, handler, 1000) for handler in handlers]
    for server in servers:
        await server.start()
    peers, retries = Peers(SHARD_STREAM, Security()), Counter()
    peers.set_targets(targets_of([f"127.0.0.1:{each.port}" for each in servers], Security()))
    budget = RetryBudget(lambda reason: retries.update([reason]))
    ports = [server.port for server in servers]

    def in_order():
        return sorted(peers.usable(), key=lambda each: ports.index(each.address.port))

    async def call(request=b"", seconds=20):
        outgoing = Outgoing(METHOD_POOL, request, CallContext(seconds))
        return (await call_any(in_order, outgoing, budget)).response

    try:
        await until(lambda: len(peers.usable()) == len(servers))
        yield call, retries
    finally:
        await peers.close()
        for server in servers:
            await server.drain(0)


async def echo(call):
    return ReplyBody(call.request)


def test_a_slow_call_is_hedged_and_the_loser_is_cancelled():
    cancelled = []

    async def never(call):
        try:
            await asyncio.Future()
        finally:
            cancelled.append(call.request)

    async def main():
        async with replicas(never, echo) as (call, retries):
            assert await call(b"a") == b"a"
            assert retries == {"hedge": 1}
            await until(lambda: cancelled == [b"a"])

    uvloop.run(main())


def test_when_all_replicas_are_slow_hedges_stop_at_the_budget():
    async def main():
        arrived, release = [], asyncio.Event()

        async def slow(call):
            arrived.append(call.request)
            await release.wait()
            return ReplyBody(call.request)

        async with replicas(slow, slow) as (call, retries):
            calls = asyncio.gather(*(call(bytes([number])) for number in range(200)))
            await until(lambda: len(arrived) >= 220)
            await asyncio.sleep(0.1)
            assert (len(arrived), retries) == (220, {"hedge": 20})
            release.set()
            assert await calls == [bytes([number]) for number in range(200)]

    uvloop.run(main())


def test_retries_cannot_feed_an_overload():
    arrived = []

    async def full(call):
        arrived.append(call)
        raise Overloaded("full")

    async def main():
        async with replicas(full, full) as (call, retries):
            for _ in range(100):
                with pytest.raises(Overloaded, match="full"):
                    await call()
            assert len(arrived) == 120 == 100 + retries.total()

    uvloop.run(main())


def test_a_refusal_is_retried_elsewhere_and_a_bad_request_is_not():
    async def refuse(call):
        raise InvalidRequest("bad") if call.request else Overloaded("full")

    async def main():
        async with replicas(refuse, echo) as (call, retries):
            assert await call() == b""
            assert retries.total() == 1
        async with replicas(refuse, refuse) as (call, retries):
            with pytest.raises(InvalidRequest, match="bad"):
                await call(b"x")
            assert not retries["refused"] + retries["failover"]
            with pytest.raises(InvalidRequest, match="1001 bytes; the limit is 1000"):
                await call(bytes(1001))

    uvloop.run(main())


def test_the_less_loaded_replica_is_preferred(monkeypatch):
    monkeypatch.setattr(RetryBudget, "hedge_delay", lambda *_: 60)  # Hedges would move the load.
    held = []

    async def hold(call):
        held.append(call.request)
        await asyncio.Future()

    async def main():
        async with replicas(hold, echo) as (call, _):
            waiting = [asyncio.create_task(call(b"burst")) for _ in range(100)]
            await until(lambda: sum(task.done() for task in waiting) == len(held) == 50)
            for _ in range(10):
                assert await call(b"later") == b"later"
            assert held == [b"burst"] * 50  # Taking turns would give it five more.
            for task in waiting:
                task.cancel()

    uvloop.run(main())


def test_the_deadline_reaches_the_server():
    async def time_left(call):
        return ReplyBody(str(call.context.deadline - time.monotonic()).encode())

    async def main():
        async with replicas(time_left) as (call, _):
            assert 5 < float(await call(seconds=7)) <= 7

    uvloop.run(main())
