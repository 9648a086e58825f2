"""Replies that carry stored rows, and so need no kernel: for bags of one id, and for copies."""

import numpy as np

from shardbag.transport.frames import raw_bytes
from shardbag.transport.outbox import ReplyBody
from shardbag.v1.copies_pb2 import RowsRequest, RowsResponse
from shardbag_shards.kernels.interface import Job
from shardbag_shards.versions.loaded_version import LoadedVersion


def gather_block(loaded: LoadedVersion, job: Job, into: memoryview | None) -> memoryview:
    """The row of each bag that has an id, sample-major. The job's ids are places."""
    bags, selection = job.bags, loaded.locator.select(job.bags.pieces)
    row_bytes, count = selection.largest_row_bytes, len(bags.pieces)
    if count == 1:
        starts = bags.ids * np.int64(row_bytes) + selection.offsets[0]
    else:
        samples, pieces = bags.lengths.reshape(count, -1).T.nonzero()
        places = bags.ids[job.offsets[pieces * bags.batch_size + samples]]
        starts = places * np.int64(row_bytes) + selection.offsets[pieces]
    rows = np.ndarray((len(starts), row_bytes), np.uint8, into)
    if len(rows):
        loaded.pooler.gather(starts, rows)
    return raw_bytes(rows)


def read_ranges(loaded: LoadedVersion, request: RowsRequest) -> ReplyBody:
    """The ranges must have been checked. Rows that the caller already has are left out."""
    counts, data = [], []
    for each in request.ranges:
        since = loaded.copy.generations.get(each.since_uid)
        rows, places = loaded.locator.changed_rows(each.piece, each.start, each.stop, since)
        counts.append(len(rows))
        if len(rows) < each.stop - each.start:
            data.append(raw_bytes((rows - each.start).astype("<i4")))
        if len(rows):
            data.append(raw_bytes(loaded.pooler.read(each.piece, places.astype(np.int64))))
    return ReplyBody(RowsResponse(counts=counts).SerializeToString(), data)
