"""`LocalTables`: uses copies of small tables in lookups, and keeps them fresh."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from shardbag.base.context import CallContext
from shardbag.base.errors import Error
from shardbag.fanout.threads import off_the_loop
from shardbag.local.cache import TableCache
from shardbag.local.finish import finish
from shardbag.local.keys import FoundRows, KeyFinder
from shardbag.local.source import RowSource
from shardbag.request.pooled import Pooled
from shardbag.request.request import Request, Signature

log = logging.getLogger(__name__)

R = TypeVar("R", bound=Request)

# A script that makes a lookup or two, or that ends at once, fetches nothing.
_CALLS_BEFORE_FETCHING = 3
_FIRST_PAUSE_SECONDS = 0.1
# The pause after a refresh grows with its bytes, which bounds the share of time spent fetching.
_PAUSE_SECONDS, _PAUSE_SECONDS_PER_BYTE = 0.05, 1 / 2**25
_PAUSE_AFTER_FAILURE_SECONDS = 1.0
# With no new version and no new keys, the choice of tables is made again this often.
_RECONSIDER_SECONDS = 10.0
# Finding more keys than this would hold up the event loop for milliseconds.
_THREAD_FROM_IDS = 2**18


class LocalTables(Generic[R]):
    """Stands in front of `send`, which is told which copies are held, and leaves those out.

    A copy is used only if the answering version has its content id, so it is never stale. Copies
    follow the answers in the background, and lookups never wait for them. `max_bytes` bounds
    them: 0 turns them off, and None is the default. Every answer is finished here, copies or not.
    """

    def __init__(
        self,
        send: Callable[[R, CallContext, bytes | None], Awaitable[Pooled]],
        source: RowSource,
        max_bytes: int | None,
    ) -> None:
        self._send, self._is_on = send, max_bytes != 0
        self.cache = TableCache(source, max_bytes)
        self._calls = 0
        self._refreshing: asyncio.Task[None] | None = None
        self._refresh_at = 0.0

    def close(self) -> None:
        self._is_on = False
        if self._refreshing is not None:
            self._refreshing.cancel()
        self.cache.clear()

    async def lookup(self, request: R, context: CallContext) -> Pooled:
        options = request.options
        if options.copies is not None or not self._is_on or not request.num_bags:
            pooled = await self._send(request, context, options.copies)
            await finish(pooled, request, context)
            return pooled

        signature, copies = request.signature(), self.cache.copies_for(options[:3])
        # With nothing to offer, say nothing: a router may then use its own. But while ours are on
        # their way, it should not fetch the same rows again.
        nothing = b"" if self.cache.is_fetching else None
        offer = (copies and copies.offer(signature.keys)) or nothing
        found = None
        if offer and copies and copies.has_keys:
            found = await _find_keys(copies.key_finder(signature), request)
            offer = offer if found else b""
        pooled = await self._send(request, context, offer)
        used = pooled._copies_used
        route = copies.route(signature, used) if copies and used else None
        await finish(pooled, request, context, route, found)
        if pooled._version_uid and self._is_on:  # An older router sends no uid, and has no rows.
            self._record(signature, request, pooled)
        return pooled

    def _record(self, signature: Signature, request: Request, answer: Pooled) -> None:
        if self.cache.answered(signature, request, answer):
            self._refresh_at = 0.0
        self._calls += 1
        is_due = self._calls >= _CALLS_BEFORE_FETCHING and time.monotonic() >= self._refresh_at
        if is_due and self._refreshing is None:
            self._refreshing = asyncio.create_task(self._refresh_and_pause())

    async def _refresh_and_pause(self) -> None:
        try:
            if not self.cache.fetched_bytes:
                await asyncio.sleep(_FIRST_PAUSE_SECONDS)
            self._refresh_at = time.monotonic() + _RECONSIDER_SECONDS
            pause, before = _PAUSE_SECONDS, self.cache.fetched_bytes
            try:
                await self.cache.refresh()
            except (Error, MemoryError, TimeoutError) as error:
                log.debug("cannot fetch some local tables, so the shards pool them: %r", error)
                self._refresh_at, pause = 0.0, _PAUSE_AFTER_FAILURE_SECONDS
            fetched = self.cache.fetched_bytes - before
            await asyncio.sleep(pause + fetched * _PAUSE_SECONDS_PER_BYTE)
        finally:
            self._refreshing = None


async def _find_keys(finder: KeyFinder, request: Request) -> FoundRows | None:
    is_large = request.num_ids > _THREAD_FROM_IDS
    found = await off_the_loop(finder.find, request) if is_large else finder.find(request)
    unknown = found.unknown if found else {}
    request.unknown_in_copies = {name: int(in_bags.sum()) for name, in_bags in unknown.items()}
    return found
