import os
import resource
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from shardbag.base.errors import InvalidModel
from shardbag.model.schema import Schema
from shardbag.store.directory import ModelDirectory
from shardbag.store.packing import pack_rows
from shardbag.store.write import write_model
from tests.store.models import read_back, table, write


def test_versions_count_from_one_and_share_an_identity(tmp_path):
    written = [write(tmp_path / "ctr", table("a"), seed=seed) for seed in range(11)]
    os.rename(tmp_path / "ctr", tmp_path / "moved")
    last, _ = write(tmp_path / "moved", table("a"))
    directory = ModelDirectory(tmp_path / "moved")
    assert directory.versions() == list(range(1, 13))
    assert directory.newest() == last
    assert (last.name, last.model_id, last.parent) == ("ctr", written[0][0].model_id, None)
    assert len({manifest.uid for manifest, _ in written}) == 11
    np.testing.assert_array_equal(read_back(tmp_path / "moved", 2)["a"], written[1][1]["a"])


def test_a_folder_that_is_still_being_copied_is_no_version_but_keeps_its_number(tmp_path):
    write(tmp_path, table("a"))
    (tmp_path / "2").mkdir()
    assert ModelDirectory(tmp_path).newest().version == 1
    assert write(tmp_path, table("a"))[0].version == 3


def test_a_version_under_another_number_is_refused(tmp_path):
    write(tmp_path, table("a"))
    shutil.copytree(tmp_path / "1", tmp_path / "2")
    with pytest.raises(InvalidModel, match=r"2/manifest\.json is that of version 1"):
        ModelDirectory(tmp_path).newest()


def test_a_version_of_another_model_is_refused(tmp_path):
    for name in "ours", "theirs", "theirs":
        write(tmp_path / name, table("a"))
    shutil.copytree(tmp_path / "theirs/2", tmp_path / "ours/2")
    with pytest.raises(InvalidModel, match=r"ours/2 belongs to another model \('theirs'"):
        ModelDirectory(tmp_path / "ours").newest()
    assert ModelDirectory(tmp_path / "ours").manifest(1).name == "ours"


def test_damage_to_an_old_version_does_not_block_newer_ones(tmp_path):
    first, _ = write(tmp_path, table("a"))
    write(tmp_path, table("a"))
    (tmp_path / "1/manifest.json").write_text("{")
    write(tmp_path, table("a"))
    assert ModelDirectory(tmp_path).newest().model_id == first.model_id


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("absent", "does not exist"),
        (".", "is not a model directory"),
        ("ctr/1", "give the folder above it"),
        ("ctr/1/manifest.json", "Not a directory"),
    ],
)
def test_what_is_no_model_directory_is_explained(tmp_path, path, message):
    write(tmp_path / "ctr", table("a"))
    with pytest.raises(InvalidModel, match=message):
        ModelDirectory(tmp_path / path).newest()


def test_a_url_is_not_taken_for_a_folder():
    with pytest.raises(InvalidModel, match="must be a local path or an s3://, gs:// or az:// URL"):
        ModelDirectory("ftp://bucket/ctr")


def test_writers_at_once_each_get_a_version_of_one_model(tmp_path):
    all_writing = threading.Barrier(6, timeout=60)

    def publish(value):
        def rows(_table):
            yield pack_rows(np.full((5, 3), value, np.float32), "fp32")
            all_writing.wait()

        return ModelDirectory(tmp_path).publish(Schema((table("a"),)), rows)

    with ThreadPoolExecutor(6) as pool:
        manifests = list(pool.map(publish, range(6)))
    assert sorted(os.listdir(tmp_path)) == list("123456")
    assert len({manifest.model_id for manifest in manifests}) == 1
    for value, manifest in enumerate(manifests):
        assert (read_back(tmp_path, manifest.version)["a"] == value).all()


@pytest.mark.parametrize(
    ("shape", "message"),
    [((4, 16), "but 4 were given"), ((6, 16), "but 6 were given"), ((5, 12), "rows of 16 bytes")],
)
def test_rows_that_do_not_fit_the_schema_add_nothing(tmp_path, shape, message):
    with pytest.raises(InvalidModel, match=message):
        ModelDirectory(tmp_path).publish(Schema((table("a"),)), lambda _: [np.ones(shape, "u1")])
    assert os.listdir(tmp_path) == []


def test_arrays_of_the_wrong_shape_are_refused(tmp_path):
    with pytest.raises(InvalidModel, match=r"shape \(5, 3\), but got \(5, 4\)"):
        write_model(tmp_path, Schema((table("a"),)), {"a": np.ones((5, 4), np.float32)})


def test_a_version_larger_than_the_disk_is_refused_before_it_is_written(tmp_path):
    with pytest.raises(InvalidModel, match=r"needs 16384\.0 TiB, but the disk .* has only"):
        ModelDirectory(tmp_path).publish(Schema((table("a", 2**50),)), lambda _: [])
    assert os.listdir(tmp_path) == []


def test_running_out_of_room_midway_leaves_the_old_version_alone(tmp_path):
    _, rows = write(tmp_path, table("a"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, limits[1]))
    try:
        with pytest.raises(InvalidModel, match=r"cannot write to .*: File too large"):
            write(tmp_path, table("a", 2**18))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path) == ["1"]
    np.testing.assert_array_equal(read_back(tmp_path)["a"], rows["a"])
