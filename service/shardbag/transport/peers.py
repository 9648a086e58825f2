"""Keeps one connection open to every address that some names resolve to."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterable
from functools import partial
from typing import Any, NamedTuple

from shardbag.base.errors import Error, Unavailable
from shardbag.transport import addresses
from shardbag.transport.addresses import Address
from shardbag.transport.connection import Connection, MakeStream
from shardbag.transport.security import Security
from shardbag.transport.streams import grpcio
from shardbag.transport.streams.builtin import BuiltinStream
from shardbag.transport.streams.interface import Transport, as_transport

RESOLVE_SECONDS = 1.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.025, 0.25


class Target(NamedTuple):
    """A HOST:PORT to stay connected to. Its host may be a DNS name for several servers."""

    name: Address
    server_name: str
    """The name that its TLS certificate must carry."""


def targets_of(texts: Iterable[str], security: Security) -> list[Target]:
    """Addresses as users write them, which may be several with commas between."""
    names = [Address.parse(part) for text in texts for part in str(text).split(",")]
    if not names:
        raise Error("at least one HOST:PORT is needed")
    server_name = security.tls.server_name if security.tls else None
    return [Target(name, server_name or name.host) for name in names]


class Problem(NamedTuple):
    """The latest failure to resolve a name, or to connect or stay connected to an address."""

    error: Error
    at: float
    """On the clock of `time.monotonic`."""


class Peers:
    """The connections to a set of servers: one that takes calls for each address, at most.

    It resolves each target's name every second, and redials an address whose connection ends.
    `on_open` runs as a task for each connection that the server has greeted, until it returns
    or the peers are closed. `path` is that of the gRPC method that the streams call.
    """

    def __init__(
        self,
        path: str,
        security: Security,
        on_open: Callable[[Connection], Coroutine[Any, Any, None]] | None = None,
        transport: Transport = "builtin",
    ) -> None:
        self._path, self._security, self._on_open = path, security, on_open
        self._uses_grpcio = as_transport(transport) == "grpcio"
        if self._uses_grpcio:
            grpcio.prepare()
        self.problems: dict[Address, Problem] = {}
        """Why each address, or each name that does not resolve, has no connection."""
        self._open: dict[Address, Connection] = {}
        self._resolved: dict[Target, list[Address]] = {}
        self._watchers: dict[Target, asyncio.Task[None]] = {}
        self._dialling: set[Address] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()

    def set_targets(self, targets: Iterable[Target]) -> None:
        """A connection outlives its name, so that a DNS outage cannot cut off a healthy peer."""
        self._resolved = {target: self._resolved.get(target, []) for target in targets}
        for target in self._watchers.keys() - self._resolved.keys():
            self._watchers.pop(target).cancel()
            self.problems.pop(target.name, None)
        for target in self._resolved.keys() - self._watchers.keys():
            self._watchers[target] = self._spawn(self._watch_name(target))

    def usable(self) -> list[Connection]:
        return [connection for connection in self._open.values() if connection.ended is None]

    async def wait_for_any(self) -> None:
        """Wait for a connection, or raise once every address has been tried afresh."""
        since = time.monotonic()
        while not self.usable():
            awaited = self._dialling | {t.name for t, found in self._resolved.items() if not found}
            problems = [self.problems.get(address) for address in sorted(awaited)]
            errors = [problem.error for problem in problems if problem and problem.at > since]
            if errors and len(errors) == len(awaited):
                kinds = {type(error) for error in errors}
                kind = kinds.pop() if len(kinds) == 1 else Unavailable
                raise kind("; ".join(map(str, errors)))
            self._changed.clear()
            await self._changed.wait()

    async def close(self) -> None:
        self.set_targets([])
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _note(self, address: Address, error: Error) -> None:
        self.problems[address] = Problem(error, time.monotonic())
        self._changed.set()

    async def _watch_name(self, target: Target) -> None:
        while True:
            # A proxy is given the name itself, which perhaps only it can resolve.
            is_proxied = self._uses_grpcio and grpcio.is_proxied(target.name.host)
            try:
                found = [target.name] if is_proxied else await addresses.resolve(target.name)
            except Error as error:
                self._note(target.name, error)
            else:
                self._resolved[target] = found
                if target.name not in found:
                    self.problems.pop(target.name, None)
                for address in set(found) - self._dialling:
                    self._dialling.add(address)
                    self._spawn(self._keep_connected(address, target))
            await asyncio.sleep(RESOLVE_SECONDS)

    async def _keep_connected(self, address: Address, target: Target) -> None:
        make_stream: MakeStream = BuiltinStream
        if self._uses_grpcio:
            # If `no_proxy` lists a name, grpcio cannot know that it covers the name's addresses.
            is_proxied = address == target.name and grpcio.is_proxied(address.host)
            make_stream = partial(grpcio.GrpcioStream, may_use_proxy=is_proxied)
        pause = _FIRST_PAUSE_SECONDS
        while any(address in found for found in self._resolved.values()):
            connection = Connection(
                address, target.server_name, self._path, self._security, self._opened, make_stream
            )
            # A draining connection finishes its calls while its successor is dialled.
            self._spawn(connection.run())
            await connection.has_ended.wait()
            assert connection.ended is not None
            self._note(address, connection.ended)
            if self._open.pop(address, None):
                pause = _FIRST_PAUSE_SECONDS
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        self._dialling.discard(address)
        self.problems.pop(address, None)
        self._changed.set()

    def _opened(self, connection: Connection) -> None:
        self._open[connection.address] = connection
        self.problems.pop(connection.address, None)
        self._changed.set()
        if self._on_open is not None:
            self._spawn(self._on_open(connection))
