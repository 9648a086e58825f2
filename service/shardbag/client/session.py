"""What a client holds once it has connected, and what becomes of that in a forked child."""

import asyncio
import os
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from shardbag.base.context import CallContext
from shardbag.base.errors import DeadlineExceeded, Error, InvalidRequest, NotFound
from shardbag.client.direct import Direct
from shardbag.client.routed import Routers
from shardbag.client.throttle import Throttle
from shardbag.fanout.batcher import Batcher
from shardbag.local.tables import LocalTables
from shardbag.request.combine import combine
from shardbag.request.pooled import Pooled
from shardbag.request.request import Request
from shardbag.request.variable import expand
from shardbag.routing.padding import FEWEST_KEYS, RouteBudget
from shardbag.transport.peers import Target
from shardbag.transport.security import Security
from shardbag.transport.streams.forks import keep_forever
from shardbag.transport.streams.interface import Transport

_sessions: weakref.WeakSet["Session"] = weakref.WeakSet()


class Session:
    """A client's connections and queues. They work on one event loop, in one process."""

    def __init__(
        self,
        targets: list[Target],
        security: Security,
        transport: Transport,
        is_direct: bool,
        new_throttle: Callable[[], Throttle],
        local_bytes: int | None,
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self.routers = Routers(targets, security, transport)
        self._direct = Direct(self.routers, security, transport) if is_direct else None
        source = self.routers if self._direct is None else self._direct.source
        self.local = LocalTables[Request](
            (self._direct or self.routers).lookup, source, local_bytes
        )
        self._batcher = Batcher(self.local.lookup, combine)
        # One for each model, so that a backlog for one refuses no lookup of another.
        self._throttles: dict[str | None, Throttle] = defaultdict(new_throttle)
        self._route_budget = RouteBudget()
        self._lines: dict[tuple[str | None, int], str] = {}
        self._is_inherited = False
        self._closing: asyncio.Task[None] | None = None
        _sessions.add(self)

    @property
    def is_alive(self) -> bool:
        return not (self._is_inherited or self.loop.is_closed())

    async def lookup(self, request: Request, context: CallContext) -> Pooled:
        if request.num_keys >= FEWEST_KEYS and not self._route_budget.allows(request):
            request.options = request.options._replace(copies=b"")  # Copies need routes too.
        throttle, size = self._throttles[request.options.model], 8 * request.num_ids
        started = throttle.enter(size)
        try:
            pooled = await self._batcher.lookup(request, context)
        except DeadlineExceeded:
            throttle.expired(started, context.seconds)
            raise
        except InvalidRequest as error:
            if request.id_kinds is not None:
                request.id_kinds.name_string(error)
            raise
        finally:
            throttle.leave(size)
        throttle.answered(started)
        if request.options.base is not None and pooled._line_uid:
            self._check_line(request.options.model, request.options.base, pooled._line_uid)
        if request.inverse is not None:
            expand(pooled, request.inverse, request.batch_size)
        return pooled

    def _check_line(self, model: str | None, base: int, line_uid: str) -> None:
        if self._lines.setdefault((model, base), line_uid) != line_uid:
            raise NotFound(
                f"version {base} was deleted while in use, and another has taken its number; make "
                "a new client, with the dense layers that fit it"
            )

    async def close(self) -> None:
        """Waits only on the session's own loop. Closing goes on if the wait is cancelled."""
        if self.is_alive and self.loop is asyncio.get_running_loop():
            await asyncio.shield(self._start_closing())
        else:
            self.close_soon()

    def close_soon(self) -> None:
        """From any thread, without waiting."""
        if self.is_alive:
            with suppress(RuntimeError):  # The loop has closed meanwhile.
                self.loop.call_soon_threadsafe(self._start_closing)

    def _start_closing(self) -> asyncio.Task[None]:
        if self._closing is None:
            self._batcher.close(Error("the client was closed"))
            self.local.close()
            self._closing = self.loop.create_task(self._close_connections())
        return self._closing

    async def _close_connections(self) -> None:
        try:
            if self._direct is not None:
                await self._direct.close()
        finally:
            await self.routers.close()


def _leave_sessions_to_parent() -> None:
    for session in list(_sessions):
        session._is_inherited = True
        keep_forever(session)
    _sessions.clear()


os.register_at_fork(after_in_child=_leave_sessions_to_parent)
