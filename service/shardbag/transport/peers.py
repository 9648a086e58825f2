"""Keeps one connection open to every address that some names resolve to."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from shardbag.base.errors import Error, Unavailable
from shardbag.transport import addresses, dialler
from shardbag.transport.addresses import Address
from shardbag.transport.backoff import Backoff
from shardbag.transport.channels import SHARD_STREAM
from shardbag.transport.connection import Connection, MakeStream
from shardbag.transport.dialler import Dialler
from shardbag.transport.security import Security
from shardbag.transport.streams import grpcio
from shardbag.transport.streams.builtin import BuiltinStream
from shardbag.transport.streams.interface import Transport, as_transport

# Between DNS queries at first, after a loss, and for as long as a name has no connection.
_RESOLVE_SECONDS = 0.8
# How long calls wait for the DNS answer that a loss has asked for.
_DNS_WAIT_SECONDS = 1.0
# For this long after a refusal, calls get it without another dial.
_REFUSAL_SECONDS = 1.0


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
    until: float
    """It fails calls that began to wait before this, on the clock of `time.monotonic`."""


class Peers:
    """The connections to a set of servers, with a `Dialler` for each address.

    It resolves each target's name again and again, and at once when a connection is in trouble.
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
        self.policy = dialler.SHARDS if path == SHARD_STREAM else dialler.ROUTERS
        self._uses_grpcio = as_transport(transport) == "grpcio"
        if self._uses_grpcio:
            grpcio.prepare()
        self.problems: dict[Address, Problem] = {}
        """Why each address, or each name that does not resolve, has no connection."""
        self._open: list[Connection] = []
        self._resolved: dict[Target, list[Address]] = {}
        self._watchers: dict[Target, asyncio.Task[None]] = {}
        self._troubles: dict[Target, asyncio.Event] = {}
        self._doubted_until: dict[Target, float] = {}
        self._diallers: dict[Address, Dialler] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()

    def set_targets(self, targets: Iterable[Target]) -> None:
        """A connection outlives its name, so that a DNS outage cannot cut off a healthy peer."""
        self._resolved = {target: self._resolved.get(target, []) for target in targets}
        for target in self._watchers.keys() - self._resolved.keys():
            self._watchers.pop(target).cancel()
            del self._troubles[target]
            self._doubted_until.pop(target, None)
            self.problems.pop(target.name, None)
        for target in self._resolved.keys() - self._watchers.keys():
            self._troubles[target] = asyncio.Event()
            self._watchers[target] = self._spawn(self._watch_name(target))

    def usable(self) -> list[Connection]:
        return [connection for connection in self._open if connection.ended is None]

    async def wait_for_any(self) -> None:
        """Wait for a connection, or raise once every address has been tried afresh."""
        since = time.monotonic()
        while not self.usable():
            awaited = {
                *self._diallers,
                *(t.name for t, found in self._resolved.items() if not found),
            }
            errors = []
            for address in sorted(awaited):
                if (problem := self.problems.get(address)) and problem.until > since:
                    errors.append(problem.error)
                elif address in self._diallers:
                    self._diallers[address].hurry()
            doubt_seconds = max(self._doubted_until.values(), default=0) - time.monotonic()
            if errors and len(errors) == len(awaited) and doubt_seconds <= 0:
                kinds = {type(error) for error in errors}
                kind = kinds.pop() if len(kinds) == 1 else Unavailable
                raise kind("; ".join(map(str, errors)))
            self._changed.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(doubt_seconds if doubt_seconds > 0 else None):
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

    def _note(self, address: Address, error: Error, until: float) -> None:
        self.problems[address] = Problem(error, until)
        self._changed.set()

    async def _watch_name(self, target: Target) -> None:
        # A proxy is given the name itself, which perhaps only it can resolve.
        if target.name.ip is not None or self._is_proxied(target.name):
            self._found(target, [target.name])
            return
        backoff, trouble = Backoff(_RESOLVE_SECONDS), self._troubles[target]
        while True:
            trouble.clear()
            try:
                self._found(target, await addresses.resolve(target.name))
            except Error as error:
                self._note(target.name, error, time.monotonic())
            if not trouble.is_set():
                self._doubted_until.pop(target, None)
                self._changed.set()
            pause = backoff.take(self.policy.resolve_seconds)
            if not any(each.address in self._resolved[target] for each in self.usable()):
                backoff.reset()
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await trouble.wait()
                backoff.reset()

    def _is_proxied(self, name: Address) -> bool:
        return self._uses_grpcio and grpcio.is_proxied(name.host)

    def _found(self, target: Target, found: list[Address]) -> None:
        self._resolved[target] = found
        if target.name not in found:
            self.problems.pop(target.name, None)
        for address in found:
            if address not in self._diallers:
                self._diallers[address] = Dialler(_Peer(self, address, target), self.policy)
                self._spawn(self._keep_connected(address))

    async def _keep_connected(self, address: Address) -> None:
        await self._diallers[address].run()
        del self._diallers[address]
        self.problems.pop(address, None)
        self._changed.set()


class _Peer:
    """One address of a `Peers`, as its dialler's `Owner`."""

    def __init__(self, peers: Peers, address: Address, target: Target) -> None:
        self._peers, self._address, self._target = peers, address, target
        self._make_stream: MakeStream = BuiltinStream
        if peers._uses_grpcio:
            # If `no_proxy` lists a name, grpcio cannot know that it covers the name's addresses.
            is_proxied = address == target.name and peers._is_proxied(address)
            self._make_stream = partial(grpcio.GrpcioStream, may_use_proxy=is_proxied)

    def is_wanted(self) -> bool:
        return any(self._address in found for found in self._peers._resolved.values())

    def connect(self, on_change: Callable[[Connection], None], is_slow: bool) -> Connection:
        peers, name = self._peers, self._target.server_name
        connection = Connection(
            self._address, name, peers._path, peers._security, on_change, self._make_stream, is_slow
        )
        peers._spawn(connection.run())
        return connection

    def opened(self, connection: Connection) -> None:
        peers = self._peers
        peers._open = [*peers.usable(), connection]
        peers.problems.pop(self._address, None)
        peers._changed.set()
        if peers._on_open is not None:
            peers._spawn(peers._on_open(connection))

    def troubled(self) -> None:
        peers, target = self._peers, self._target
        peers._open = peers.usable()
        if target in peers._watchers and not peers._watchers[target].done():
            peers._doubted_until[target] = time.monotonic() + _DNS_WAIT_SECONDS
            peers._troubles[target].set()

    def failed(self, error: Error, is_refusal: bool, is_final: bool) -> None:
        until = time.monotonic() + _REFUSAL_SECONDS * is_refusal
        self._peers._note(self._address, error, until if is_final else 0.0)
