"""Row updates on every kernel and device: each generation keeps giving its own rows."""

import threading

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from shardbag.base.errors import Error
from shardbag.store.packing import pack_rows, unpack_rows
from shardbag_shards.kernels import host
from shardbag_shards.kernels.choose import open_gpu_pooler
from shardbag_shards.kernels.gpu.row_map import RowMap
from shardbag_shards.kernels.open import open_pooler
from shardbag_shards.kernels.spare_rows import SpareRows
from shardbag_shards.versions.locator import RowLocator
from shardbag_shards.versions.overlay import OutOfSpareRows, Overlay, RowChange
from tests.shards.kernels.backends import BACKENDS, needs_fbgemm
from tests.shards.kernels.rows import DTYPES, Stored, counting, job, store


class Version:
    """Pools the overlay's rows as they are now, the way a shard pools a loaded version."""

    def __init__(self, overlay):
        self._locator = RowLocator(overlay, {}).with_updates()

    def pool(self, jobs):
        return self._locator.pool(jobs)


def filled(ids, value, dim=4):
    return RowChange(np.array(ids), pack_rows(np.full((len(ids), dim), value, np.float32), "fp32"))


def column(pooler, piece, ids):
    return pooler.pool([job([piece], [1] * len(ids), ids)])[0][:, 0].tolist()


def on_host(stored, buffer=None):
    buffer = stored.buffer if buffer is None else buffer
    return open_pooler(buffer, stored.pieces, device="cpu", kernel="fbgemm", spare_rows=SpareRows())


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
def test_every_held_generation_gives_its_own_rows(tmp_path, backend):
    backend.require()
    random = np.random.default_rng(0)
    stored = store(tmp_path, [(dtype, random.normal(size=(5, 7))) for dtype in DTYPES])
    overlay = Overlay(backend.open(stored.buffer, stored.pieces, SpareRows()))
    held = [(Version(overlay), stored)]
    for _ in range(12):
        changes, values = {}, [rows.copy() for rows in held[-1][1].values]
        for at in random.permutation(4)[:3].tolist():
            ids = random.permutation(5)[:3]
            changes[at] = RowChange(ids, pack_rows(random.normal(size=(3, 7)), DTYPES[at]))
            values[at][ids] = unpack_rows(changes[at].rows, DTYPES[at], 7)
        overlay.apply(changes)
        held.append((Version(overlay), Stored(stored.buffer, stored.pieces, values)))
        del held[1:-4]  # Later updates then use these generations' places again.
    for pooler, expected in held:
        work = stored.random_job(random, [3, 0, 2, 1, 0], 3, weighted=True, longest=3)
        assert_allclose(pooler.pool([work])[0], expected.sums(work), atol=backend.tolerance)


@needs_fbgemm
@pytest.mark.parametrize("is_mapped", [True, False])
def test_a_mapped_file_is_shared_and_any_other_buffer_is_copied(tmp_path, is_mapped):
    stored = store(tmp_path, [("fp32", counting(1000, 12)), ("fp32", counting(3, 4))])
    pooler = on_host(stored, None if is_mapped else np.array(stored.buffer))
    with (tmp_path / "rows").open("r+b") as file:
        file.seek(stored.pieces[0].offset + 48 * 500)
        file.write(np.float32(-1).tobytes())
    assert column(pooler, 0, [0, 500, 999]) == [1, -1 if is_mapped else 501, 1000]

    before, overlay = (tmp_path / "rows").read_bytes(), Overlay(pooler)
    overlay.apply({0: filled([999], 7, dim=12), 1: filled([0], 8)})
    assert column(Version(overlay), 0, [998, 999]) == [999, 7]
    assert column(Version(overlay), 1, [0, 1]) == [8, 2]
    assert (tmp_path / "rows").read_bytes() == before


@needs_fbgemm
def test_memory_follows_the_rows_that_held_generations_need(tmp_path):
    overlay = Overlay(on_host(store(tmp_path, [("fp32", counting(1000, 4))])))
    full, jobs = RowLocator(overlay, {}).with_updates(), [job([0], [1], [9])]
    assert full.places_of(jobs) is jobs  # The full version costs no mapping, and holds no place.
    for value in range(100):
        overlay.apply({0: filled(range(10), value)})
    assert overlay.nbytes == (1000 + 2 * 10) * 16
    old = Version(overlay)
    for value in range(100, 105):
        overlay.apply({0: filled(range(10), value)})
    assert overlay.nbytes == (1000 + 6 * 10) * 16
    assert column(old, 0, [9, 10]) == [99, 11]


@needs_fbgemm
def test_an_update_without_spare_rows_changes_nothing(tmp_path):
    stored = store(tmp_path, [("fp32", counting(4, 4))] * 2)
    spare_rows = SpareRows(gpu_share=0, extra_rows=[4, 2])
    overlay = Overlay(
        open_gpu_pooler(stored.buffer, stored.pieces, "fbgemm", torch.device("cpu"), spare_rows)
    )
    overlay.apply({1: filled([0], 7)})
    with pytest.raises(OutOfSpareRows, match="table 't1' has no spare rows left"):
        overlay.apply({0: filled([0], 8), 1: filled([1, 2], 8)})
    assert column(Version(overlay), 0, [0]) == [1]
    assert column(Version(overlay), 1, [0, 1, 2]) == [7, 2, 3]


@needs_fbgemm
def test_lookups_during_updates_see_whole_rows_of_one_generation(tmp_path):
    overlay = Overlay(on_host(store(tmp_path, [("fp32", np.zeros((2000, 64)))])))
    newest = [(0, Version(overlay))]

    def update():
        for value in range(1, 301):
            overlay.apply({0: filled(range(2000), value, dim=64)})
            newest[0] = value, Version(overlay)

    writer, everything = threading.Thread(target=update), job([0], [2000], range(2000))
    writer.start()
    try:
        while writer.is_alive():
            value, pooler = newest[0]
            assert_array_equal(pooler.pool([everything])[0], np.full((1, 64), 2000 * value))
            del pooler
    finally:
        writer.join()
    assert newest[0][0] == 300


@needs_fbgemm
def test_the_self_check_finds_a_write_that_does_not_arrive(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "write_rows", lambda *arguments: None)
    with pytest.raises(Error, match=r"self-check on cpu: a row that was written as an update"):
        on_host(store(tmp_path, [("fp32", counting(3, 4))]))


def with_map_on_gpu(tmp_path):
    stored, device = store(tmp_path, [("fp32", counting(9, 4))] * 2), torch.device("cpu")
    return Overlay(open_gpu_pooler(stored.buffer, stored.pieces, "fbgemm", device, SpareRows()))


@needs_fbgemm
def test_the_gpu_finds_the_newest_places_by_itself(tmp_path, monkeypatch):
    overlay = with_map_on_gpu(tmp_path)
    overlay.apply({1: filled([2], 70)})
    monkeypatch.setattr(Overlay, "places_of", None)
    (sums,) = Version(overlay).pool([job([1, 0, 1], [2, 1, 0], [2, 3, 2])])
    assert sums[0, ::4].tolist() == [74, 3, 0]


@needs_fbgemm
def test_an_update_during_a_lookup_on_the_gpu_does_not_show_in_it(tmp_path, monkeypatch):
    overlay = with_map_on_gpu(tmp_path)
    overlay.apply({0: filled([2], 70)})
    version, places = Version(overlay), RowMap.places

    def overtaken(*arguments):
        overlay.apply({0: filled([2, 3], 80)})
        return places(*arguments)

    monkeypatch.setattr(RowMap, "places", overtaken)
    assert column(version, 0, [2, 3]) == [70, 4]


@needs_fbgemm
def test_a_gpu_that_missed_one_update_never_uses_its_map_again(tmp_path, monkeypatch):
    def no_room(*_):
        raise torch.OutOfMemoryError

    overlay = with_map_on_gpu(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(RowMap, "move", no_room)
        overlay.apply({0: filled([2], 70)})
    overlay.apply({0: filled([3], 80)})
    assert column(Version(overlay), 0, [2, 3]) == [70, 80]
