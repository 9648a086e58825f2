"""A lookup across shards: split, send to all at once, merge."""

import time
from collections.abc import Collection
from functools import partial
from itertools import groupby

from shardbag.base.context import CallContext
from shardbag.base.errors import DeadlineExceeded, Unavailable
from shardbag.cluster.cluster import Cluster
from shardbag.fanout.admitted import AdmittedRequest
from shardbag.fanout.hedged_call import HedgedCall, RetryBudget, call_any
from shardbag.fanout.threads import off_the_loop
from shardbag.messages.pools import (
    decode_blocks,
    decode_not_found,
    encode_pool_request,
    encode_version_check,
)
from shardbag.request.pooled import Pooled
from shardbag.request.request import Limits, Request
from shardbag.routing.merge import ReplyBlock, merge, outputs_touched
from shardbag.routing.prepare import Prepared, prepare
from shardbag.routing.route import Route
from shardbag.routing.shortcuts import NO_SHORTCUTS, Shortcuts
from shardbag.routing.split import Work, split
from shardbag.routing.unknown_keys import NotFoundIn
from shardbag.transport.connection import Outgoing
from shardbag.v1.stream_pb2 import METHOD_POOL

# Splitting or merging more than this would hold up the event loop for milliseconds.
_THREAD_FROM_BYTES = 8 * 2**20
# For a smaller reply, handling several groups costs more than the copies and bytes that they save.
_BLOCKS_FROM_BYTES = 2**15


class Observer:
    """Hears how lookups go. The router turns this into metrics."""

    def shard_answered(self, slot: int, seconds: float) -> None: ...
    def retried(self, reason: str) -> None: ...
    def skipped(self, model: str, feature: str, table: str, count: int) -> None: ...
    def unknown(self, model: str, feature: str, table: str, count: int) -> None: ...
    def merged(self, request: AdmittedRequest, context: CallContext) -> None: ...


class _SlotLost(Exception):
    """No replica of this slot could answer. With no `why`, one could if it were asked for sums."""

    def __init__(self, slot: int, why: Unavailable | None) -> None:
        self.slot, self.why = slot, why


class _SlotsBehind(Exception):
    """The replicas that had this version are gone, but others are about to have it."""

    def __init__(self, slots: set[int]) -> None:
        self.slots = slots


class Fanout:
    """Answers a request from the shards, all from one version, or raises.

    The router and direct clients each have one.
    """

    def __init__(self, cluster: Cluster, limits: Limits, observer: Observer | None = None) -> None:
        self._cluster, self._catalog, self.limits = cluster, cluster.catalog, limits
        self._observer = observer or Observer()
        self._budget = RetryBudget(self._observer.retried)

    def admit(self, request: Request, lost: Collection[int] = ()) -> AdmittedRequest:
        """Route a request, around the `lost` slots. Refuses one past a limit or with wrong keys."""
        self.limits.check_sizes(request.largest_batch, request.num_keys, request.num_ids)
        served = self._catalog.model_for(request.options.model)
        version = served.version_for(request.options)
        live = version.live.difference(lost) if lost else version.live
        route = version.route(request.signature(), live)
        admitted = AdmittedRequest(request, served, version, live, route)
        self.limits.check_reply_bytes(admitted.reply_bytes)
        return admitted

    async def lookup(
        self, request: AdmittedRequest, context: CallContext, copies: bytes | None = None
    ) -> Pooled:
        """The answer may need assembling. It leaves out the `copies` that its version has."""
        lost: dict[int, Unavailable] = {}
        may_wait = True
        while True:
            try:
                if not self._catalog.are_several:
                    return await self._attempt(request, context, copies, lost, may_wait)
                window, size = request.served.window, request.reply_bytes + 8 * request.num_ids
                await window.enter(size)
                try:
                    return await self._attempt(request, context, copies, lost, may_wait)
                finally:
                    window.leave(size)
            except _SlotLost as loss:
                if loss.why is not None:
                    lost[loss.slot] = loss.why
            except _SlotsBehind as behind:
                await self._cluster.wait_for_slots(
                    request.served, request.options, request.version, behind.slots
                )
                lost, may_wait = {}, False
            # Another shard may hold a copy of the tables, or another plan may have taken over.
            # The whole lookup starts again, so that its answer comes from a single version.
            if request.served.version_for(request.options) is not request.version:
                lost = {}
            request = self.admit(request, lost)

    async def _attempt(
        self,
        request: AdmittedRequest,
        context: CallContext,
        copies: bytes | None,
        lost: dict[int, Unavailable],
        may_wait: bool,
    ) -> Pooled:
        started = time.monotonic()
        if started >= context.deadline:
            raise DeadlineExceeded("the deadline passed before the lookup began")
        version, live = request.version, request.live
        local_tables, copies_used = (
            version.match(copies) if copies and version.has_rows(live) else (frozenset(), b"")
        )
        route = self._route(request, local_tables)

        if 16 * request.num_ids > _THREAD_FROM_BYTES:
            prepared, work = await off_the_loop(_prepare_and_split, route, request)
        else:
            prepared, work = _prepare_and_split(route, request)
        missing: list[str] = []
        if len(live) < len(version.slots):
            needed = {item.kernel_call.shard for item in work} - live
            if may_wait and needed and needed <= request.served.slots_that_may_load(version):
                raise _SlotsBehind(needed)
            missing = self._missing(request, work, lost)
            work = [item for item in work if item.kernel_call.shard in live]
        sent = time.monotonic()
        blocks, not_found = await self._gather(request, context, work)
        if local_tables and not work:
            await self._check_version(request, context)
        gathered = time.monotonic()
        arguments = route, prepared, blocks, version.model.version, missing, not_found
        is_large = _has_much_to_merge(request, prepared, blocks)
        pooled = await off_the_loop(merge, *arguments) if is_large else merge(*arguments)
        pooled._version_uid, pooled._copies_used = version.model.version_uid, copies_used

        context.stage_seconds.update(
            split=sent - started, shards=gathered - sent, merge=time.monotonic() - gathered
        )
        self._observer.merged(request, context)
        for output, count in prepared.skipped:
            self._observer.skipped(version.model.name, output.feature, output.table.name, count)
        if not_found or request.unknown_in_copies:
            self._count_unknown(request, pooled, local_tables)
        return pooled

    def _count_unknown(
        self, request: AdmittedRequest, pooled: Pooled, local_tables: frozenset[str]
    ) -> None:
        from_shards, from_copies = pooled.unknown, request.unknown_in_copies or {}
        for name, (_, feature, table, *_) in request.route.keyed_outputs.items():
            count = (from_copies if table.name in local_tables else from_shards).get(name, 0)
            # A caller's own count cannot be checked, but it cannot be more than its ids.
            count = min(count, request.num_ids)
            self._observer.unknown(request.version.model.name, feature, table.name, count)

    def _route(self, request: AdmittedRequest, local_tables: frozenset[str]) -> Route:
        """The request's route, with the shortcuts that pay for it."""
        version, route = request.version, request.route
        in_blocks = request.reply_bytes >= _BLOCKS_FROM_BYTES * request.members
        one_id_keys = route.one_id_keys(request) if in_blocks and version.serves_rows else None
        stacks_sequences = route.has_many_short_sequences(request)
        shortcuts = Shortcuts(local_tables, in_blocks, one_id_keys, stacks_sequences)
        if shortcuts != NO_SHORTCUTS:
            route = route.variant(shortcuts)
        if route.takes_turns and route.kernel_calls:
            # Turns are taken by batches, so not when a request is admitted.
            route = version.next_route(request.signature(), request.live)
            return route if shortcuts == NO_SHORTCUTS else route.variant(shortcuts)
        return route

    async def _check_version(self, request: AdmittedRequest, context: CallContext) -> None:
        """Copies alone never answer a lookup: some shard must confirm that it has the version."""
        version = request.version
        slot = version.next_slot(request.live)
        call = Outgoing(METHOD_POOL, encode_version_check(version.model, slot), context)
        try:
            await call_any(version.slots[slot].copy, call, self._budget)
        except Unavailable as error:
            raise _SlotLost(slot, error) from None

    def _missing(
        self, request: AdmittedRequest, work: list[Work], lost: dict[int, Unavailable]
    ) -> list[str]:
        """The outputs that need a lost shard. Unless the caller allows that, it is an error."""
        stranded = [item for item in work if item.kernel_call.shard not in request.live]
        if stranded and not request.options.allow_partial:
            slot = stranded[0].kernel_call.shard
            loss = request.served.describe_loss(request.version, slot)
            cause = f" ({lost[slot]})" if slot in lost else ""
            output = outputs_touched(stranded[0])[0]
            raise Unavailable(f"{loss}{cause}, and output {output!r} needs it")
        affected = {name for item in stranded for name in outputs_touched(item)}
        return [output.name for output in request.route.outputs if output.name in affected]

    async def _gather(
        self, request: AdmittedRequest, context: CallContext, work: list[Work]
    ) -> tuple[list[ReplyBlock], list[NotFoundIn]]:
        """Send each slot its work, all at once, and wait for every reply."""
        version, calls = request.version, []
        try:
            for slot, group in groupby(work, lambda item: item.kernel_call.shard):
                items = list(group)
                sent = Outgoing(
                    METHOD_POOL, encode_pool_request(version.model, slot, items), context
                )
                needs_rows = any(item.bags.stored for item in items)
                replicas = (
                    partial(version.replicas_with_rows, slot)
                    if needs_rows
                    else version.slots[slot].copy
                )
                calls.append((slot, items, HedgedCall(replicas, sent, self._budget)))
            blocks, not_found = [], []
            for slot, items, call in calls:
                try:
                    received = await call.answer
                except Unavailable as error:
                    # An older shard may have taken the slot over since the call was made.
                    is_older = not version.serves_rows and any(item.bags.stored for item in items)
                    raise _SlotLost(slot, None if is_older else error) from None
                self._observer.shard_answered(slot, call.seconds)
                blocks += decode_blocks(items, received.data)
                if received.response:
                    not_found += decode_not_found(items, received.response)
            return blocks, not_found
        finally:
            for _, _, call in calls:
                call.cancel()


def _has_much_to_merge(
    request: AdmittedRequest, prepared: Prepared, blocks: list[ReplyBlock]
) -> bool:
    if request.reply_bytes <= _THREAD_FROM_BYTES:
        return False
    # A sequence whose ids repeat is larger than its blocks.
    repeats = any(sequence.inverse is not None for sequence in prepared.sequences)
    return repeats or sum([block.nbytes for _, block in blocks]) > _THREAD_FROM_BYTES


def _prepare_and_split(route: Route, request: Request) -> tuple[Prepared, list[Work]]:
    prepared = prepare(route, request)
    return prepared, split(route, prepared)
