"""A lookup across shards: split, send to all at once, merge."""

import asyncio
from collections.abc import Collection

from shardbag.base.context import CallContext
from shardbag.base.errors import DeadlineExceeded, InvalidRequest, Unavailable
from shardbag.cluster.cluster import Cluster
from shardbag.fanout.admitted import AdmittedRequest
from shardbag.fanout.hedged_call import RetryBudget
from shardbag.fanout.observer import Observer
from shardbag.fanout.shard_calls import SlotLost, check_version, gather
from shardbag.fanout.threads import off_the_loop
from shardbag.request.pooled import Pooled
from shardbag.request.request import Limits, Request
from shardbag.routing.merge import ReplyBlock, merge, outputs_touched
from shardbag.routing.padding import KeyPadding
from shardbag.routing.prepare import Prepared, prepare
from shardbag.routing.route import Route
from shardbag.routing.selection import SelectedOutput
from shardbag.routing.shortcuts import NO_SHORTCUTS, Shortcuts
from shardbag.routing.slices import JoinedAnswer
from shardbag.routing.split import Work, split

# Splitting or merging more than this would hold up the event loop for milliseconds.
_THREAD_FROM_BYTES = 8 * 2**20
# For a smaller reply, handling several groups costs more than the copies and bytes that they save.
_BLOCKS_FROM_BYTES = 2**15

_Skipped = list[tuple[SelectedOutput, int]]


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

    def padding_for(self, request: Request) -> KeyPadding:
        options = request.options
        return self._catalog.model_for(options.model).version_for(options).padding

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
            except SlotLost as loss:
                if loss.why is not None:
                    lost[loss.slot] = loss.why
            except _SlotsBehind as behind:
                context.enter("queue")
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
        version = request.version
        local_tables, copies_used = frozenset[str](), b""
        if request.slices is not None:
            pooled, skipped = await self._in_slices(request, context, lost, may_wait)
        else:
            if copies and version.has_rows(request.live):
                local_tables, copies_used = version.match(copies)
            route = self._route(request, local_tables)
            pooled, skipped = await self._ask(request, route, request, context, lost, may_wait)
        pooled._version_uid, pooled._copies_used = version.model.version_uid, copies_used
        pooled._line_uid = version.line_uid
        self._observer.merged(request, context)
        for output, count in skipped:
            self._observer.skipped(version.model.name, output.feature, output.table.name, count)
        if pooled._unknown or request.unknown_in_copies:
            self._count_unknown(request, pooled, local_tables)
        return pooled

    async def _in_slices(
        self,
        request: AdmittedRequest,
        context: CallContext,
        lost: dict[int, Unavailable],
        may_wait: bool,
    ) -> tuple[Pooled, _Skipped]:
        """One after another, so that other lookups pass between them, and little is held."""
        slices, route, skipped = request.slices, request.route, _Skipped()
        assert slices is not None
        answer = JoinedAnswer(slices, route)
        for number in range(len(slices)):
            try:
                pooled, own = await self._ask(
                    request, route, slices[number], context, lost, may_wait
                )
            except InvalidRequest:  # Again, for an error that counts samples as the caller does.
                await self._ask(request, route, slices.in_place(number), context, lost, may_wait)
                raise
            answer.add(number, pooled)
            skipped += own
            await asyncio.sleep(0)  # A slice may call no shard.
        return answer.finish(), skipped

    async def _ask(
        self,
        request: AdmittedRequest,
        route: Route,
        bags: Request,
        context: CallContext,
        lost: dict[int, Unavailable],
        may_wait: bool,
    ) -> tuple[Pooled, _Skipped]:
        """Split, send and merge `bags`: the request itself, or a slice of it."""
        context.enter("split")
        if context.stage_started >= context.deadline:
            raise DeadlineExceeded("the deadline passed before the shards were asked")
        version, live = request.version, request.live
        if 16 * bags.num_ids > _THREAD_FROM_BYTES:
            prepared, work = await off_the_loop(_prepare_and_split, route, bags)
        else:
            prepared, work = _prepare_and_split(route, bags)
        missing: list[str] = []
        if len(live) < len(version.slots):
            needed = {item.kernel_call.shard for item in work} - live
            if may_wait and needed and needed <= request.served.slots_that_may_load(version):
                raise _SlotsBehind(needed)
            missing = self._missing(request, work, lost)
            work = [item for item in work if item.kernel_call.shard in live]
        context.enter("shards")
        blocks, not_found = await gather(version, work, context, self._budget, self._observer)
        if route.uses_copies and not work:
            await check_version(version, live, context, self._budget)
        context.enter("merge")
        arguments = route, prepared, blocks, version.model.version, missing, not_found
        is_large = _has_much_to_merge(request, prepared, blocks)
        pooled = await off_the_loop(merge, *arguments) if is_large else merge(*arguments)
        context.enter("finish")
        return pooled, prepared.skipped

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
