"""Replies with ranges of stored rows, for callers that keep local copies of tables."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import InvalidRequest
from shardbag.messages.rows import MAX_ROW_BYTES
from shardbag.model.keys import KEY_BYTES
from shardbag.transport.frames import raw_bytes
from shardbag.transport.outbox import ReplyBody
from shardbag.v1.copies_pb2 import (
    ROWS_WANTED_COUNTS,
    ROWS_WANTED_KEYS,
    RowRange,
    RowsRequest,
    RowsResponse,
)
from shardbag_shards.versions.loaded_version import LoadedVersion

# A range's keys include those that were deleted, so there may be many more than are sent.
_MOST_LISTED = 2**22


def read_ranges(loaded: LoadedVersion, request: RowsRequest) -> ReplyBody:
    """The ranges must have been checked. Rows that the caller already has are left out."""
    response, locator, room = RowsResponse(), loaded.locator, MAX_ROW_BYTES
    arrays: list[NDArray[Any]] = []
    for each in request.ranges:
        if request.wanted == ROWS_WANTED_COUNTS:
            response.counts.append(locator.row_counts[each.piece])
        elif each.piece in locator.keyed:
            arrays += (sent := _read_keys(loaded, each, request.wanted, room, response))
            room -= sum(array.nbytes for array in sent)
        else:
            arrays += _read_rows(loaded, each, response)
    return ReplyBody(response.SerializeToString(), [raw_bytes(a) for a in arrays if a.size])


def _read_rows(
    loaded: LoadedVersion, asked: RowRange, response: RowsResponse
) -> list[NDArray[Any]]:
    rows = np.arange(asked.start, asked.stop, dtype=np.int32)
    since = loaded.copy.generations.get(asked.since_uid)
    changed, places = loaded.locator.changed_rows(asked.piece, rows, since)
    response.counts.append(len(places))
    stored = loaded.pooler.read(asked.piece, places.astype(np.int64))
    is_whole = changed is None or len(changed) == len(rows)
    return [stored] if is_whole else [np.asarray(changed, "<i4"), stored]


def _read_keys(
    loaded: LoadedVersion, asked: RowRange, wanted: int, room: int, response: RowsResponse
) -> list[NDArray[Any]]:
    piece, has_rows = loaded.pooler.pieces[asked.piece], wanted != ROWS_WANTED_KEYS
    keys, rows = loaded.locator.keyed[asked.piece].in_range(asked.start, asked.stop, _MOST_LISTED)
    since = loaded.copy.generations.get(asked.since_uid)
    changed, places = loaded.locator.changed_rows(asked.piece, rows, since)
    is_there = places >= 0
    keys, count = keys if changed is None else keys[changed], int(np.count_nonzero(is_there))
    deleted = keys[:0] if changed is None else keys[~is_there]
    if count > 1 and count * (KEY_BYTES + has_rows * piece.row_bytes) + deleted.nbytes > room:
        raise InvalidRequest(f"a call asks for {MAX_ROW_BYTES} bytes of keys and rows at most")
    response.counts.append(count)
    response.deleted.append(-1 if changed is None else len(deleted))
    stored = loaded.pooler.read(asked.piece, places[is_there & has_rows].astype(np.int64))
    return [keys[is_there], stored, deleted]
