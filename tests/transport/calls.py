"""A real server in the test's own process, and calls to it through `Peers`."""

import asyncio
import socket
from contextlib import asynccontextmanager

from shardbag.base.context import CallContext
from shardbag.client.routed import Routers
from shardbag.process.rpc import RpcServer
from shardbag.process.settings import Settings
from shardbag.transport.channels import SHARD_STREAM
from shardbag.transport.connection import Outgoing
from shardbag.transport.outbox import ReplyBody
from shardbag.transport.peers import Peers, targets_of
from shardbag.transport.security import Security
from shardbag.v1.stream_pb2 import METHOD_POOL

PLAIN = Security()


def echo(call):
    return ReplyBody(b"echo", [memoryview(call.request)])


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)


@asynccontextmanager
async def serving(handler=echo, path=SHARD_STREAM, **settings):
    server = RpcServer(Settings(**settings), path, {}, handler, 2**25)
    await server.start()
    try:
        yield server
    finally:
        await server.drain(0)


@asynccontextmanager
async def connected(transport, port, security=PLAIN, host="127.0.0.1", path=SHARD_STREAM):
    """An open connection. Raises what the first attempt to make one failed with."""
    peers = Peers(path, security, transport=transport)
    try:
        peers.set_targets(targets_of([f"{host}:{port}"], security))
        async with asyncio.timeout(30):
            await peers.wait_for_any()
            yield peers.usable()[0]
    finally:
        await peers.close()


@asynccontextmanager
async def routers(transport, port, security=PLAIN, host="127.0.0.1"):
    """A client's connections. Yields them, and a function that makes a call as a client does."""
    client = Routers(targets_of([f"{host}:{port}"], security), security, transport)

    async def call(request=b"", seconds=20):
        async with asyncio.timeout(seconds):
            return await client._call(Outgoing(METHOD_POOL, request, CallContext(seconds)))

    try:
        yield client.peers, call
    finally:
        await client.close()


class Call:
    """Sends at once. `reply` is the future of its outcome."""

    def __init__(self, connection, request=b""):
        self.reply, self.stalls = asyncio.get_running_loop().create_future(), 0
        self.id = connection.send(Outgoing(METHOD_POOL, request, CallContext(30)), self)

    def answered(self, connection, received):
        self.reply.set_result(received)

    def failed(self, connection, error):
        self.reply.set_exception(error)

    def stalled(self):
        self.stalls += 1


class Relay:
    """Passes bytes to one port on loopback while it `is_flowing`.

    As a proxy, it first takes an HTTP CONNECT, and notes the HOST:PORT that was asked for.
    With a `rate`, it is a link that carries so many bytes a second each way.
    """

    def __init__(self, server_port, is_proxy=False, rate=None):
        self.rate = rate
        self._server_port, self._is_proxy = server_port, is_proxy
        self.asked_for, self.accepted, self._writers = [], 0, []
        self.is_flowing, self.refuses = asyncio.Event(), False
        self.is_flowing.set()
        self._tasks = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        if self.rate:  # A link holds little, unlike a socket's buffer on loopback.
            self._server.sockets[0].setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *exception):
        self._server.close()
        self.cut()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    @property
    def open(self):
        return sum(not task.done() for task in self._tasks)

    def cut(self):
        for writer in self._writers:
            writer.transport.abort()
        self.is_flowing.set()

    async def _serve(self, reader, writer):
        self.accepted += 1
        self._tasks.add(asyncio.current_task())
        self._writers.append(writer)
        if self._is_proxy:
            verb, target, *_ = (await reader.readuntil(b"\r\n\r\n")).decode().split()
            assert verb == "CONNECT"
            self.asked_for.append(target)
            writer.write(b"HTTP/1.1 %s\r\n\r\n" % (b"403 Forbidden" if self.refuses else b"200 OK"))
        try:
            back_reader, back_writer = await asyncio.open_connection("127.0.0.1", self._pick())
        except ConnectionError:
            writer.close()
            return
        self._writers.append(back_writer)
        pumps = self._pump(reader, back_writer), self._pump(back_reader, writer)
        await asyncio.gather(*pumps, return_exceptions=True)

    def _pick(self):
        return self._server_port

    async def _pump(self, reader, writer):
        try:
            while data := await reader.read(2**16):
                await self.is_flowing.wait()
                writer.write(data)
                await writer.drain()
                if self.rate:
                    await asyncio.sleep(len(data) / self.rate)
        finally:
            writer.close()


class Balancer(Relay):
    """Sends each connection to the next port in `picks`, and then always to the last."""

    def __init__(self, *picks):
        super().__init__(None)
        self.picks = list(picks)

    def _pick(self):
        return self.picks.pop(0) if len(self.picks) > 1 else self.picks[0]
