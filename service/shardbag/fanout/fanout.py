"""A lookup across shards: split, send to all at once, merge."""

import asyncio
import time
from collections.abc import Callable
from itertools import groupby
from typing import Any, TypeVar

import numpy as np

from shardbag.base.errors import DeadlineExceeded, NotFound, Unavailable
from shardbag.cluster.cluster import Cluster
from shardbag.cluster.served_version import ServedVersion
from shardbag.fanout.hedged_call import HedgedCall, RetryBudget
from shardbag.messages.pools import decode_blocks, encode_pool_request
from shardbag.request.pooled import Pooled
from shardbag.request.request import Limits, Request
from shardbag.routing.merge import Block, merge, outputs_touched
from shardbag.routing.prepare import Prepared, prepare
from shardbag.routing.route import Route
from shardbag.routing.split import Work, split
from shardbag.transport.connection import Outgoing
from shardbag.v1.stream_pb2 import METHOD_POOL

T = TypeVar("T")

# Splitting or merging more than this would hold up the event loop for milliseconds.
_THREAD_FROM_BYTES = 8 * 2**20


class Observer:
    """Hears how lookups go. The router turns this into metrics."""

    def shard_answered(self, slot: int, seconds: float) -> None: ...
    def retried(self, reason: str) -> None: ...
    def skipped(self, feature: str, table: str, count: int) -> None: ...
    def merged(self, request: Request, split: float, shards: float, merge: float) -> None: ...


class _SlotLost(Exception):
    def __init__(self, slot: int, why: Unavailable) -> None:
        self.slot, self.why = slot, why


class _SlotsBehind(Exception):
    """The replicas that had this version are gone, but others are about to have it."""

    def __init__(self, slots: set[int]) -> None:
        self.slots = slots


class Fanout:
    def __init__(self, cluster: Cluster, limits: Limits, observer: Observer | None = None) -> None:
        self._cluster, self.limits = cluster, limits
        self._observer = observer or Observer()
        self._budget = RetryBudget(self._observer.retried)

    def reply_bytes(self, request: Request) -> int:
        """The size of the answer. Refuses a request that is past a limit or has wrong keys."""
        self.limits.check_sizes(request.largest_batch, request.num_keys, request.num_ids)
        if not request.parts:
            return 0
        route = self._cluster.version_for(request.options).route(request.signature())
        self.limits.check_reply_bytes(size := route.reply_bytes(request))
        return size

    async def lookup(self, request: Request, deadline: float) -> Pooled:
        self.limits.check_sizes(request.largest_batch, request.num_keys, request.num_ids)
        if not request.parts and self._cluster.current is None:
            return _dense_before_any_model(request)
        lost: dict[int, Unavailable] = {}
        view = self._cluster.version_for(request.options)
        is_patient = True
        while True:
            try:
                return await self._attempt(view, lost, request, deadline, is_patient)
            except _SlotLost as loss:
                lost[loss.slot] = loss.why
            except _SlotsBehind as behind:
                await self._cluster.wait_for_slots(view, behind.slots)
                lost, is_patient = {}, False
            # Another shard may hold a copy of the tables, or another plan may have taken over.
            # The whole lookup starts again, so that its answer comes from a single version.
            if (newer := self._cluster.version_for(request.options)) is not view:
                view, lost = newer, {}

    async def _attempt(
        self,
        view: ServedVersion,
        lost: dict[int, Unavailable],
        request: Request,
        deadline: float,
        is_patient: bool,
    ) -> Pooled:
        started = time.monotonic()
        if started >= deadline:
            raise DeadlineExceeded("the deadline passed before the lookup began")
        live = view.live.difference(lost) if lost else view.live
        route = view.next_route(request.signature(), live)
        self.limits.check_reply_bytes(reply_bytes := route.reply_bytes(request))
        is_large = reply_bytes + 8 * request.num_ids > _THREAD_FROM_BYTES

        if is_large:
            prepared, work = await _off_the_loop(_prepare_and_split, route, request)
        else:
            prepared, work = _prepare_and_split(route, request)
        missing: list[str] = []
        if len(live) < len(view.slots):
            needed = {item.kernel_call.shard for item in work} - live
            if is_patient and needed and needed <= self._cluster.slots_catching_up(view):
                raise _SlotsBehind(needed)
            missing = self._missing(view, route, request, work, live, lost)
            work = [item for item in work if item.kernel_call.shard in live]
        sent = time.monotonic()
        blocks = await self._gather(view, work, request, deadline)
        gathered = time.monotonic()
        arguments = route, prepared, blocks, view.model.version, missing
        pooled = await _off_the_loop(merge, *arguments) if is_large else merge(*arguments)
        pooled._version_uid = view.model.version_uid

        self._observer.merged(request, sent - started, gathered - sent, time.monotonic() - gathered)
        for output, count in prepared.skipped:
            self._observer.skipped(output.feature, output.table.name, count)
        return pooled

    def _missing(
        self,
        view: ServedVersion,
        route: Route,
        request: Request,
        work: list[Work],
        live: frozenset[int],
        lost: dict[int, Unavailable],
    ) -> list[str]:
        """The outputs that need a lost shard. Unless the caller allows that, it is an error."""
        stranded = [item for item in work if item.kernel_call.shard not in live]
        if stranded and not request.options.allow_partial:
            slot = stranded[0].kernel_call.shard
            cause = f" ({lost[slot]})" if slot in lost else ""
            needed = f"output {outputs_touched(stranded[0])[0]!r} needs it"
            raise Unavailable(f"{self._cluster.describe_loss(view, slot)}{cause}, and {needed}")
        affected = {name for item in stranded for name in outputs_touched(item)}
        return [output.name for output in route.outputs if output.name in affected]

    async def _gather(
        self, view: ServedVersion, work: list[Work], request: Request, deadline: float
    ) -> list[Block]:
        calls = []
        try:
            for slot, group in groupby(work, lambda item: item.kernel_call.shard):
                items = list(group)
                message = encode_pool_request(view.model, slot, items)
                call = Outgoing(METHOD_POOL, message, deadline, request.request_ids)
                calls.append((slot, items, HedgedCall(view.slots[slot].copy, call, self._budget)))
            blocks = []
            for slot, items, exchange in calls:
                try:
                    received = await exchange.answer
                except Unavailable as error:
                    raise _SlotLost(slot, error) from None
                self._observer.shard_answered(slot, exchange.seconds)
                blocks += decode_blocks(items, received.data)
            return blocks
        finally:
            for _, _, exchange in calls:
                exchange.cancel()


async def _off_the_loop(work: Callable[..., T], *arguments: Any) -> T:
    try:
        running = asyncio.get_running_loop().run_in_executor(None, work, *arguments)
    except RuntimeError:  # Thread pools take no work once the main thread has ended.
        return work(*arguments)
    return await running


def _prepare_and_split(route: Route, request: Request) -> tuple[Prepared, list[Work]]:
    prepared = prepare(route, request)
    return prepared, split(route, prepared)


def _dense_before_any_model(request: Request) -> Pooled:
    if request.options.version is not None:
        raise NotFound(f"version {request.options.version} is not held; no version is yet")
    dtype = np.float16 if request.options.dtype == "fp16" else np.float32
    return Pooled([], [], np.empty((request.batch_size, 0), dtype), 0, [], {})
