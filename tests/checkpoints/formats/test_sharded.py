"""Distributed checkpoints and per-rank files, as two real ranks save them."""

import json
import os
import pickle
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from shardbag.base.errors import InvalidModel
from shardbag.checkpoints.draft import draft_config
from shardbag.checkpoints.formats.detect import is_checkpoint, open_checkpoint
from tests.checkpoints.models import POSITIONS, run_import, seeded_rows
from tests.store.models import flip_bit, read_back
from tests.support.cluster import ROOT, environment

LAYOUTS = ["table_wise", "row_wise", "column_wise", "mixed", "with_optimizer"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    command = [sys.executable, "-m", "tests.checkpoints.formats.save_sharded", folder]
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
@pytest.mark.parametrize("form", ["dcp", "no_collectives", "per_rank"])
def test_every_layout_imports_exactly(saved, tmp_path, monkeypatch, form, layout):
    # Chunks of 7 rows start and end inside the ranks' blocks.
    monkeypatch.setattr("shardbag.store.packing._CHUNK_VALUES", 7 * 16)
    assert is_checkpoint(saved / form / layout)
    run_import(tmp_path, saved / form / layout)
    expected = {name: rows.numpy() for name, rows in seeded_rows().items()}
    np.testing.assert_equal(read_back(tmp_path / "ctr"), expected)


@pytest.mark.parametrize("form", ["dcp", "no_collectives", "per_rank"])
def test_a_sharded_model_keeps_its_position_weights(saved, tmp_path, form):
    entry = {"name": "item", "feature_names": ["history"]}
    [item] = run_import(tmp_path, saved / form / "position_weighted", entry).tables
    assert item.table.position_weights == (tuple(POSITIONS.tolist()),)


@pytest.mark.parametrize("form", ["dcp", "no_collectives", "per_rank"])
def test_sharded_zch_needs_its_input_hash_size(saved, tmp_path, form):
    assert_refused(tmp_path, saved / form / "zch", "'user': .* 2 ranks.* pass --input-hash-size")
    [user] = run_import(tmp_path, saved / form / "zch", input_hash_size=1000).tables
    assert len(user.table.keyed.default_rows) == 2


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


@pytest.mark.parametrize("layout", ["table_wise", "row_wise", "dtensor", "torchrec_dtensor"])
@pytest.mark.parametrize(
    ("lost", "message"),
    [
        ("__0*", r"lacks __0\.metadata"),
        ("__1.metadata", r"lacks __1\.metadata; rank 1 did not finish"),
        ("__1_0.distcp", "lacks its file '__1_0.distcp'"),
        ("__1*", "do not hold all of '.*weight'; those of rank 1 are missing"),
    ],
)
def test_a_gap_in_the_ranks_metadata_is_refused(copy, tmp_path, layout, lost, message):
    folder = copy(f"no_collectives/{layout}")
    for path in list(folder.glob(lost)):
        path.unlink()
    assert_refused(tmp_path, folder, message)


@pytest.mark.parametrize(
    ("other", "message"),
    [("other_step", "different copies of '.*genre.weight'"), ("column_wise", "another save")],
)
def test_ranks_metadata_of_different_saves_is_not_merged(saved, copy, tmp_path, other, message):
    folder = copy("no_collectives/mixed")
    for path in (saved / "no_collectives" / other).glob("__1*"):
        shutil.copy(path, folder)
    assert_refused(tmp_path, folder, message)


def test_stale_metadata_of_the_other_kind_of_save_is_refused(saved, copy, tmp_path):
    folder = copy("no_collectives/table_wise")
    shutil.copy(saved / "dcp/row_wise/.metadata", folder)
    assert_refused(tmp_path, folder, "remove the metadata of the earlier save")
    assert_refused(tmp_path, folder / "__0.metadata", "give its folder")
    (folder / ".metadata").unlink()
    [note] = assert_whole(tmp_path, folder).notes
    assert note.startswith("merged the metadata of 2 ranks")


def test_both_kinds_of_metadata_are_read_where_they_agree(saved, copy, tmp_path):
    folder = copy("no_collectives/row_wise")
    whole, other = (pickle.loads((folder / f"__{n}.metadata").read_bytes()) for n in (0, 1))
    whole.storage_data |= other.storage_data
    for name, entry in other.state_dict_metadata.items():
        whole.state_dict_metadata[name].chunks += entry.chunks
    (folder / ".metadata").write_bytes(pickle.dumps(whole))
    assert assert_whole(tmp_path, folder).notes == ()


def test_one_file_of_a_distributed_checkpoint_is_refused(saved, tmp_path):
    assert_refused(tmp_path, saved / "dcp/row_wise/__0_0.distcp", "give its folder")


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


def assert_whole(tmp_path, checkpoint):
    report = run_import(tmp_path, checkpoint)
    expected = {name: rows.numpy() for name, rows in seeded_rows().items()}
    np.testing.assert_equal(read_back(tmp_path / "ctr"), expected)
    return report


def renamed(folder):
    """The ranks' safetensors files, under names that say nothing."""
    files = sorted(folder.iterdir())
    return [path.rename(folder / f"{'ab'[i]}.safetensors") for i, path in enumerate(files)]


@pytest.mark.parametrize("layout", ["table_wise", "row_wise", "mixed", "dtensor", "two_files"])
def test_safetensors_of_each_rank_import_only_as_a_folder(saved, tmp_path, layout):
    folder = saved / "hf" / layout
    files = list(folder.iterdir())
    assert len(files) >= 2
    for path in files:
        assert_refused(tmp_path, path, f"give the folder {re.escape(str(folder))},")
    [note] = assert_whole(tmp_path, folder).notes
    assert "nothing would show that the last rank's are missing" in note


def test_safetensors_of_each_rank_are_told_by_their_offsets(copy, tmp_path):
    folder = copy("hf/dtensor")
    first, second = renamed(folder)
    assert_refused(tmp_path, first, "only one part of a checkpoint")
    assert_refused(tmp_path, second, "only one part of a checkpoint")
    assert_whole(tmp_path, folder)


def test_a_gap_between_blocks_shows_a_missing_rank(copy, tmp_path):
    folder = copy("hf/row_wise")
    renamed(folder)[0].unlink()
    assert_refused(tmp_path, folder, "a rank's part is missing")
    with pytest.raises(InvalidModel, match="a rank's part is missing"):
        draft_config(open_checkpoint(folder).tensors)


@pytest.mark.parametrize(
    ("layout", "lost", "message"),
    [
        ("table_wise", "shard-00001-*", "that of rank 0 is missing"),
        ("two_files", "*-00002-of-*", "in 2 parts, and part 2 is missing"),
    ],
)
def test_names_show_a_missing_file(copy, tmp_path, layout, lost, message):
    folder = copy(f"hf/{layout}")
    for path in list(folder.glob(lost)):
        path.unlink()
    assert_refused(tmp_path, folder, message)


def test_a_stale_file_of_a_further_rank_is_refused(saved, copy, tmp_path):
    folder, name = copy("hf/row_wise"), "shard-0000{}-model-00001-of-00001.safetensors"
    shutil.copy(saved / "hf/mixed" / name.format(2), folder / name.format(3))
    assert_refused(tmp_path, folder, "parts that overlap")


def test_consolidated_safetensors_are_taken_before_the_ranks_files(saved, tmp_path):
    report = assert_whole(tmp_path, saved / "hf/consolidated")
    assert report.notes == ("read 'model.safetensors.index.json', and left 'sharded/'",)


def test_ranks_that_wrote_over_each_others_file_are_noticed(copy, tmp_path):
    folder = copy("hf/consolidated")
    # Without save_distributed, every rank writes this name, and the index counts all their bytes.
    path = min((folder / "sharded").iterdir()).replace(folder / "model-00001-of-00001.safetensors")
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    index["weight_map"] = {"embeddings.user.weight": path.name}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    for checkpoint in folder, path:
        assert_refused(tmp_path, checkpoint, "save with `save_distributed=True`")
