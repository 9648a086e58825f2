"""Brings tables' stored rows from the shards. For a table that is held, only changed rows come."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from shardbag.base.context import CallContext
from shardbag.base.errors import Error
from shardbag.local.receivers import PieceRange, TableReceiver
from shardbag.local.source import CALL_SECONDS, RowSource
from shardbag.messages.rows import MAX_RANGES
from shardbag.model.model import Model
from shardbag.model.plan import Piece
from shardbag.model.schema import Table
from shardbag.transport.connection import Received
from shardbag.v1.copies_pb2 import ROWS_WANTED_COUNTS, RowsRequest, RowsResponse, RowsWanted

# Small calls with pauses between them, since lookups wait behind each one. 32 MiB take a second.
_BYTES_A_CALL, _BYTES_A_SECOND = 2**20, 2**25
_CALLS_AT_ONCE = 2


class Fetched(NamedTuple):
    """The bytes that came, and the tables that did not come whole."""

    nbytes: int
    failures: dict[str, Exception]


async def fetch(source: RowSource, model: Model, receivers: Sequence[TableReceiver]) -> Fetched:
    """A lost shard fails only the tables that need it."""
    by_table = {receiver.table.name: receiver for receiver in receivers}
    since = {name: each.outdated.version_uid for name, each in by_table.items() if each.outdated}
    calls = _in_calls(
        asked
        for name, receiver in by_table.items()
        for asked in receiver.ranges(distinct_pieces(model, name), _BYTES_A_CALL)
    )
    nbytes, failures = 0, dict[str, Exception]()

    async def keep_calling() -> None:
        nonlocal nbytes
        for ranges in calls:
            started = time.monotonic()
            try:
                received = await ask_for(source, model, ranges, since=since)
                _store(received, ranges, by_table)
                nbytes += len(received.data)
                share = len(received.data) * _CALLS_AT_ONCE / _BYTES_A_SECOND
                await asyncio.sleep(started + share - time.monotonic())
            except (Error, TimeoutError) as error:
                failures.update((each.piece.table, error) for each in ranges)

    await asyncio.gather(*(keep_calling() for _ in range(_CALLS_AT_ONCE)))
    return Fetched(nbytes, failures)


async def count_keys(source: RowSource, model: Model, tables: Sequence[Table]) -> dict[str, int]:
    """How many keys each of these keyed tables has. One that needs a lost shard is left out."""
    pieces = {table.name: distinct_pieces(model, table.name) for table in tables}
    counts: dict[Piece, int] = {}
    whole = (PieceRange(piece, 0, piece.rows, 0) for each in pieces.values() for piece in each)
    for ranges in _in_calls(whole):
        with suppress(Error, TimeoutError):
            received = await ask_for(source, model, ranges, ROWS_WANTED_COUNTS)
            told = RowsResponse.FromString(received.response).counts
            counts.update(zip([each.piece for each in ranges], told, strict=False))
    return {
        name: sum(counts[piece] for piece in each)
        for name, each in pieces.items()
        if counts.keys() >= set(each)
    }


def distinct_pieces(model: Model, table: str) -> list[Piece]:
    sharding, pieces = model.plan.tables[table]
    return pieces[:1] if sharding == "data_parallel" else pieces


async def ask_for(
    source: RowSource,
    model: Model,
    ranges: Sequence[PieceRange],
    wanted: RowsWanted | None = None,
    since: dict[str, str] | None = None,
) -> Received:
    """One call, for ranges on one slot. `since` has the version of each table that is held."""
    slot, uid = ranges[0].piece.shard, model.version_uid
    request = RowsRequest(
        model=model.name, version_uid=uid, plan_id=model.plan.id, slot=slot, wanted=wanted
    )
    for piece, start, stop, _ in ranges:
        position, since_uid = model.plan.positions[piece], (since or {}).get(piece.table)
        request.ranges.add(piece=position, start=start, stop=stop, since_uid=since_uid)
    async with asyncio.timeout(CALL_SECONDS):
        return await source.rows(request, CallContext(CALL_SECONDS))


def _in_calls(wanted: Iterable[PieceRange]) -> Iterator[list[PieceRange]]:
    """Ranges of one slot, as many as a call may have."""
    by_slot: dict[int, list[PieceRange]] = defaultdict(list)
    for each in wanted:
        by_slot[each.piece.shard].append(each)
    for ranges in by_slot.values():
        first = size = 0
        for at, each in enumerate(ranges):
            size += each.nbytes
            if at > first and (size > _BYTES_A_CALL or at - first == MAX_RANGES):
                yield ranges[first:at]
                first, size = at, each.nbytes
        yield ranges[first:]


def _store(
    received: Received, ranges: list[PieceRange], by_table: dict[str, TableReceiver]
) -> None:
    response, data = RowsResponse.FromString(received.response), np.asarray(received.data)
    deleted = iter(response.deleted)
    try:
        for count, asked in zip(response.counts, ranges, strict=True):
            receiver = by_table[asked.piece.table]
            data = receiver.store(asked, count, next(deleted) if receiver.table.keyed else 0, data)
    except (ValueError, IndexError, StopIteration) as error:
        raise Error(f"a shard sent other rows than it was asked for: {error}") from None
