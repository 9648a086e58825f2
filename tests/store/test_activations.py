import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardbag.base.errors import InvalidModel
from shardbag.base.signed_json import signed
from shardbag.store.directory import ModelDirectory
from tests.store.models import column, set_row, write_zeros


def test_the_newest_is_wanted_unless_one_is_pinned(tmp_path):
    write_zeros(tmp_path)
    watcher = ModelDirectory(tmp_path)
    assert watcher.wanted()[:3] == (0, 1, False)
    set_row(tmp_path, 0, 1)
    assert watcher.wanted()[:3] == (0, 2, False)

    ModelDirectory(tmp_path).activate(1)
    write_zeros(tmp_path)
    assert watcher.wanted()[:3] == (1, 1, True)
    with pytest.raises(InvalidModel, match="pinned to version 1, so it takes no row updates"):
        set_row(tmp_path, 1, 1)

    ModelDirectory(tmp_path).activate(2)
    assert ModelDirectory(tmp_path).activate(None) == watcher.wanted()
    assert watcher.wanted() == (3, 3, False, watcher.manifest(3).uid, ())
    assert column(tmp_path, set_row(tmp_path, 1, 1)) == [0, 1, 0, 0, 0]


def test_activations_at_once_each_get_an_epoch_and_the_last_counts(tmp_path):
    for _ in range(2):
        write_zeros(tmp_path)
    with ThreadPoolExecutor(6) as pool:
        done = sorted(pool.map(lambda v: ModelDirectory(tmp_path).activate(v), [1, 2, None] * 4))
    assert [activation.epoch for activation in done] == list(range(1, 13))
    assert ModelDirectory(tmp_path).wanted() == done[-1]


@pytest.mark.parametrize("version", [0, -1, 2])
def test_a_missing_version_cannot_be_pinned(tmp_path, version):
    write_zeros(tmp_path)
    with pytest.raises(InvalidModel, match=f"has no version {version}; its newest is 1"):
        ModelDirectory(tmp_path).activate(version)
    assert ModelDirectory(tmp_path).wanted()[:3] == (0, 1, False)


def test_a_damaged_newest_version_is_wanted_and_can_be_rolled_back(tmp_path):
    for _ in range(2):
        write_zeros(tmp_path)
    (tmp_path / "2/manifest.json").write_text("{")
    directory = ModelDirectory(tmp_path)
    assert directory.wanted().version == 2
    with pytest.raises(InvalidModel, match="damaged"):
        directory.chain(2)
    assert directory.activate(1)[:3] == (1, 1, True)


def test_a_damaged_pin_is_not_taken_for_none(tmp_path):
    write_zeros(tmp_path)
    ModelDirectory(tmp_path).activate(1)
    record = tmp_path / "activations/1.json"
    record.write_text(record.read_text().replace('"pinned": 1', '"pinned": 3'))
    with pytest.raises(InvalidModel, match=r"activations/1\.json: it is damaged"):
        ModelDirectory(tmp_path).wanted()


def test_a_pin_keeps_its_number_and_uid_when_its_folder_is_deleted(tmp_path):
    for _ in range(2):
        write_zeros(tmp_path)
    directory = ModelDirectory(tmp_path)
    pinned = directory.activate(2)
    shutil.rmtree(tmp_path / "2")
    write_zeros(tmp_path)
    assert directory.versions() == [1, 3]
    assert directory.wanted() == pinned


@pytest.mark.parametrize(
    "change", [{"pinned": "1"}, {"pinned": 0}, {"epoch": -1}, {"retired": 3}, {"kept": [1]}]
)
def test_a_record_with_a_wrong_field_is_refused_by_name(tmp_path, change):
    write_zeros(tmp_path)
    ModelDirectory(tmp_path).activate(1)
    record = tmp_path / "activations/1.json"
    record.write_bytes(signed(json.loads(record.read_text()) | change))
    with pytest.raises(InvalidModel, match=rf"1\.json: .*no valid '{next(iter(change))}'"):
        ModelDirectory(tmp_path).wanted()
