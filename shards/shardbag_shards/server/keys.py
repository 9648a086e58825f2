"""Finds the keys and ZCH ids of a call's jobs, and tells the caller which keys were not found."""

from collections.abc import Sequence
from typing import NamedTuple

from shardbag.v1.shards_pb2 import PoolResponse
from shardbag_shards.kernels.interface import Job
from shardbag_shards.server.validation import CheckedJob
from shardbag_shards.versions.locator import RowLocator


class FoundKeys(NamedTuple):
    """A call's work with no raw ids left in it, and its serialized `PoolResponse`."""

    work: Sequence[CheckedJob]
    response: bytes = b""
    not_found: int = 0


def find_keys(locator: RowLocator, work: Sequence[CheckedJob]) -> FoundKeys:
    if not locator.takes_raw_ids:
        return FoundKeys(work)
    placed, not_found = list(work), [b""] * len(work)
    for at, item in enumerate(work):
        bags, offsets = item.job.bags, item.job.offsets
        if bags.is_raw and (selection := locator.select(bags.pieces)).id_maps:
            rows = locator.rows_of(bags, selection, offsets[:: bags.batch_size])
            placed[at] = item._replace(job=Job(rows, offsets))
        elif bags.is_raw:
            job, positions = locator.find_keys(item.job)
            placed[at], not_found[at] = item._replace(job=job), positions.tobytes()
    if not any(not_found):
        return FoundKeys(placed)
    response = PoolResponse(not_found=not_found).SerializeToString()
    return FoundKeys(placed, response, sum(map(len, not_found)) // 4)
