"""Brings tables' stored rows from the shards. For a table that is held, only changed rows come."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardbag.base.context import CallContext
from shardbag.base.errors import Error
from shardbag.local.source import CALL_SECONDS, RowSource
from shardbag.messages.rows import MAX_RANGES
from shardbag.model.model import Model
from shardbag.model.schema import Table
from shardbag.transport.connection import Received
from shardbag.v1.copies_pb2 import RowRange, RowsRequest, RowsResponse

# Small calls with pauses between them, since lookups wait behind each one. 32 MiB take a second.
_BYTES_A_CALL, _BYTES_A_SECOND = 2**20, 2**25
_CALLS_AT_ONCE = 2


class Wanted(NamedTuple):
    """A table to fetch into `rows`. With a `since_uid`, `old_rows` hold it as of that version."""

    table: Table
    rows: NDArray[np.uint8]
    old_rows: NDArray[np.uint8]
    since_uid: str


class Fetched(NamedTuple):
    """The bytes that came, and the tables whose rows are now of no version at all."""

    nbytes: int
    failures: dict[str, Exception]


class _Range(NamedTuple):
    message: RowRange
    table: str
    target: NDArray[np.uint8]
    old_rows: NDArray[np.uint8]


async def fetch(source: RowSource, model: Model, wanted: Sequence[Wanted]) -> Fetched:
    """A lost shard fails only the tables that need it."""
    calls, nbytes = _calls(model, wanted), 0
    failures: dict[str, Exception] = {}

    async def keep_calling() -> None:
        nonlocal nbytes
        for slot, ranges in calls:
            request = RowsRequest(version_uid=model.version_uid, plan_id=model.plan.id, slot=slot)
            request.ranges.extend(each.message for each in ranges)
            started = time.monotonic()
            try:
                async with asyncio.timeout(CALL_SECONDS):
                    received = await source.rows(request, CallContext(CALL_SECONDS))
                _store(received, ranges)
                nbytes += len(received.data)
                share = len(received.data) * _CALLS_AT_ONCE / _BYTES_A_SECOND
                await asyncio.sleep(started + share - time.monotonic())
            except (Error, TimeoutError) as error:
                failures.update((each.table, error) for each in ranges)

    await asyncio.gather(*(keep_calling() for _ in range(_CALLS_AT_ONCE)))
    return Fetched(nbytes, failures)


def _calls(model: Model, wanted: Sequence[Wanted]) -> Iterator[tuple[int, list[_Range]]]:
    """Each call's slot, and as many ranges as a call may have."""
    by_slot: dict[int, list[_Range]] = defaultdict(list)
    for table, rows, old_rows, since_uid in wanted:
        sharding, pieces = model.plan.tables[table.name]
        step = max(1, _BYTES_A_CALL // table.row_bytes)
        for piece in pieces[:1] if sharding == "data_parallel" else pieces:
            position = model.plan.positions[piece]
            for start in range(0, piece.rows, step):
                stop = min(start + step, piece.rows)
                message = RowRange(piece=position, start=start, stop=stop, since_uid=since_uid)
                part = slice(piece.start + start, piece.start + stop)
                by_slot[piece.shard].append(_Range(message, table.name, rows[part], old_rows[part]))
    for slot, ranges in by_slot.items():
        first = size = 0
        for at, each in enumerate(ranges):
            size += each.target.nbytes
            if at > first and (size > _BYTES_A_CALL or at - first == MAX_RANGES):
                yield slot, ranges[first:at]
                first, size = at, each.target.nbytes
        yield slot, ranges[first:]


def _store(received: Received, ranges: list[_Range]) -> None:
    counts, data = RowsResponse.FromString(received.response).counts, np.asarray(received.data)
    try:
        for count, (message, _, target, old_rows) in zip(counts, ranges, strict=True):
            changed: slice | NDArray[np.uint32] = slice(None)
            if count != len(target) and message.since_uid:
                target[:] = old_rows
                changed, data = data[: 4 * count].view("<u4"), data[4 * count :]
            size = count * target.shape[1]
            target[changed], data = data[:size].reshape(count, target.shape[1]), data[size:]
    except (ValueError, IndexError) as error:
        raise Error(f"a shard sent other rows than it was asked for: {error}") from None
