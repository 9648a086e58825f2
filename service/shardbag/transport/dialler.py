"""When to dial one address: after a loss, a GOAWAY or a stall, and to renew a connection."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, Protocol

from shardbag.base.errors import Error
from shardbag.transport.backoff import Backoff, jittered
from shardbag.transport.connection import Connection

_FIRST_PAUSE_SECONDS = 0.01
# The longest pause while a call waits for a connection.
_HURRIED_SECONDS = 0.25
# A balancer may pick a frozen server again, so a dial that is not greeted soon is joined by others.
_LEAST_PATIENCE_SECONDS, _MOST_DIALS = 0.1, 10
# It may also pick a dead one, so the first dials after a loss do not fail the calls that wait.
_DIALS_AFTER_LOSS = 3
# A connection that is greeted and then falls silent this soon may be on a slow link.
_YOUNG_SECONDS = 10.0
# A proxy may answer each connection with a GOAWAY at once.
_LEAST_AGE_SECONDS = 0.2


class Policy(NamedTuple):
    """How eagerly one kind of server is dialled. Each time is a mean, and gets jitter."""

    unreachable_seconds: float
    """The longest pause between dials that nothing answers."""
    refused_seconds: float
    """The same, for a server that answers and refuses."""
    resolve_seconds: float
    """The longest pause between DNS queries for a name that has a connection."""
    is_balanced: bool = False
    """Whether another connection to the same address may reach another server."""
    renew_seconds: float = math.inf


# A shard that is told to stop serves on for 1.5 s, in which its restarted twin must be found.
SHARDS = Policy(unreachable_seconds=0.8, refused_seconds=1.5, resolve_seconds=0.8)
ROUTERS = Policy(1.5, refused_seconds=10, resolve_seconds=30, is_balanced=True, renew_seconds=120)


class Owner(Protocol):
    """Makes a `Dialler`'s connections, and hears what becomes of them."""

    def is_wanted(self) -> bool: ...
    def connect(self, on_change: Callable[[Connection], None], is_slow: bool) -> Connection: ...
    def opened(self, connection: Connection) -> None: ...
    def troubled(self) -> None:
        """The connection in use has ended, stalled or been told to go away."""

    def failed(self, error: Error, is_refusal: bool, is_final: bool) -> None:
        """Why there is no connection. If it `is_final`, calls need wait no longer."""


class Dialler:
    """Keeps a connection open to one address. A connection serves until its successor is open."""

    def __init__(self, owner: Owner, policy: Policy) -> None:
        self._owner, self._policy = owner, policy
        self.current: Connection | None = None
        self._changed = asyncio.Event()
        self._backoff = Backoff(_FIRST_PAUSE_SECONDS)
        self._is_hurried = self._is_slow = False
        self._spare_dials = 0
        self._hello_seconds = _LEAST_PATIENCE_SECONDS
        self._opened_at = 0.0

    def hurry(self) -> None:
        """A call is waiting for a connection."""
        if not self._is_hurried:
            self._is_hurried = True
            self._changed.set()

    async def run(self) -> None:
        """Returns once the address is no longer wanted, and its connection has ended."""
        while self.current is not None or self._owner.is_wanted():
            longest = self._policy.unreachable_seconds
            if self._owner.is_wanted():
                was_needed = self._needs_successor()
                connection = await self._dial()
                self._is_hurried = False
                if was_needed and not self._needs_successor():  # The server was only busy.
                    self._is_slow = False
                    connection.retire()
                elif connection.ended is None:
                    self._adopt(connection)
                else:
                    self._note_failure(connection.ended, connection.was_refused)
                    longest = self._policy.refused_seconds if connection.was_refused else longest
            await self._wait(self._needs_successor, jittered(self._policy.renew_seconds))
            await self._pause(self._backoff.take(longest))

    def _needs_successor(self) -> bool:
        if (current := self.current) is None or current.is_going_away:
            return True
        return self._policy.is_balanced and current.is_stalled and current.is_worth_replacing

    async def _dial(self) -> Connection:
        """The first connection to be greeted, or else one that has ended."""
        first = self._owner.connect(self._connection_changed, self._is_slow)
        dials = {first: time.monotonic()}

        def outcome() -> Connection | None:
            greeted = (each for each in dials if each.is_greeted and each.ended is None)
            return next(greeted, None if first.ended is None else first)

        patience = max(_LEAST_PATIENCE_SECONDS, 2 * self._hello_seconds)
        for _ in range(_MOST_DIALS - 1 if self._policy.is_balanced else 0):
            if await self._wait(outcome, patience):
                break
            if len(dials) > 1:  # A server that is only busy gets no more than two at once.
                dials.popitem()[0].retire()
            dials[self._owner.connect(self._connection_changed, self._is_slow)] = time.monotonic()
        await self._wait(outcome)
        winner = outcome() or first
        if winner.ended is None:
            # A server that was frozen for a while says nothing about the link.
            self._hello_seconds = min(time.monotonic() - dials[winner], 2 * self._hello_seconds)
        for each in dials:
            if each is not winner:
                each.retire()
        return winner

    def _adopt(self, connection: Connection) -> None:
        previous, self.current = self.current, connection
        self._backoff.reset()
        self._opened_at, self._is_slow = time.monotonic(), False
        self._owner.opened(connection)
        # A shard's new connection is of no use until it has been polled, so its old one runs on.
        if previous is not None and self._policy.is_balanced:
            previous.retire()

    def _note_failure(self, error: Error, is_refusal: bool) -> None:
        self._spare_dials = max(self._spare_dials - 1, -1)
        if self.current is None:
            self._owner.failed(error, is_refusal, is_final=self._spare_dials < 0)

    def _connection_changed(self, connection: Connection) -> None:
        self._changed.set()
        if connection is not self.current:
            return
        is_young = time.monotonic() - self._opened_at < _YOUNG_SECONDS
        self._is_slow = connection.may_be_slow or (
            connection.is_stalled and is_young and self._policy.is_balanced
        )
        if connection.ended is not None:
            self.current = None
            self._spare_dials = _DIALS_AFTER_LOSS if self._policy.is_balanced else 0
            self._owner.failed(connection.ended, is_refusal=False, is_final=False)
        self._owner.troubled()

    async def _pause(self, seconds: float) -> None:
        started = time.monotonic()
        if self.current is not None:
            await self._wait(
                lambda: not self.current, self._opened_at + _LEAST_AGE_SECONDS - started
            )
        await self._wait(lambda: self._is_hurried, seconds)
        left = started + min(seconds, jittered(_HURRIED_SECONDS)) - time.monotonic()
        await asyncio.sleep(max(left, 0))

    async def _wait(self, condition: Callable[[], object], seconds: float = math.inf) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(None if seconds == math.inf else seconds):
                while not condition():
                    self._changed.clear()
                    await self._changed.wait()
        return bool(condition())
