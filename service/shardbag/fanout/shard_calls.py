"""The calls that one lookup makes to the shards."""

import asyncio
from functools import partial
from itertools import groupby

from shardbag.base.context import CallContext
from shardbag.base.errors import Unavailable
from shardbag.cluster.served_version import ServedVersion
from shardbag.fanout.hedged_call import HedgedCall, RetryBudget, call_any
from shardbag.fanout.observer import Observer
from shardbag.messages.pools import (
    decode_blocks,
    decode_not_found,
    encode_pool_request,
    encode_version_check,
)
from shardbag.routing.merge import ReplyBlock
from shardbag.routing.split import Work
from shardbag.routing.unknown_keys import NotFoundIn
from shardbag.transport.connection import Outgoing, Received
from shardbag.v1.stream_pb2 import METHOD_POOL

_Calls = list[tuple[int, list[Work], HedgedCall]]


class SlotLost(Exception):
    """No replica of this slot could answer. With no `why`, one could if it were asked for sums."""

    def __init__(self, slot: int, why: Unavailable | None) -> None:
        self.slot, self.why = slot, why


class _LaterCallFailed(Exception):
    """Ends the wait for one slot's reply, which is of no use any more."""


async def gather(
    version: ServedVersion,
    work: list[Work],
    context: CallContext,
    budget: RetryBudget,
    observer: Observer,
) -> tuple[list[ReplyBlock], list[NotFoundIn]]:
    """Send each slot its work, all at once, and wait for every reply or the first error."""
    calls: _Calls = []
    try:
        for slot, group in groupby(work, lambda item: item.kernel_call.shard):
            items = list(group)
            sent = Outgoing(METHOD_POOL, encode_pool_request(version.model, slot, items), context)
            needs_rows = any(item.bags.stored for item in items)
            replicas = (
                partial(version.replicas_with_rows, slot)
                if needs_rows
                else version.slots[slot].copy
            )
            call = HedgedCall(replicas, sent, budget, slot)
            if calls:
                call.answer.add_done_callback(partial(_end_waits_on_error, calls))
            calls.append((slot, items, call))
        blocks, not_found = [], []
        for slot, items, call in calls:
            try:
                received = await call.answer
            except _LaterCallFailed:
                continue
            except Unavailable as error:
                # An older shard may have taken the slot over since the call was made.
                is_older = not version.serves_rows and any(item.bags.stored for item in items)
                raise SlotLost(slot, None if is_older else error) from None
            observer.shard_answered(slot, call.seconds)
            blocks += decode_blocks(items, received.data)
            if received.response:
                not_found += decode_not_found(items, received.response)
        return blocks, not_found
    finally:
        for _, _, call in calls:
            call.cancel()
        calls.clear()


def _end_waits_on_error(calls: _Calls, ended: asyncio.Future[Received]) -> None:
    if not ended.cancelled() and ended.exception() is not None:
        for _, _, call in calls:
            if call.answer is ended:
                return
            if not call.answer.done():
                call.answer.set_exception(_LaterCallFailed())


async def check_version(
    version: ServedVersion, live: frozenset[int], context: CallContext, budget: RetryBudget
) -> None:
    """Copies alone never answer a lookup: some shard must confirm that it has the version."""
    slot = version.next_slot(live)
    call = Outgoing(METHOD_POOL, encode_version_check(version.model, slot), context)
    try:
        await call_any(version.slots[slot].copy, call, budget, slot)
    except Unavailable as error:
        raise SlotLost(slot, error) from None
