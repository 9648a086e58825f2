"""The gRPC port's bounds: on connections, and on pings."""

import asyncio
import struct

import pytest
import uvloop

from shardbag.base.errors import Unauthenticated
from shardbag.process import rpc
from shardbag.transport.channels import server_options
from shardbag.transport.connection import ConnectionLost
from shardbag.transport.security import Security
from tests.transport.calls import PLAIN, Call, connected, serving, until
from tests.transport.streams.test_builtin import frame
from tests.transport.test_credentials import issue


@pytest.mark.parametrize("has_tls", [False, True], ids=["plain", "tls"])
def test_a_connection_past_the_bound_is_refused_until_another_ends(transport, has_tls, tmp_path):
    security = Security(issue(tmp_path)) if has_tls else PLAIN

    async def main():
        async with serving(security=security, max_connections=1) as server:
            async with connected(transport, server.port, security) as first:
                with pytest.raises(ConnectionLost, match="--max-connections") as caught:
                    async with connected(transport, server.port, security):
                        pass
                assert not isinstance(caught.value, Unauthenticated)
                assert (await Call(first, b"x").reply).data == b"x"
            await until(lambda: not server.has_streams)
            await asyncio.sleep(0.1)
            async with connected(transport, server.port, security) as second:
                assert (await Call(second, b"x").reply).data == b"x"

    uvloop.run(main())


def test_pings_between_calls_are_not_punished(monkeypatch):
    def sooner(*given):
        interval = "grpc.http2.min_ping_interval_without_data_ms"
        return list((dict(server_options(*given)) | {interval: 1}).items())

    monkeypatch.setattr(rpc, "server_options", sooner)

    async def main():
        async with serving() as server, asyncio.timeout(20):
            reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
            writer.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(4, 0, 0, b""))
            for number in range(8):  # gRPC would send `too_many_pings` at the fourth.
                await asyncio.sleep(0.03)
                writer.write(frame(6, 0, 0, ping := struct.pack(">Q", number)))
                assert b"too_many_pings" not in await reader.readuntil(frame(6, 1, 0, ping))
            writer.close()

    uvloop.run(main())
