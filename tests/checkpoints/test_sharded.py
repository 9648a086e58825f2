"""Distributed checkpoints and per-rank files, as two real ranks save them."""

import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest

from shardbag.checkpoints.formats import is_checkpoint
from shardbag.core.errors import InvalidModel
from tests.checkpoints.models import POSITIONS, run_import, seeded_rows
from tests.store.models import flip_bit, read_back
from tests.support.cluster import ROOT, environment

LAYOUTS = ["table_wise", "row_wise", "column_wise", "mixed", "with_optimizer"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    command = [sys.executable, "-m", "tests.checkpoints.save_sharded", folder]
    subprocess.run(command, cwd=ROOT, env=environment(OMP_NUM_THREADS="1"), check=True)
    return folder


@pytest.fixture
def copy(saved, tmp_path):
    return lambda name: shutil.copytree(saved / name, tmp_path / "copy")


def assert_refused(tmp_path, checkpoint, message):
    with pytest.raises(InvalidModel, match=message):
        run_import(tmp_path, checkpoint)
    assert not list((tmp_path / "ctr").glob("*"))


@pytest.mark.parametrize("layout", [*LAYOUTS, "dtensor", "torchrec_dtensor"])
@pytest.mark.parametrize("form", ["dcp", "per_rank"])
def test_every_layout_imports_exactly(saved, tmp_path, monkeypatch, form, layout):
    # Chunks of 7 rows start and end inside the ranks' blocks.
    monkeypatch.setattr("shardbag.store.packing._CHUNK_VALUES", 7 * 16)
    assert is_checkpoint(saved / form / layout)
    run_import(tmp_path, saved / form / layout)
    expected = {name: rows.numpy() for name, rows in seeded_rows().items()}
    np.testing.assert_equal(read_back(tmp_path / "ctr"), expected)


@pytest.mark.parametrize("form", ["dcp", "per_rank"])
def test_a_sharded_model_keeps_its_position_weights(saved, tmp_path, form):
    entry = {"name": "item", "feature_names": ["history"]}
    [item] = run_import(tmp_path, saved / form / "position_weighted", entry).tables
    assert item.table.position_weights == (tuple(POSITIONS.tolist()),)


@pytest.mark.parametrize("form", ["dcp", "per_rank"])
def test_sharded_zch_is_refused(saved, tmp_path, form):
    assert_refused(tmp_path, saved / form / "zch", "table 'user': .* sharded over 2 ranks")


@pytest.mark.parametrize("layout", ["table_wise", "row_wise", "dtensor", "torchrec_dtensor"])
def test_a_missing_rank_is_an_error(copy, tmp_path, layout):
    folder = copy(f"per_rank/{layout}")
    assert_refused(tmp_path, folder / "rank1.pt", "that of rank 0 is missing; give a folder")
    (folder / "rank1.pt").unlink()
    assert_refused(tmp_path, folder, "files of 2 ranks, and that of rank 1 is missing")


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("mixed/rank0.pt", "are not from two ranks of one checkpoint"),
        ("other_step/rank1.pt", "different copies of '.*genre.weight'"),
        ("column_wise/rank1.pt", "overlap"),
        ("with_optimizer/rank1.pt", "several tables are named"),
    ],
)
def test_files_of_different_checkpoints_are_not_joined(saved, copy, tmp_path, other, message):
    folder = copy("per_rank/mixed")
    shutil.copy(saved / "per_rank" / other, folder / "rank1.pt")
    assert_refused(tmp_path, folder, message)


def test_a_folder_of_whole_checkpoints_is_not_taken_for_ranks(tmp_path):
    run_import(tmp_path, {"emb_l.0.weight": seeded_rows()["user"]})
    shutil.copy(tmp_path / "model.pt", tmp_path / "later.pt")
    with pytest.raises(InvalidModel, match=r"2 checkpoint files, and later\.pt is not one rank's"):
        run_import(tmp_path, tmp_path)


@pytest.mark.parametrize(
    ("file", "kept", "message"),
    [
        ("__1_0.distcp", None, "lacks its file '__1_0.distcp'"),
        (".metadata", None, "without its .metadata"),
        ("__1_0.distcp", 0.6, r"__1_0\.distcp is truncated"),
        (".metadata", 0.6, r"\.metadata is truncated"),
    ],
)
def test_an_incomplete_distributed_checkpoint_is_refused(copy, tmp_path, file, kept, message):
    path = copy("dcp/row_wise") / file
    os.truncate(path, int(kept * path.stat().st_size)) if kept else path.unlink()
    assert_refused(tmp_path, path.parent, message)


def test_a_flipped_bit_in_a_chunk_is_noticed(copy, tmp_path):
    path = copy("dcp/row_wise") / "__1_0.distcp"
    flip_bit(path, path.read_bytes().index(seeded_rows()["item"][-1].numpy().tobytes()))
    assert_refused(tmp_path, path.parent, "is corrupt: the bytes of '.*item.weight'")


def test_code_in_the_metadata_is_never_run(copy, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = copy("dcp/row_wise")
    (folder / ".metadata").write_bytes(pickle.dumps(MakesAFolder()))
    with pytest.raises(InvalidModel, match="could run code"):
        run_import(tmp_path, folder, trust_pickle=True)
    assert not (tmp_path / "ran").exists()
