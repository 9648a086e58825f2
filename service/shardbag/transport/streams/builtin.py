"""A stream carried by our own HTTP/2 client. `benchmarks.transports` measures what that saves."""

import asyncio
import os
import socket
import struct
from contextlib import suppress
from urllib.parse import unquote

import numpy as np
from grpc import StatusCode

from shardbag.base.errors import Error
from shardbag.transport.addresses import Address
from shardbag.transport.security import Security
from shardbag.transport.streams.forks import keep_from_children
from shardbag.transport.streams.http2 import Http2Stream
from shardbag.transport.streams.interface import WRONG_PORT_HINT, Reader

# A message starts with whether it is compressed, and its size.
_PREFIX = struct.Struct(">BI")
_CODES = {str(code.value[0]): code for code in StatusCode}


class BuiltinStream:
    """A `Stream` that puts gRPC's headers, message prefixes and status on an `Http2Stream`.

    It starts no thread, so it works after a fork. It always dials its address, never a proxy.
    """

    def __init__(
        self, address: Address, server_name: str, path: str, security: Security, reader: Reader
    ) -> None:
        self.headers: dict[str, str] = {}
        self._address, self._server_name = address, server_name
        self._security, self._reader = security, reader
        self._code: StatusCode | None = None
        self._prefix = self._buffer = memoryview(bytearray(_PREFIX.size))
        self._filled = 0
        self._connecting: asyncio.Task[None] | None = None
        request = [
            (":method", "POST"),
            (":scheme", "http" if security.tls is None else "https"),
            (":path", path),
            (":authority", str(Address(server_name, address.port))),
            ("content-type", "application/grpc"),
            ("te", "trailers"),
            *security.metadata(),
        ]
        self.http2 = Http2Stream(request, self)

    @property
    def is_writable(self) -> bool:
        return self.http2.is_writable

    def start(self) -> None:
        self._connecting = asyncio.create_task(self.connect())

    def close(self) -> None:
        if self._connecting is not None:
            self._connecting.cancel()
            self._connecting = None
        self.http2.close()

    async def connect(self) -> None:
        """A failure ends the call."""
        loop = asyncio.get_running_loop()
        family = socket.AF_INET6 if ":" in self._address.host else socket.AF_INET
        try:
            # asyncio turns Nagle's algorithm off only if the protocol is named.
            with socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP) as link:
                await _connect(keep_from_children(link), self._address)
                # Only now, since loading the system's CAs is too slow for each redial.
                tls = self._security.client_context()
                name = self._server_name.removesuffix(".")  # Certificates leave out DNS's root.
                await loop.create_connection(
                    lambda: self.http2,
                    sock=keep_from_children(link.dup()),
                    ssl=tls,
                    server_hostname=None if tls is None else name,
                )
        except ConnectionRefusedError:
            self._end(StatusCode.UNAVAILABLE, "nothing is listening there")
        except Error as error:  # A certificate file may be missing while it is being replaced.
            self._end(StatusCode.UNAVAILABLE, str(error))
        except (OSError, ValueError) as error:
            self.http2.end(str(error) or type(error).__name__)

    def write(self, message: bytes) -> None:
        self.http2.write(_PREFIX.pack(0, len(message)) + message)

    def headers_received(self, headers: dict[str, str]) -> None:
        if (status := headers.get("grpc-status")) is not None:
            code = _CODES.get(status, StatusCode.UNKNOWN)
            self._end(code, unquote(headers.get("grpc-message", "")) or code.name)
        elif (status := headers.get(":status", "200")) != "200":  # A proxy's own answer.
            code = StatusCode.UNAUTHENTICATED if status == "401" else StatusCode.UNAVAILABLE
            self._end(code, f"it answered with HTTP status {status}")
        elif headers.get("content-type", "").startswith("application/grpc"):
            self.headers = headers
        else:
            self.http2.end("it sent headers that are not gRPC's")

    def space(self) -> memoryview:
        return self._buffer[self._filled :]

    def filled(self, count: int) -> None:
        self._filled += count
        if self._filled == len(self._buffer) and self._buffer is self._prefix:
            is_compressed, size = _PREFIX.unpack(self._prefix)
            if is_compressed or not self.headers:
                raise ValueError("a message is compressed, or has come before the headers")
            self._buffer, self._filled = allocate(size), 0
        if self._filled == len(self._buffer):
            message, self._buffer, self._filled = self._buffer, self._prefix, 0
            self._reader.message_received(message)

    def became_writable(self) -> None:
        self._reader.became_writable()

    def ended(self, why: str) -> None:
        self._buffer, self._filled = self._prefix, 0
        if self._code is None and not self.headers:
            why = f"{why} {WRONG_PORT_HINT}"
        self._reader.call_ended(self._code or StatusCode.UNAVAILABLE, why)

    def _end(self, code: StatusCode, details: str) -> None:
        self._code = code
        self.http2.end(details)


async def _connect(link: socket.socket, address: Address) -> None:
    """uvloop's `sock_connect` starts libuv's threads, which crash a forked child at its exit."""
    loop, is_done = asyncio.get_running_loop(), asyncio.Event()
    link.setblocking(False)
    with suppress(BlockingIOError):
        link.connect(tuple(address))
    loop.add_writer(link.fileno(), is_done.set)
    try:
        await is_done.wait()
    finally:
        loop.remove_writer(link.fileno())
    if code := link.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
        raise OSError(code, os.strerror(code))


def allocate(size: int) -> memoryview:
    """Unlike a bytearray, it is not zeroed first."""
    try:
        return np.empty(size, np.uint8).data
    except MemoryError:
        raise ValueError(f"there is no room for {size} bytes") from None
