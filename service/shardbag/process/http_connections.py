"""Accepts HTTP connections: up to a bound, and each with the certificate of the moment."""

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import suppress

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from shardbag.process.certificates import Certificates

log = logging.getLogger(__name__)

# Past the bound, for probes and metrics. The oldest gives way, so that callers cannot hold them.
SPARE_CONNECTIONS = 64
# For the TLS handshake, and then for the head of the first request. uvicorn bounds later pauses.
_FIRST_REQUEST_SECONDS = 20.0
_BACKLOG, _RETRY_SECONDS = 2048, 0.1


class _Protocol(H11Protocol):
    """Tells the app whether the caller is past the bound, and whether it showed a certificate."""

    is_spare: bool
    on_lost: Callable[[], None]

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        has_certificate = bool(transport.get_extra_info("peercert"))
        self.app_state = {"has_certificate": has_certificate, "is_spare": self.is_spare}
        self._first_request = self.loop.call_later(_FIRST_REQUEST_SECONDS, self._close_if_unused)
        super().connection_made(transport)

    def _close_if_unused(self) -> None:
        if self.cycle is None:
            self.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self.on_lost()
        if self.transport is not None:
            self._first_request.cancel()
            super().connection_lost(exc)


class Acceptor:
    """Hands a listener's connections to a uvicorn server, from its creation until `stop`.

    A connection counts from before its TLS handshake.
    """

    def __init__(
        self,
        server: uvicorn.Server,
        listener: socket.socket,
        max_connections: int,
        certificates: Certificates | None,
    ) -> None:
        self._server, self._listener = server, listener
        self._max_connections, self._certificates = max_connections, certificates
        self._loop = asyncio.get_running_loop()
        self._regular: dict[_Protocol, asyncio.Task[None]] = {}
        self._spare: dict[_Protocol, asyncio.Task[None]] = {}
        self._was_full = False
        listener.setblocking(False)
        listener.listen(_BACKLOG)
        self._accepting = asyncio.create_task(self._accept())

    async def stop(self) -> None:
        """Connections that are past their handshake are left to uvicorn."""
        tasks = [self._accepting, *self._regular.values(), *self._spare.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._listener.close()

    async def _accept(self) -> None:
        while True:
            try:
                link, _ = await self._loop.sock_accept(self._listener)
            except ConnectionError:  # The caller has left already.
                continue
            except OSError as error:
                self._warn_once(f"cannot accept an HTTP connection: {error}")
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                self._admit(link)

    def _admit(self, link: socket.socket) -> None:
        protocol = _Protocol(self._server.config, self._server.server_state, {})
        protocol.is_spare = len(self._regular) >= self._max_connections
        held = self._spare if protocol.is_spare else self._regular
        if protocol.is_spare:
            self._warn_once("the HTTP port has as many connections as --max-connections allows")
            if len(held) >= SPARE_CONNECTIONS:
                oldest = next(iter(held))
                held.pop(oldest).cancel()
                if oldest.transport is not None:
                    oldest.transport.abort()
        elif len(held) <= self._max_connections // 2:
            self._was_full = False

        def forget() -> None:
            held.pop(protocol, None)
            protocol.on_lost = lambda: None  # A cycle would keep its buffers until a collection.

        def forget_unless_made(_task: object) -> None:
            if protocol.transport is None:
                forget()

        protocol.on_lost = forget
        held[protocol] = task = asyncio.create_task(self._shake_hands(link, protocol))
        task.add_done_callback(forget_unless_made)

    async def _shake_hands(self, link: socket.socket, protocol: _Protocol) -> None:
        context = None if self._certificates is None else self._certificates.context
        with suppress(OSError):  # The caller sees why.
            await self._loop.connect_accepted_socket(
                lambda: protocol,
                link,
                ssl=context,
                ssl_handshake_timeout=None if context is None else _FIRST_REQUEST_SECONDS,
            )

    def _warn_once(self, message: str) -> None:
        if not self._was_full:
            self._was_full = True
            log.warning("%s", message)
