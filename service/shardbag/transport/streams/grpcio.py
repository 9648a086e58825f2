"""A stream carried by grpcio: for HTTP proxies, and as a way round any fault in our own client."""

import asyncio
import logging
import os
import re
import threading
from collections.abc import Sequence
from contextlib import suppress
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

import grpc
from grpc import StatusCode

from shardbag.base.errors import Error
from shardbag.transport import tls_files
from shardbag.transport.addresses import Address
from shardbag.transport.channels import BULK_TRANSFER
from shardbag.transport.security import Security
from shardbag.transport.streams.interface import (
    HTTP_ANSWER,
    WRONG_PORT_HINT,
    Reader,
    certificate_hint,
)

_started_in_pid: int | None = None


def prepare() -> None:
    """Call before making streams. It raises in a forked child, where grpcio would hang."""
    global _started_in_pid
    if _started_in_pid not in (None, os.getpid()):
        raise Error(
            "the grpcio transport cannot work in a process that was forked after its parent had "
            "used grpcio; use the builtin transport, fork before the first call, or start "
            "processes with multiprocessing's 'spawn' method"
        )
    _started_in_pid = os.getpid()
    # grpcio's own fork handlers abort about one child in four, even one that never calls it. It
    # reads this when the process makes its first channel or server.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    logging.getLogger("asyncio").addFilter(_is_worth_logging)


def _note_other_users() -> None:
    """A child also lacks the thread that grpc.aio started for the application's own channels."""
    global _started_in_pid
    if any("_poll_wrapper" in thread.name for thread in threading.enumerate()):
        _started_in_pid = _started_in_pid or os.getpid()


os.register_at_fork(before=_note_other_users)


def is_proxied(host: str) -> bool:
    """Whether the variables that grpcio reads, in its order, send this host name to a proxy."""
    proxy = _first_set("grpc_proxy", "https_proxy", "http_proxy")
    exempt = _first_set("no_grpc_proxy", "no_proxy")
    return bool(proxy) and not proxy_bypass_environment(host, {"no": exempt})


class GrpcioStream:
    """A `Stream` on a grpc.aio channel of its own.

    One task reads and one writes, a message at a time, since grpcio allows no more. With
    `may_use_proxy`, grpcio's proxy variables apply to `address`.
    """

    sees_bytes = False

    def __init__(
        self,
        address: Address,
        server_name: str,
        path: str,
        security: Security,
        reader: Reader,
        metadata: Sequence[tuple[str, str]] = (),
        *,
        may_use_proxy: bool,
    ) -> None:
        self.headers: dict[str, str] = {}
        self.is_writable = False
        self._address, self._server_name, self._path = address, server_name, path
        self._security, self._reader, self._may_use_proxy = security, reader, may_use_proxy
        self._metadata = (*security.metadata(), *metadata)
        self._unsent = asyncio.Queue[bytes]()
        self._tasks: list[asyncio.Task[None]] = []

    def has_moved(self) -> bool:
        return False

    def start(self) -> None:
        self._tasks.append(asyncio.create_task(self._run()))

    def write(self, message: bytes) -> None:
        self.is_writable = False
        self._unsent.put_nowait(message)

    def close(self) -> None:
        self.is_writable = False
        while self._tasks:
            self._tasks.pop().cancel()

    async def _run(self) -> None:
        code, details = StatusCode.UNAVAILABLE, "the connection was closed"
        try:
            async with await self._open_channel() as channel:
                await self._read(channel)
            code = StatusCode.OK
        except grpc.aio.AioRpcError as error:
            code, details = error.code(), self._explain(error)
        except Error as error:
            details = str(error)
        except (ValueError, MemoryError) as error:
            details = f"it sent a malformed frame: {error}"
        finally:
            self.is_writable = False
            self._reader.call_ended(code, details)

    async def _open_channel(self) -> grpc.aio.Channel:
        name = self._server_name.removesuffix(".")  # Certificates leave out DNS's root.
        options = [
            *BULK_TRANSFER,
            ("grpc.max_receive_message_length", -1),
            # A shared subchannel would bring along another channel's connection and backoff.
            ("grpc.use_local_subchannel_pool", 1),
            # With retries on, gRPC keeps what a stream has sent. Calls are retried a level up.
            ("grpc.enable_retries", 0),
            ("grpc.enable_http_proxy", int(self._may_use_proxy)),
            # This is also the name that the server's certificate is checked against.
            ("grpc.default_authority", str(Address(name, self._address.port))),
        ]
        target = f"dns:///{self._address}"
        if (tls := self._security.tls) is None:
            return grpc.aio.insecure_channel(target, options)
        credentials = grpc.ssl_channel_credentials(*(await tls_files.for_caller(tls)).pems)
        return grpc.aio.secure_channel(target, credentials, options)

    async def _read(self, channel: grpc.aio.Channel) -> None:
        call: grpc.aio.StreamStreamCall[bytes, bytes]
        call = channel.stream_stream(self._path)(metadata=self._metadata)
        self.headers = {name: str(value) for name, value in await call.initial_metadata()}
        # No sooner, since a write that fails replaces the status that says why we were refused.
        self._tasks.append(asyncio.create_task(self._write(call)))
        self._tasks.append(asyncio.create_task(self._watch(channel)))
        message: bytes
        async for message in call:
            # A copy, since callers get arrays that are views of it, and may write to them.
            self._reader.message_received(memoryview(bytearray(message)))

    async def _watch(self, channel: grpc.aio.Channel) -> None:
        """A channel stops being ready at a GOAWAY, which grpcio shows in no other way."""
        with suppress(grpc.aio.UsageError):  # The channel has been closed.
            await channel.wait_for_state_change(grpc.ChannelConnectivity.READY)
            self._reader.going_away()

    async def _write(self, call: "grpc.aio.StreamStreamCall[bytes, bytes]") -> None:
        with suppress(grpc.RpcError, asyncio.InvalidStateError):  # The reading task learns why.
            while not call.done():
                self.is_writable = True
                self._reader.became_writable()
                await call.write(await self._unsent.get())

    def _explain(self, error: grpc.aio.AioRpcError) -> str:
        details = error.details() or error.code().name
        if status := re.search(r"http2 header with status: (\d+)", details):
            return f"{HTTP_ANSWER} {status[1]}"
        if not self.headers and "Data frame with END_STREAM" in details:
            return "it answered with an HTTP error page, whose status grpcio does not report"
        if self.headers or error.code() != StatusCode.UNAVAILABLE:
            return details
        details = details.rpartition("last error: ")[2]
        if self._may_use_proxy:
            return f"{details} (an HTTP proxy is set, by grpc_proxy, https_proxy or http_proxy)"
        if "Connection refused" in details:
            return "nothing is listening there"
        tls = self._security.tls
        has_hung_up = re.search(r"Socket closed|reset by peer|Broken pipe", details)
        if tls is not None and has_hung_up and "handshak" not in details.lower():
            return certificate_hint(tls)
        return f"{details.rpartition(f'{self._address}: ')[2]} {WRONG_PORT_HINT}"


def _first_set(*variables: str) -> str:
    return next((os.environ[name] for name in variables if name in os.environ), "")


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """False for two harmless errors of a process that uses grpc.aio on several event loops.

    gRPC wakes every loop through one socket, so all but one find it empty. And the last events of
    a closed channel may come after its loop has closed too.
    """
    error = record.exc_info[1] if record.exc_info else None
    is_harmless = isinstance(error, BlockingIOError) or str(error) == "Event loop is closed"
    return not (is_harmless and "PollerCompletionQueue._handle_events" in str(record.msg))
