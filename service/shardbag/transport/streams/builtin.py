"""A stream carried by our own HTTP/2 client. `benchmarks.transports` measures what that saves."""

import asyncio
import os
import socket
import struct
import sys
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import unquote

import numpy as np
from grpc import StatusCode

from shardbag.base.errors import Error
from shardbag.transport import tls_files
from shardbag.transport.addresses import Address
from shardbag.transport.security import Security
from shardbag.transport.streams.forks import keep_from_children
from shardbag.transport.streams.http2 import Http2Stream
from shardbag.transport.streams.interface import (
    HTTP_ANSWER,
    WRONG_PORT_HINT,
    Reader,
    certificate_hint,
)

# A message starts with whether it is compressed, and its size.
_PREFIX = struct.Struct(">BI")
_CODES = {str(code.value[0]): code for code in StatusCode}
# gRPC's own mapping, for an answer without a gRPC status. Any other HTTP status is UNKNOWN.
_HTTP_CODES = {
    "400": StatusCode.INTERNAL,
    "401": StatusCode.UNAUTHENTICATED,
    "403": StatusCode.PERMISSION_DENIED,
    "404": StatusCode.UNIMPLEMENTED,
    **dict.fromkeys(("429", "502", "503", "504"), StatusCode.UNAVAILABLE),
}
# Of Linux's `struct tcp_info`: tcpi_bytes_acked and tcpi_notsent_bytes.
_TCP_INFO = struct.Struct("=120xQ16xI")


class BuiltinStream:
    """A `Stream` that puts gRPC's headers, message prefixes and status on an `Http2Stream`.

    It keeps no thread, so it works after a fork. It always dials its address, never a proxy.
    """

    sees_bytes = True

    def __init__(
        self,
        address: Address,
        server_name: str,
        path: str,
        security: Security,
        reader: Reader,
        metadata: Sequence[tuple[str, str]] = (),
    ) -> None:
        self.headers: dict[str, str] = {}
        self._address, self._server_name = address, server_name
        self._security, self._reader = security, reader
        self._code: StatusCode | None = None
        self._prefix = self._buffer = memoryview(bytearray(_PREFIX.size))
        self._filled = self._last_filled = self._last_acked = self._last_backlog = 0
        self._connecting: asyncio.Task[None] | None = None
        request = [
            (":method", "POST"),
            (":scheme", "http" if security.tls is None else "https"),
            (":path", path),
            (":authority", str(Address(server_name, address.port))),
            ("content-type", "application/grpc"),
            ("te", "trailers"),
            *security.metadata(),
            *metadata,
        ]
        self.http2 = Http2Stream(request, self)

    @property
    def is_writable(self) -> bool:
        return self.http2.is_writable

    def has_moved(self) -> bool:
        acked, backlog = _upload_state(self.http2.socket)
        # A frozen server's kernel acknowledges small writes too. But those never wait to be sent.
        is_uploading = self._last_backlog > 0 and acked > self._last_acked
        is_downloading = self._filled > 0 and self._filled != self._last_filled
        self._last_filled, self._last_acked, self._last_backlog = self._filled, acked, backlog
        return is_uploading or is_downloading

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
                files = self._security.tls
                tls = None if files is None else (await tls_files.for_caller(files)).context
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
            self._end(_HTTP_CODES.get(status, StatusCode.UNKNOWN), f"{HTTP_ANSWER} {status[:16]}")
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

    def going_away(self) -> None:
        self._reader.going_away()

    def ended(self, why: str) -> None:
        self._buffer, self._filled = self._prefix, 0
        if self._code is None and not self.headers:
            tls, is_mute = (
                self._security.tls,
                self.http2.has_hung_up and not self.http2.has_settings,
            )
            if tls is not None and is_mute:
                why = certificate_hint(tls)
            else:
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


def _upload_state(link: socket.socket | None) -> tuple[int, int]:
    """How many bytes the peer has acknowledged, and how many wait in the kernel to be sent."""
    if link is None or sys.platform != "linux":
        return 0, 0
    try:
        info = link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    except OSError:  # It has just been closed.
        return 0, 0
    return _TCP_INFO.unpack(info.ljust(_TCP_INFO.size, b"\0"))


def allocate(size: int) -> memoryview:
    """Unlike a bytearray, it is not zeroed first."""
    try:
        return np.empty(size, np.uint8).data
    except MemoryError:
        raise ValueError(f"there is no room for {size} bytes") from None
