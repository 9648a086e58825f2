import os
import random
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from shardbag.base.errors import InvalidModel
from shardbag.model.id_map import IdMap
from shardbag.model.schema import Schema
from shardbag.store.arrays.update import publish_update
from shardbag.store.backends.local import LocalDraft
from shardbag.store.directory import ModelDirectory
from shardbag.store.packing import pack_rows, unpack_rows
from shardbag.store.rows import map_pieces
from shardbag.store.updates import read_update
from shardbag.store.write import write_model
from tests.store.models import (
    column,
    data_file,
    flip_bit,
    just_before,
    read_back,
    set_row,
    table,
    write,
    write_zeros,
)
from tests.support.cluster import ROOT, environment

ONE = np.ones((1, 3), np.float32)


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "int8", "int4"])
def test_an_update_stores_only_its_rows_sorted_and_packed(tmp_path, dtype):
    base, _ = write(tmp_path, table("a", 10_000, dtype=dtype), table("b"))
    before = read_back(tmp_path)
    ids, rows = np.array([9999, 0, 7], np.int32), np.random.default_rng(0).normal(size=(3, 3))
    assert publish_update(tmp_path, {"a": (ids, rows), "b": ([], [])}) == 2
    assert ids.tolist() == [9999, 0, 7]

    directory = ModelDirectory(tmp_path)
    first, update = directory.chain(2)
    assert (first, update.parent, update.parent_version) == (base, base.uid, 1)
    assert (update.schema, update.requires) == (base.schema, ("row_updates",))
    assert update.data.size < 1024
    assert {k: v[0].tolist() for k, v in read_update(directory, update).items()} == {
        "a": [0, 7, 9999]
    }
    np.testing.assert_array_equal(read_back(tmp_path, 1)["a"], before["a"])
    before["a"][ids] = unpack_rows(pack_rows(rows, dtype), dtype, 3)
    np.testing.assert_equal(read_back(tmp_path), before)
    with pytest.raises(InvalidModel, match="version 2 is a row update"):
        map_pieces(directory, update, [])


def test_torch_tensors_are_taken_as_they_come_from_training(tmp_path):
    torch = pytest.importorskip("torch")
    write_zeros(tmp_path)
    rows = torch.full((3, 2), 1.5, dtype=torch.bfloat16, requires_grad=True).T
    publish_update(tmp_path, {"a": (torch.tensor([4, 1]), rows)})
    assert column(tmp_path) == [0, 1.5, 0, 0, 1.5]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"x": ([0], ONE)}, "no table 'x'; it has 'a', 'b', 'z'"),
        ({"z": ([0], ONE)}, "'z' is a ZCH table"),
        ({"b": ONE}, "give a pair"),
        ({"b": ([5], ONE)}, "row 5 is outside table 'b', which has 5 rows"),
        ({"b": ([-1], ONE)}, "row -1 is outside"),
        ({"b": (np.array([2**64 - 1], np.uint64), ONE)}, f"{2**64 - 1} is"),
        ({"b": (np.array([1.0]), ONE)}, "not float64"),
        ({"b": ([True], ONE)}, "True is not"),
        ({"b": ([2, 1, 2], np.ones((3, 3)))}, "row 2 is given twice"),
        ({"b": ([1, 2], ONE)}, r"shape \(2, 3\), not \(1, 3\)"),
        ({"b": ([], ONE)}, r"shape \(0, 3\), not \(1, 3\)"),
        ({"b": ([1], [["1", "2", "3"]])}, "must be floats"),
        ({"b": ([1, 2], [[1.0], [1.0, 2.0]])}, "cannot be read as an array"),
        ({"b": ([4, 1], [[0, np.nan, 0], [0, 0, 0]])}, "'b': row 4, column 1 is nan"),
        ({"b": ([3], ONE * 1e6)}, "row 3, column 0 is 1e.06; fp16 holds"),
    ],
)
def test_a_bad_update_is_refused_whole(tmp_path, bad, message):
    schema = Schema((table("a"), table("b", dtype="fp16"), table("z", ids="zch")))
    id_maps = {"z": IdMap(np.arange(5), np.arange(5))}
    write_model(tmp_path, schema, dict.fromkeys("abz", np.zeros((5, 3))), id_maps)
    with pytest.raises(InvalidModel, match=message):
        publish_update(tmp_path, {"a": ([0], ONE)} | bad)
    assert os.listdir(tmp_path) == ["1"]


@pytest.mark.parametrize("part", ["rows", "row_ids"])
def test_a_corrupt_update_is_refused(tmp_path, part):
    write_zeros(tmp_path)
    manifest = ModelDirectory(tmp_path).manifest(set_row(tmp_path, 2, 1))
    flip_bit(data_file(tmp_path, manifest), manifest.data.parts[part]["a"].offset)
    with pytest.raises(InvalidModel, match="of table 'a' do not match their checksum"):
        read_back(tmp_path)


def test_an_update_that_is_being_copied_in_is_refused_until_it_is_whole(tmp_path):
    write_zeros(tmp_path)
    directory = ModelDirectory(tmp_path)
    file = data_file(tmp_path, directory.manifest(set_row(tmp_path, 2, 1)))
    whole = file.read_bytes()
    file.write_bytes(whole[:100])
    assert directory.wanted().version == 2
    for use in read_back, lambda path: set_row(path, 0, 1), lambda _: directory.activate(2):
        with pytest.raises(InvalidModel, match="is truncated"):
            use(tmp_path)
    file.write_bytes(whole)
    assert column(tmp_path) == [0, 0, 1, 0, 0]


def test_an_update_is_never_applied_to_another_parent(tmp_path):
    write_zeros(tmp_path / "ours")
    shutil.copytree(tmp_path / "ours", tmp_path / "fork")
    for name, value in ("ours", 1), ("fork", 2), ("fork", 3):
        set_row(tmp_path / name, 0, value)
    shutil.copytree(tmp_path / "fork/3", tmp_path / "ours/3")
    with pytest.raises(InvalidModel, match="holds another version under that number"):
        ModelDirectory(tmp_path / "ours").chain(3)


def test_a_chain_reads_each_parent_once(tmp_path):
    write_zeros(tmp_path)
    directory = ModelDirectory(tmp_path)
    directory.chain([set_row(tmp_path, 0, value) for value in range(3)][-1])
    (tmp_path / "2/manifest.json").unlink()
    assert [link.version for link in directory.chain(set_row(tmp_path, 0, 9))] == [1, 2, 3, 4, 5]
    with pytest.raises(InvalidModel, match="version 3 is a row update of version 2: cannot read"):
        ModelDirectory(tmp_path).chain(5)


def test_publishers_at_once_lose_nothing(tmp_path):
    write_zeros(tmp_path, 24)
    with ThreadPoolExecutor(4) as pool:
        versions = list(pool.map(lambda row: set_row(tmp_path, row, row + 1), range(24)))
    assert sorted(versions) == list(range(2, 26))
    assert column(tmp_path) == list(range(1, 25))


def test_an_update_that_an_import_overtakes_is_packed_and_checked_again(tmp_path, monkeypatch):
    write_zeros(tmp_path)
    just_before(
        monkeypatch, LocalDraft, "commit", lambda: write(tmp_path, table("a", dtype="fp16"))
    )
    assert set_row(tmp_path, 4, 7) == 3
    assert column(tmp_path)[4] == 7

    just_before(monkeypatch, LocalDraft, "commit", lambda: write_zeros(tmp_path, 4))
    with pytest.raises(InvalidModel, match="row 4 is outside table 'a', which has 4 rows"):
        set_row(tmp_path, 4, 8)
    assert sorted(os.listdir(tmp_path)) == list("1234")


PUBLISHER = """
import sys
from tests.store.models import ModelDirectory, np, publish_update
while True:
    rows = np.full((2, 3), ModelDirectory(sys.argv[1]).newest().version + 1.0)
    print(publish_update(sys.argv[1], {"a": ([0, 4], rows)}), flush=True)
"""


def test_a_killed_publisher_leaves_every_returned_version_and_no_half_one(tmp_path):
    write_zeros(tmp_path)
    moments = random.Random(0)
    for _ in range(6):
        command = [sys.executable, "-c", PUBLISHER, tmp_path]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, cwd=ROOT, env=environment()
        ) as child:
            first = child.stdout.readline()
            time.sleep(moments.uniform(0, 0.03))
            child.kill()
            returned = int((first + child.stdout.read()).split()[-1])
        newest = ModelDirectory(tmp_path).newest().version
        assert newest in (returned, returned + 1)
        assert column(tmp_path) == [newest, 0, 0, 0, newest]
    last = set_row(tmp_path, 1, 1)
    assert set(os.listdir(tmp_path)) == {str(version) for version in range(1, last + 1)}
