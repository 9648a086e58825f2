"""Messages that take longer to cross than a server may be silent. Time runs five times as fast."""

import asyncio
import random

import pytest
import uvloop

from shardbag.process import rpc
from shardbag.transport import connection as connection_module
from shardbag.transport.channels import ROUTER_STREAM
from shardbag.transport.connection import ConnectionLost
from shardbag.transport.outbox import Outbox, ReplyBody, reply_in_place
from shardbag.transport.security import Security
from shardbag.v1.stream_pb2 import ReplyFrame
from tests.transport.calls import PLAIN, Call, Relay, connected, routers, serving
from tests.transport.test_credentials import issue

# Silence ends a connection after 0.8 s, and this takes 1.2 s to cross.
LARGE, RATE = random.Random(0).randbytes(6_000_000), 5_000_000


@pytest.fixture(autouse=True)
def fast_clock(monkeypatch):
    monkeypatch.setattr(connection_module, "_TICK_SECONDS", 0.025)
    monkeypatch.setattr(rpc, "_HEARTBEAT_SECONDS", 0.04)


def opposite(call):
    """A large reply to a small request, and a small one to a large."""
    return ReplyBody(data=[memoryview(b"" if call.request == LARGE else LARGE)])


@pytest.mark.parametrize("has_tls", [False, True], ids=["plain", "tls"])
def test_bytes_on_their_way_count_as_life(has_tls, tmp_path):
    security = Security(issue(tmp_path)) if has_tls else PLAIN

    async def cross(port, request):
        async with (
            Relay(port, rate=RATE) as link,
            connected("builtin", link.port, security) as connection,
        ):
            return bytes((await Call(connection, request).reply).data)

    async def main():
        async with serving(opposite, security=security) as server:
            both = await asyncio.gather(cross(server.port, LARGE), cross(server.port, b""))
            assert both == [b"", LARGE]

    uvloop.run(main())


def test_where_bytes_cannot_be_seen_the_next_connection_asks_for_signs_of_life():
    async def cross(port, request):
        async with Relay(port, rate=RATE) as link, routers("grpcio", link.port) as (_, call):
            return bytes((await call(request)).data)

    async def main():
        async with serving(opposite, ROUTER_STREAM) as server:
            both = await asyncio.gather(cross(server.port, LARGE), cross(server.port, b""))
            assert both == [b"", LARGE]

    uvloop.run(main())


@pytest.mark.parametrize("size", [10, 2**20], ids=["small", "large"])
def test_calls_that_a_stuck_server_merely_takes_in_are_no_life(transport, size, monkeypatch):
    async def main():
        async with serving() as server, connected(transport, server.port) as connection:
            (responder,) = server._responders
            # gRPC's threads and the kernel go on reading, as they do under a stuck loop.
            monkeypatch.setattr(responder._has_output, "set", lambda: None)
            calls = []
            while connection.ended is None:
                calls.append(Call(connection, bytes(size)))
                await asyncio.sleep(0.02)
            errors = await asyncio.gather(*[each.reply for each in calls], return_exceptions=True)
            assert calls[0].stalls and len(calls) < 100
            assert all(isinstance(e, ConnectionLost) and "silent" in str(e) for e in errors)

    uvloop.run(main())


def test_a_link_that_stops_in_the_midst_of_a_reply_is_caught(transport):
    async def main():
        async with (
            serving(opposite) as server,
            Relay(server.port, rate=RATE) as link,
            connected(transport, link.port) as connection,
        ):
            call = Call(connection)
            await asyncio.sleep(0.1)
            link.is_flowing.clear()
            with pytest.raises(ConnectionLost, match="has been silent"):
                await call.reply

    uvloop.run(main())


def test_a_reply_that_was_written_in_place_is_cut_for_a_slow_link_too():
    body, outbox, data = reply_in_place(7, b"done", 2**20), Outbox(is_slow_link=True), b""
    body.data[0][:] = LARGE[: 2**20]
    outbox.put(7, body, None)
    while outbox:
        frame = ReplyFrame.FromString(*outbox.next_frames(ReplyFrame())[0])
        (reply,) = frame.replies
        assert reply.size <= 2**17
        data += frame.payload[reply.offset : reply.offset + reply.size]
    assert (data, reply.response) == (LARGE[: 2**20], b"done")
