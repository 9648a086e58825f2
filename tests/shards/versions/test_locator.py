"""From a call's ids to places in memory."""

import numpy as np
import pytest

from shardbag.base.errors import InvalidRequest
from shardbag.model.id_map import IdMap
from shardbag.routing.bags import Bags
from shardbag_shards.kernels.interface import StoredPiece
from shardbag_shards.server.keys import find_keys
from shardbag_shards.server.validation import check_bags
from shardbag_shards.server.workers import INLINE_BYTES
from shardbag_shards.versions.locator import RowLocator
from shardbag_shards.versions.overlay import Overlay, RowChange

ID_MAPS = {"zch": IdMap(np.array([500, 9001, 2**62]), np.array([1, 0, 2]))}


class NoRows:
    """A pooler's layout, which is all that a locator needs."""

    pieces = tuple(StoredPiece(name, 0, 3, 4, "fp32", range(10, 20)) for name in ("plain", "zch"))

    def write(self, piece, places, rows):
        pass

    def map_rows(self, moves):
        return False


def places(locator, piece, ids, is_raw=False):
    ids = np.array(ids, np.int64 if is_raw else np.int32)
    bags = Bags((piece,), np.array([len(ids)], np.int32), ids, is_raw=is_raw)
    (found,) = find_keys(locator, [check_bags(bags, locator)]).work
    (job,) = locator.places_of([found.job])
    return job.bags.ids.tolist()


def test_raw_ids_become_rows_and_then_each_versions_own_places():
    overlay = Overlay(NoRows())
    versions = [RowLocator(overlay, ID_MAPS)]
    for _ in range(2):
        overlay.apply({1: RowChange(np.array([0]), None)})
        versions.append(versions[0].with_updates())
    found = [places(locator, 1, [9001, 500, 77], is_raw=True) for locator in versions]
    assert found == [[0, 1, 2], [10, 1, 2], [11, 1, 2]]


def test_many_zch_ids_are_left_for_the_threads_to_map():
    ids = np.full(20_000, 9001)
    bags = Bags((1,), np.array([len(ids)], np.int32), ids, is_raw=True)
    checked = check_bags(bags, RowLocator(Overlay(NoRows()), ID_MAPS))
    assert checked.job.bags.ids is ids and checked.work_bytes > INLINE_BYTES


@pytest.mark.parametrize(
    ("piece", "ids", "is_raw", "message"),
    [
        (2, [0], False, "there is no piece 2; this shard holds 2"),
        (0, [10], False, "row 10 is outside this shard's piece of table 'plain', which has 3"),
        (0, [0], True, "ZCH tables take raw_ids"),
        (1, [0], False, "ZCH tables take raw_ids"),
    ],
)
def test_ids_that_have_no_row_are_refused(piece, ids, is_raw, message):
    with pytest.raises(InvalidRequest, match=message):
        places(RowLocator(Overlay(NoRows()), ID_MAPS), piece, ids, is_raw)
