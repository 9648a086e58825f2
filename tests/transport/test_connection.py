"""Calls through `Peers` and `Connection` to a real server, on both transports."""

import asyncio
import random

import pytest
import uvloop

from shardbag.base.errors import Error, InvalidRequest
from shardbag.transport import connection as connection_module
from shardbag.transport.channels import ROUTER_STREAM, SHARD_STREAM
from shardbag.transport.connection import ConnectionLost
from shardbag.transport.peers import Peers, targets_of
from tests.support.cluster import free_port
from tests.transport.calls import PLAIN, Call, Relay, connected, echo, serving, until


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_each_of_many_calls_gets_its_own_reply(transport, run):
    async def main():
        async with serving() as server, connected(transport, server.port) as connection:
            requests = [b"%d" % number for number in range(3000)]
            replies = await asyncio.gather(*[Call(connection, each).reply for each in requests])
            assert [bytes(reply.data) for reply in replies] == requests
            assert connection.load == 0

    run(main())


def test_the_servers_bounds_come_in_its_hello_and_its_headers(transport):
    async def main():
        async with (
            serving(max_queued_requests=7) as server,
            connected(transport, server.port) as connection,
        ):
            assert (connection.max_request_bytes, connection.max_load) == (2**25, 14)

    uvloop.run(main())


@pytest.mark.parametrize("size", [1, 6 * 2**20, 20 * 2**20])
def test_a_message_of_any_size_comes_back_whole_and_writable(transport, size):
    request = random.Random(0).randbytes(size)

    async def main():
        async with serving() as server, connected(transport, server.port) as connection:
            response, data = await Call(connection, request).reply
            assert response == b"echo" and not data.readonly
            assert bytes(data) == request

    uvloop.run(main())


def test_a_call_that_fails_leaves_the_connection_open(transport):
    def picky(call):
        if not call.request:
            raise InvalidRequest("it is empty")
        return echo(call)

    async def main():
        async with serving(picky) as server, connected(transport, server.port) as connection:
            with pytest.raises(InvalidRequest, match="it is empty"):
                await Call(connection).reply
            assert (await Call(connection, b"x").reply).data == b"x"

    uvloop.run(main())


def test_a_cancelled_call_stops_on_the_server(transport):
    seen = []

    async def never(call):
        seen.append("started")
        try:
            await asyncio.Future()
        finally:
            seen.append("stopped")

    async def main():
        async with serving(never) as server, connected(transport, server.port) as connection:
            call = Call(connection)
            await until(lambda: seen)
            connection.cancel(call.id)
            await until(lambda: "stopped" in seen)
            assert not call.reply.done() and connection.ended is None

    uvloop.run(main())


def test_a_drain_ends_the_connection_but_lets_its_calls_finish(transport):
    async def main():
        started, may_answer = asyncio.Event(), asyncio.Event()

        async def slow(call):
            started.set()
            await may_answer.wait()
            return echo(call)

        async with serving(slow) as server, connected(transport, server.port) as connection:
            call = Call(connection, b"x")
            await started.wait()
            draining = asyncio.create_task(server.drain(20))
            await connection.has_ended.wait()
            assert "is shutting down" in str(connection.ended)
            may_answer.set()
            assert (await call.reply).data == b"x"
            await draining

    uvloop.run(main())


def test_a_silent_server_stalls_its_calls_and_then_loses_them(transport, monkeypatch):
    async def main():
        async with (
            serving() as server,
            Relay(server.port) as relay,
            connected(transport, relay.port) as connection,
        ):
            monkeypatch.setattr(connection_module, "_TICK_SECONDS", 0.005)
            relay.is_flowing.clear()
            call = Call(connection)
            with pytest.raises(ConnectionLost, match="has been silent"):
                await call.reply
            assert call.stalls

    uvloop.run(main())


def test_calls_wait_unsent_while_the_server_does_not_read(transport):
    async def main():
        async with (
            serving() as server,
            Relay(server.port) as relay,
            connected(transport, relay.port) as connection,
        ):
            relay.is_flowing.clear()
            request = bytes(2**20)
            calls = [Call(connection, request) for _ in range(40)]
            await asyncio.sleep(0.2)
            assert len(connection._unsent) >= 20
            relay.is_flowing.set()
            assert all([len((await call.reply).data) == len(request) for call in calls])

    uvloop.run(main())


def test_a_cut_connection_fails_its_calls_and_is_dialled_again(transport):
    async def main():
        opened = asyncio.Queue()
        async with serving() as server, Relay(server.port) as relay, asyncio.timeout(20):
            peers = Peers(SHARD_STREAM, PLAIN, opened.put, transport)
            peers.set_targets(targets_of([f"127.0.0.1:{relay.port}"], PLAIN))
            try:
                call = Call(await opened.get())
                relay.cut()
                with pytest.raises(ConnectionLost, match=f"cannot reach 127.0.0.1:{relay.port}"):
                    await call.reply
                assert (await Call(await opened.get(), b"x").reply).data == b"x"
            finally:
                await peers.close()

    uvloop.run(main())


def test_each_stream_has_a_connection_of_its_own_and_closes_it(transport):
    async def main():
        async with serving() as server, Relay(server.port) as relay:
            async with connected(transport, relay.port), connected(transport, relay.port):
                assert relay.open == 2
            await until(lambda: relay.open == 0)

    uvloop.run(main())


def test_a_malformed_message_ends_the_connection(transport, monkeypatch):
    async def main():
        async with serving() as server, connected(transport, server.port) as connection:
            (responder,) = server._responders
            monkeypatch.setattr(responder._outbox, "next_frames", lambda _: ([b"\xff"], []))
            with pytest.raises(ConnectionLost, match="malformed frame"):
                await Call(connection).reply

    uvloop.run(main())


def test_a_closed_port_is_named(transport):
    async def main():
        with pytest.raises(ConnectionLost, match=r"127.0.0.1:\d+: nothing is listening there$"):
            async with connected(transport, free_port()):
                pass

    uvloop.run(main())


def test_a_port_that_speaks_http_1_is_named(transport):
    async def refuse(reader, writer):
        await reader.read(1)
        writer.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        writer.close()

    async def main():
        async with await asyncio.start_server(refuse, "127.0.0.1", 0) as server:
            with pytest.raises(ConnectionLost, match="is it a gRPC port"):
                async with connected(transport, server.sockets[0].getsockname()[1]):
                    pass

    uvloop.run(main())


def test_another_kind_of_server_is_named(transport):
    async def main():
        async with serving() as server:
            with pytest.raises(ConnectionLost, match="another kind of server"):
                async with connected(transport, server.port, path=ROUTER_STREAM):
                    pass

    uvloop.run(main())


def test_an_unknown_transport_is_refused_with_the_valid_ones():
    with pytest.raises(Error, match="no transport 'quic'; choose 'builtin' or 'grpcio'"):
        Peers(SHARD_STREAM, PLAIN, transport="quic")
