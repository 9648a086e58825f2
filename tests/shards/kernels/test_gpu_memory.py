"""`--gpu-memory`, on CPU tensors: who gets the GPU, and that the sums do not depend on it."""

import threading
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from shardbag.base.errors import Error, InvalidModel
from shardbag_shards.kernels import choose
from shardbag_shards.kernels.gpu import budget
from shardbag_shards.kernels.gpu.budget import GpuBudget
from shardbag_shards.kernels.gpu.pooler import GpuPooler
from shardbag_shards.kernels.interface import DoesNotFit, Use
from shardbag_shards.kernels.spare_rows import SpareRows
from shardbag_shards.versions.overlay import Overlay
from tests.shards.kernels.backends import needs_fbgemm
from tests.shards.kernels.rows import counting, job, store
from tests.shards.kernels.test_updates import Version, column, filled
from tests.support.cluster import wait_until

pytestmark = needs_fbgemm
# Pieces of 1,600, 160 and 800 bytes. In order of lookups for each byte, they are 1, 0 and 2.
ROWS, LOOKUPS = (100, 10, 50), (8, 1, 1)


@pytest.fixture
def open_with(tmp_path, monkeypatch):
    stored = store(tmp_path, [("fp32", counting(rows, 4)) for rows in ROWS])
    pieces = [replace(p, lookups=n) for p, n in zip(stored.pieces, LOOKUPS, strict=True)]
    budgets = {}
    monkeypatch.setattr(
        choose, "_budget_of", lambda size: budgets.setdefault(size, GpuBudget(size))
    )

    def open_with(size, spare_rows=SpareRows()):  # noqa: B008
        device = torch.device("cpu")
        return choose.open_tiered_pooler(stored.buffer, pieces, "fbgemm", device, spare_rows, size)

    return open_with


@pytest.fixture
def uploads(monkeypatch):
    """For each upload: the bytes of rows that were on the GPU once it was done."""
    alive, totals, opened = weakref.WeakSet(), [], choose.open_gpu_pooler

    def recording(*arguments, **options):
        alive.add(pooler := opened(*arguments, **options))
        totals.append(sum(piece.nbytes for each in alive for piece in each.pieces))
        return pooler

    monkeypatch.setattr(choose, "open_gpu_pooler", recording)
    return totals


def settle(**on_gpu):
    wait_until(lambda: all(p.on_gpu == pieces for p, pieces in on_gpu.values()), "rows have moved")


@pytest.mark.parametrize(
    ("size", "on_gpu"), [(0, set()), (160, {1}), (1759, {1, 2}), (1760, {0, 1}), (2560, {0, 1, 2})]
)
def test_pieces_go_by_lookups_for_each_byte_and_each_side_pools_its_own(
    open_with, monkeypatch, size, on_gpu
):
    pooler, seen, pool = open_with(size), [], GpuPooler.pool

    def recording(self, jobs, into=()):
        seen.extend(self.pieces[at].table for each in jobs for at in each.bags.pieces)
        return pool(self, jobs, into)

    monkeypatch.setattr(GpuPooler, "pool", recording)
    assert pooler.on_gpu == on_gpu
    (sums,) = pooler.pool([job([2, 0, 1], [1, 0, 2, 1, 0, 1], [49, 0, 99, 5, 9])])
    assert_array_equal(sums, np.repeat([[50, 101, 0], [0, 6, 10]], 4, axis=1))
    assert sorted(seen) == [f"t{at}" for at in sorted(on_gpu)]


def test_a_swap_hands_the_gpu_over_within_the_bound(open_with, uploads):
    old = open_with(2000)
    old.set_use(Use.SERVING)
    new = open_with(2000)
    assert (old.on_gpu, new.on_gpu) == ({0, 1}, {1})
    is_in_call, may_end = threading.Event(), threading.Event()

    def slow_call(copy):
        is_in_call.set()
        may_end.wait(30)

    threading.Thread(target=slow_call, args=[old._copy]).start()
    old.set_use(Use.IDLE)
    new.set_use(Use.SERVING)
    # The old rows are still being read, so the new ones wait, and the host serves both.
    settle(old=(old, set()), new=(new, set()))
    assert column(old, 0, [7]) == column(new, 0, [7]) == [8]
    may_end.set()
    settle(new=(new, {0, 1}))
    assert max(uploads) <= 2000


def test_a_version_that_is_let_go_leaves_its_room_to_the_others(open_with):
    first = open_with(2560)
    first.set_use(Use.SERVING)
    second = open_with(2560)
    assert second.on_gpu == set()
    del first
    settle(second=(second, {0, 1, 2}))


def test_updates_reach_rows_that_are_uploaded_before_or_after_them(open_with):
    pooler = open_with(2560)
    overlay = Overlay(pooler)
    overlay.apply({0: filled([3], 70)})
    first = Version(overlay)
    pooler.set_use(Use.IDLE)
    settle(pooler=(pooler, set()))
    overlay.apply({0: filled([3, 4], 80)})
    second = Version(overlay)
    pooler.set_use(Use.SERVING)
    settle(pooler=(pooler, {0, 1, 2}))
    overlay.apply({0: filled([5], 90)})
    found = [column(version, 0, [3, 4, 5]) for version in (first, second, Version(overlay))]
    assert found == [[70, 5, 6], [80, 80, 6], [80, 80, 90]]
    assert pooler.on_gpu == {0, 1, 2}


@pytest.mark.parametrize("cause", ["no spare rows left on the GPU", "too large for the kernel"])
def test_a_piece_whose_update_the_gpu_cannot_take_falls_to_the_host(
    open_with, monkeypatch, caplog, cause
):
    def refuse(*_):
        raise InvalidModel(cause)

    pooler = open_with(2560, SpareRows(gpu_share=0 if "spare" in cause else 0.1))
    monkeypatch.setattr(GpuPooler, "write", refuse)
    overlay = Overlay(pooler)
    overlay.apply({2: filled([1], 70)})
    assert pooler.on_gpu == {0, 1}
    assert column(Version(overlay), 2, [0, 1]) == [1, 70]
    assert "table 't2' is now pooled on the host" in caplog.text and cause in caplog.text


def test_a_failed_upload_fails_a_load_but_not_a_version_that_serves(open_with, monkeypatch, caplog):
    def fail(*_):
        raise Error("no room")

    serving = open_with(2560)
    serving.set_use(Use.IDLE)
    settle(serving=(serving, set()))
    monkeypatch.setattr(choose, "upload", fail)
    with pytest.raises(Error, match="no room"):
        open_with(2560)
    serving.set_use(Use.SERVING)
    wait_until(lambda: "some rows stay on the host: no room" in caplog.text, "it is logged")
    assert column(serving, 0, [7]) == [8]


def test_an_upload_that_lacked_memory_is_tried_again(open_with, monkeypatch):
    failures, upload = [DoesNotFit("full")] * 2, choose.upload

    def full_at_first(*arguments):
        if failures:
            raise failures.pop()
        return upload(*arguments)

    pooler = open_with(2560)
    pooler.set_use(Use.IDLE)
    settle(pooler=(pooler, set()))
    monkeypatch.setattr(budget, "_RETRY_SECONDS", 0.05)
    monkeypatch.setattr(choose, "upload", full_at_first)
    pooler.set_use(Use.SERVING)
    settle(pooler=(pooler, {0, 1, 2}))
    assert not failures


def test_rows_that_are_yet_to_come_count_and_spare_rows_stay_in_proportion(open_with):
    pooler = open_with(2560, SpareRows(extra_rows=[0, 10**6, 0]))
    assert pooler.on_gpu == {0, 2}
    spare = [len(piece.spare) * piece.row_bytes for piece in pooler._copy.pooler.pieces]
    assert 0 < sum(spare) <= 1600 + 800
