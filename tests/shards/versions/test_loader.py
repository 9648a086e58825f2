"""Getting from the versions that a shard holds to another."""

import numpy as np
import pytest
import torch

from shardbag.routing.bags import Bags
from shardbag.store.activations import VersionId
from shardbag_shards.kernels.choose import open_gpu_pooler
from shardbag_shards.server.validation import check_bags
from shardbag_shards.versions import loaded_version
from shardbag_shards.versions.loaded_version import Hardware, Planning
from shardbag_shards.versions.loader import Loader
from tests.support.versions import FEATURES, History


def sums(loaded):
    ids = np.array(list(FEATURES.values()), np.int32)
    order = [piece.table for piece in loaded.model.plan.by_shard[0]]
    bags = Bags(tuple(map(order.index, FEATURES)), np.full(ids.size // 2, 2, np.int32), ids.ravel())
    return loaded.locator.pool([check_bags(bags, loaded.locator).job])[0]


def version_id(history, number):
    return VersionId(number, history.directory.manifest(number).uid)


@pytest.fixture
def gpu_path(monkeypatch):
    """Loads as on a GPU, into CPU tensors."""

    def open_pooler(buffer, pieces, *, spare_rows, **_):
        return open_gpu_pooler(buffer, pieces, "fbgemm", torch.device("cpu"), spare_rows)

    monkeypatch.setattr(loaded_version, "open_pooler", open_pooler)


@pytest.mark.parametrize(("gpu_spare_share", "is_one_copy"), [(0.1, True), (0, False)])
def test_any_order_of_versions_gives_the_same_rows(history, gpu_path, gpu_spare_share, is_one_copy):
    for _ in range(19):
        history.update()
    loader = Loader(history.directory, 0, Planning(1), Hardware(gpu_spare_share=gpu_spare_share))
    held = []
    for version in (10, 20, 3, 1, 15, 14):
        outcome = loader.load(version_id(history, version), held, is_urgent=True)
        assert outcome.error is None
        assert outcome.loaded[-1].model.version == version
        held += outcome.loaded
    assert (len({loaded.copy for loaded in held}) == 1) == is_one_copy
    for loaded in held:
        np.testing.assert_array_equal(sums(loaded), history.expected[loaded.model.version])


def test_a_damaged_update_leaves_the_versions_before_it(history):
    history.update()
    with history.damaged(history.update):
        history.update()
        loader = Loader(history.directory, 0, Planning(1), Hardware("cpu"))
        (loaded,), error, ruled_out = loader.load(version_id(history, 4), [], is_urgent=True)
    assert "checksum" in str(error)
    assert ruled_out == [3, 4]
    np.testing.assert_array_equal(sums(loaded), history.expected[2])


def test_a_second_version_that_does_not_fit_the_gpu_is_said_so(history, gpu_path, monkeypatch):
    def out_of_memory(*arguments, **options):
        raise torch.OutOfMemoryError

    loader = Loader(history.directory, 0, Planning(1), Hardware())
    held = loader.load(version_id(history, 1), [], is_urgent=True).loaded
    history.swap()
    with monkeypatch.context() as patch:
        patch.setattr(torch, "empty", out_of_memory)
        patch.setattr(torch.cuda, "mem_get_info", lambda device: (2**20, 2**30))
        error = loader.load(version_id(history, 2), held, is_urgent=False).error
    assert "does not fit beside version 1" in str(error)
    assert "1.0 MiB free of 1.0 GiB" in str(error)
    np.testing.assert_array_equal(sums(held[0]), history.expected[1])


def test_a_directory_that_turns_into_another_model_is_refused(history, tmp_path):
    loader = Loader(history.directory, 0, Planning(1), Hardware("cpu"))
    other = History(tmp_path / "other")
    other.swap()
    history.path.rename(tmp_path / "old")
    other.path.rename(history.path)
    assert "now holds another model" in str(
        loader.load(version_id(history, 2), [], is_urgent=True).error
    )
