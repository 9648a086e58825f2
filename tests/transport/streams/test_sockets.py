"""Our end of a gRPC call on real sockets, on both event loops."""

import asyncio
import gc
import socket
import ssl
import struct
import weakref
from contextlib import asynccontextmanager

import pytest
import trustme
import uvloop

from shardbag import Error
from shardbag.transport import tls_files
from shardbag.transport.addresses import Address
from shardbag.transport.security import Security, Tls
from shardbag.transport.streams.builtin import BuiltinStream

on_both_loops = pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])


class Call:
    def __init__(self, address, server_name, tls):
        self.stream = BuiltinStream(address, server_name, "/a.B/C", Security(tls), self)
        self.ending = asyncio.get_running_loop().create_future()

    def became_writable(self):
        pass

    def call_ended(self, code, details):
        self.ending.set_result(details)


@asynccontextmanager
async def connected(server_name="name", tls=None, server_context=None):
    """A call, and the server's ends of its connection. No callback may fail meanwhile."""
    accepted, faults = asyncio.Queue(), []
    asyncio.get_running_loop().set_exception_handler(lambda _, fault: faults.append(fault))
    server = await asyncio.start_server(
        lambda *ends: accepted.put_nowait(ends), "127.0.0.1", 0, ssl=server_context
    )
    async with server, asyncio.timeout(10):
        call = Call(Address(*server.sockets[0].getsockname()), server_name, tls)
        await call.stream.connect()
        assert not call.ending.done(), call.ending.result()
        reader, writer = await accepted.get()
        try:
            yield call, reader, writer
        finally:
            call.stream.http2.close()
            writer.transport.abort()
            await asyncio.sleep(0.05)
    assert not faults


def certified(tmp_path, issuer, trusted):
    """The client's settings, and the context of a server that is called "name"."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    issuer.issue_cert("name").configure_cert(context)
    trusted.cert_pem.write_to_path(tmp_path / "ca.pem")
    return Tls(tmp_path / "ca.pem"), context


@on_both_loops
def test_small_writes_do_not_wait_for_each_other(run):
    async def main():
        async with connected() as (call, _, _):
            link = call.stream.http2._transport.get_extra_info("socket")
            assert link.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)

    run(main())


@on_both_loops
@pytest.mark.parametrize("reads_on", [False, True])
def test_a_server_that_hangs_up_during_a_large_write_ends_the_call_at_once(run, reads_on):
    async def main():
        async with connected() as (call, reader, writer):
            writer.write(struct.pack(">IBIHI", 6 << 8 | 4, 0, 0, 4, 2**30))  # Large windows.
            writer.write(struct.pack(">IBII", 4 << 8 | 8, 0, 0, 2**30))
            await asyncio.sleep(0.05)
            call.stream.write(bytes(2**24))
            writer.write_eof()
            while reads_on and await reader.read(2**20):
                pass
            assert "closed" in await call.ending

    run(main())


@on_both_loops
def test_a_name_may_end_in_a_dot(run, tmp_path):
    async def main():
        async with connected("name.", *certified(tmp_path, authority := trustme.CA(), authority)):
            pass

    run(main())


@on_both_loops
def test_the_ca_need_not_be_a_root(run, tmp_path):
    issuer = trustme.CA().create_child_ca()

    async def main():
        async with connected("name", *certified(tmp_path, issuer, issuer)):
            pass

    run(main())


def test_another_ca_under_the_same_root_is_not_trusted(tmp_path):
    root = trustme.CA()

    async def main():
        credentials = certified(tmp_path, root.create_child_ca(), root.create_child_ca())
        async with connected("name", *credentials):
            pass

    with pytest.raises(AssertionError, match="CERTIFICATE_VERIFY_FAILED"):
        asyncio.run(main())


@on_both_loops
def test_a_call_that_has_ended_does_not_keep_certificates_that_were_replaced(run, tmp_path):
    async def main():
        credentials = certified(tmp_path, authority := trustme.CA(), authority)
        async with connected("name", *credentials) as (call, _, _):
            context = weakref.ref(call.stream.http2._transport.get_extra_info("sslcontext"))
        assert (await tls_files.for_caller(credentials[0])).context is context()
        trustme.CA().cert_pem.write_to_path(credentials[0].ca)
        await tls_files.for_caller(credentials[0])
        await asyncio.sleep(0.05)  # Until the loading thread has let go.
        gc.collect()
        assert context() is None

    run(main())


@pytest.mark.parametrize("name", [".example", "a..b"])
def test_a_server_name_that_tls_cannot_carry_is_refused_at_once(name):
    with pytest.raises(Error, match="not a host name"):
        Tls(server_name=name)
