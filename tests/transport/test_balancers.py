"""What stands between callers and servers: TCP balancers, GOAWAYs and a proxy's own answers."""

import asyncio
from contextlib import asynccontextmanager

import pytest
import uvloop
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.events import RequestReceived

from shardbag.base.errors import Error, Unauthenticated, Unavailable
from shardbag.process import rpc
from shardbag.transport import dialler
from shardbag.transport.channels import ROUTER_STREAM, SHARD_STREAM, server_options
from shardbag.transport.outbox import ReplyBody
from shardbag.transport.peers import Peers, targets_of
from tests.support.cluster import free_port
from tests.transport.calls import PLAIN, Balancer, Call, Relay, routers, serving, until


def named(name, seconds=0):
    async def answer(call):
        await asyncio.sleep(seconds)
        return ReplyBody(name)

    return serving(answer, ROUTER_STREAM)


def test_calls_leave_a_frozen_router_though_the_balancer_picks_it_again(transport):
    async def main():
        async with (
            named(b"a") as first,
            named(b"b") as second,
            Relay(first.port) as frozen,
            Balancer(frozen.port, second.port) as balancer,
            routers(transport, balancer.port) as (peers, call),
        ):
            balancer.picks[:] = [frozen.port]
            assert (await call()).response == b"a"
            balancer.picks[:] = [frozen.port] * 2 + [second.port]
            frozen.is_flowing.clear()
            replies = await asyncio.gather(*[call(seconds=2) for _ in range(50)])
            assert {reply.response for reply in replies} == {b"b"}
            frozen.is_flowing.set()
            await until(lambda: balancer.open == 1)
            assert len(peers.usable()) == 1

    uvloop.run(main())


def test_a_router_that_was_only_busy_keeps_its_connection(transport):
    async def main():
        async with (
            named(b"a") as server,
            Relay(server.port) as busy,
            routers(transport, busy.port) as (peers, call),
        ):
            await call()
            before, dials = peers.usable(), busy.accepted
            busy.is_flowing.clear()
            calling = asyncio.create_task(call())
            await until(lambda: busy.accepted > dials)
            busy.is_flowing.set()
            await calling
            await until(lambda: busy.open == 1)
            assert peers.usable() == before

    uvloop.run(main())


def test_a_new_client_gets_past_a_frozen_router(transport):
    async def main():
        async with named(b"a") as server, Relay(server.port) as frozen:
            frozen.is_flowing.clear()
            async with (
                Balancer(frozen.port, frozen.port, server.port) as balancer,
                routers(transport, balancer.port) as (_, call),
            ):
                assert (await call(seconds=2)).response == b"a"

    uvloop.run(main())


def test_calls_outlast_a_balancer_that_still_picks_a_dead_router(transport):
    async def main():
        async with (
            named(b"a") as server,
            Balancer(server.port) as balancer,
            routers(transport, balancer.port) as (_, call),
        ):
            await call()
            balancer.picks[:] = [free_port()] * 4 + [server.port]
            balancer.cut()
            assert (await call()).response == b"a"

    uvloop.run(main())


def test_a_renewal_moves_to_another_router_and_lets_calls_finish(transport, monkeypatch):
    monkeypatch.setattr(dialler, "ROUTERS", dialler.ROUTERS._replace(renew_seconds=0.2))

    async def main():
        async with (
            named(b"old", seconds=0.5) as old,
            named(b"new") as new,
            Balancer(old.port) as balancer,
            routers(transport, balancer.port) as (peers, call),
        ):
            await peers.wait_for_any()
            balancer.picks[:] = [new.port]
            assert (await call()).response == b"old"
            await until(lambda: not old.has_streams)
            assert (await call()).response == b"new"

    uvloop.run(main())


@pytest.mark.parametrize("path", [ROUTER_STREAM, SHARD_STREAM], ids=["router", "shard"])
def test_a_goaway_brings_a_successor_before_the_connection_ends(transport, path, monkeypatch):
    # gRPC itself sends the GOAWAY, and then waits for the stream for ever.
    aged = [("grpc.max_connection_age_ms", 300)]
    monkeypatch.setattr(rpc, "server_options", lambda *given: server_options(*given) + aged)

    async def main():
        may_answer = asyncio.Event()

        async def held(call):
            await may_answer.wait()
            return ReplyBody(b"late")

        async with serving(held, path) as server:
            peers = Peers(path, PLAIN, transport=transport)
            peers.set_targets(targets_of([f"127.0.0.1:{server.port}"], PLAIN))
            try:
                await peers.wait_for_any()
                call = Call(first := peers.usable()[0])
                await until(lambda: first.ended)
                assert first.is_going_away and peers.usable() and not peers.problems
                may_answer.set()
                assert (await call.reply).response == b"late"
            finally:
                await peers.close()

    uvloop.run(main())


@asynccontextmanager
async def answering(headers):
    """A proxy that answers every call itself. Yields its port, and the requests that it has had."""
    requests = []

    async def serve(reader, writer):
        h2 = H2Connection(H2Configuration(client_side=False))
        h2.initiate_connection()
        try:
            while data := await reader.read(2**16):
                for event in h2.receive_data(data):
                    if isinstance(event, RequestReceived):
                        requests.append(event)
                        h2.send_headers(event.stream_id, headers, end_stream=True)
                writer.write(h2.data_to_send())
        except ConnectionError:
            pass
        finally:
            writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield server.sockets[0].getsockname()[1], requests


DENIED = [(":status", "200"), ("content-type", "application/grpc"), ("grpc-status", "7")]


@pytest.mark.parametrize(
    ("status", "kind", "cause"),
    [
        (400, Error, "HTTP status 400, which is gRPC's INTERNAL"),
        (401, Unauthenticated, "HTTP status 401"),
        (403, Unauthenticated, "HTTP status 403"),
        (404, Error, "HTTP status 404, which is gRPC's UNIMPLEMENTED"),
        (418, Error, "HTTP status 418, which is gRPC's UNKNOWN"),
        *[(each, Unavailable, f"HTTP status {each}") for each in (429, 502, 503, 504)],
        (None, Unauthenticated, "refused the connection"),
    ],
)
def test_a_proxys_answer_follows_grpcs_mapping(transport, status, kind, cause):
    async def main():
        headers = [(":status", str(status))] if status else DENIED
        async with answering(headers) as (port, _), routers(transport, port) as (_, call):
            with pytest.raises(kind, match=cause) as caught:
                await call()
            assert isinstance(caught.value, Unavailable) == (kind is Unavailable)

    uvloop.run(main())
