"""A checkpoint in several files is read whole, and a choice among several is refused or stated."""

import json
import re

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file, save_model
from torch import nn
from torch.distributed.checkpoint.filesystem import SerializationFormat

from shardbag.base.errors import InvalidModel
from tests.checkpoints.models import run_import, seeded_rows
from tests.checkpoints.test_commands import shardbag
from tests.store.models import read_back

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
ROWS = seeded_rows({"a": (5, 4), "b": (3, 4)})
A, B = STATE_NAMES = [f"embedding_bags.{name}.weight" for name in ROWS]
STATE = dict(zip(STATE_NAMES, ROWS.values(), strict=True))
OTHER = {name: rows + 1 for name, rows in STATE.items()}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "saved").mkdir()
    return tmp_path / "saved"


def save(content, path):
    path.parent.mkdir(exist_ok=True)
    (save_file if path.suffix == ".safetensors" else torch.save)(content, path)
    return path


def save_parts(folder, name="model-0000{}-of-00002.bin", index=None, state=STATE, **metadata):
    files = {key: name.format(number) for number, key in enumerate(state, 1)}
    if index:
        (folder / index).write_text(json.dumps({"metadata": metadata, "weight_map": files}))
    return [save({key: state[key]}, folder / file) for key, file in files.items()]


def assert_imports(folder, checkpoint=None, expected=ROWS):
    report = run_import(folder.parent, checkpoint or folder)
    np.testing.assert_equal(
        read_back(folder.parent / "ctr"), {name: rows.numpy() for name, rows in expected.items()}
    )
    return report


def assert_refused(folder, message, checkpoint=None):
    with pytest.raises(InvalidModel, match=message):
        run_import(folder.parent, checkpoint or folder)
    with pytest.raises(InvalidModel, match=message):
        shardbag("inspect", checkpoint or folder)


def assert_notes(folder, note, checkpoint=None):
    """Both commands print the note, and the tables are those of STATE."""
    checkpoint = checkpoint or folder
    assert f"# Note: {note}" in shardbag("inspect", checkpoint)
    assert f"Note: {note}" in shardbag("import", checkpoint, folder.parent / "ctr", "--pooling=sum")
    np.testing.assert_equal(read_back(folder.parent / "ctr")["a"], ROWS["a"].numpy())


@pytest.mark.parametrize(
    ("name", "index"),
    [
        ("pytorch_model-0000{}-of-00002.bin", "pytorch_model.bin.index.json"),
        ("model.fp16-0000{}-of-00002.safetensors", "model.safetensors.index.fp16.json"),
        ("part{}.safetensors", "model.safetensors.index.json"),
        ("model-0000{}-of-00002.safetensors", None),
        ("pytorch_model-0000{}-of-00002.bin", None),
    ],
)
def test_parts_import_together_and_never_alone(folder, name, index):
    first, second = save_parts(folder, name, index)
    assert assert_imports(folder).notes == ()
    if index:
        assert_imports(folder, folder / index)
    for path in first, second:
        assert_refused(
            folder, re.escape(str(folder / index if index else f"folder {folder}")), path
        )
    second.unlink()
    assert_refused(folder, "No such file" if index else "part 2 is missing")


def test_an_index_that_disagrees_with_its_parts(folder):
    _, second = save_parts(folder, index="pytorch_model.bin.index.json")
    save({A: STATE[A]}, second)
    assert_refused(folder, f"says that '{B}' is in {second.name}, but it is not there")
    save({B: STATE[B], "embedding_bags.c.weight": ROWS["a"]}, second)
    with pytest.raises(InvalidModel, match=r"table 'c'.* is not listed in .*index\.json"):
        run_import(folder.parent, folder)
    report = run_import(folder.parent, folder, {"name": "b"})
    assert [tensor.name for tensor in report.skipped_tables] == [A, "embedding_bags.c.weight"]


@pytest.mark.parametrize("index", ["pytorch_model.bin.index.json", None])
def test_a_tensor_in_two_parts_must_be_the_same_in_both(folder, index):
    _, second = save_parts(folder, index=index)
    save(STATE, second)
    assert_imports(folder)
    for rows, message in (OTHER[A], "different copies"), (STATE[A][:2], "overlap"):
        save({**STATE, A: rows}, second)
        with pytest.raises(InvalidModel, match=message):
            run_import(folder.parent, folder)


@pytest.mark.parametrize(
    "other",
    ["model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "checkpoint-9/a.pt"],
)
def test_what_is_left_beside_an_index_is_named(folder, other):
    save_parts(folder, "part{}.safetensors", "model.safetensors.index.json")
    save(OTHER, folder / other)
    left = other.removesuffix("a.pt")
    assert_notes(folder, f"read 'model.safetensors.index.json', and left '{left}'.")


def test_safetensors_are_taken_before_the_same_model_as_pickles(folder):
    save_parts(folder, "part{}.safetensors", "model.safetensors.index.json")
    save_parts(folder, index="pytorch_model.bin.index.json", state=OTHER)
    assert_notes(folder, "read 'model.safetensors.index.json', and left 'pytorch_model.bin.index")


def test_what_is_left_beside_a_distributed_checkpoint_is_named(folder):
    dcp.save(STATE, checkpoint_id=folder, no_dist=True)
    save(OTHER, folder / "later.pt")
    assert_notes(folder, "read '.metadata', '__0_0.distcp', and left 'later.pt'.")


def test_a_trainers_own_files_are_not_taken_for_the_model(folder):
    save(STATE, folder / "model.safetensors")
    save({"state": {}}, folder / "optimizer.pt")
    save({"seed": 1}, folder / "training_args.bin")
    assert_notes(folder, "read 'model.safetensors', and left 'optimizer.pt', 'training_args.bin'.")


@pytest.mark.parametrize("other", ["model.fp16.safetensors", "pytorch_model.bin"])
def test_a_folder_with_two_whole_models_is_refused(folder, other):
    save(STATE, folder / "model.safetensors")
    save(OTHER, folder / other)
    assert_refused(folder, f"holds 2 checkpoint files.*'{other}'.*name one file")
    assert assert_imports(folder, folder / "model.safetensors").notes == ()


def test_a_folder_with_two_sets_of_parts_is_refused(folder):
    save_parts(folder, "a-0000{}-of-00002.safetensors")
    save_parts(folder, "b-0000{}-of-00002.safetensors", state=OTHER)
    assert_refused(folder, "holds 4 checkpoint files")
    save_parts(folder, "a-0000{}-of-00002.safetensors", "a.safetensors.index.json")
    save_parts(folder, "b-0000{}-of-00002.safetensors", "b.safetensors.index.json", OTHER)
    assert_refused(folder, "name one: 'a.safetensors.index.json', 'b.safetensors.index.json'$")


def test_a_variant_is_not_taken_before_the_model_itself(folder):
    save_parts(folder, "half{}.safetensors", "model.safetensors.index.fp16.json", OTHER)
    save(STATE, folder / "model.safetensors")
    assert_refused(folder, "name one: 'model.safetensors', 'model.safetensors.index.fp16.json'$")


def test_a_folder_of_checkpoints_lists_them(folder):
    for step in 5, 10:
        save(STATE, folder / f"checkpoint-{step}" / "model.safetensors")
    assert_refused(folder, "name one of the folders in it: 'checkpoint-10/', 'checkpoint-5/'")


@pytest.mark.parametrize("name", ["rank{}.pt", "consolidated.0{}.pth", "mp_rank_0{}/model.pt"])
def test_plain_files_of_other_ranks_are_named(folder, name):
    first = save(STATE, folder / name.format(0))
    assert assert_imports(folder, first).notes == ()
    save(OTHER, folder / name.format(1))
    other = name.format(1).removesuffix("model.pt")
    assert_notes(folder, f"left what other ranks saved ('{other}')", first)


def test_a_model_parallel_rank_of_deepspeed_is_refused(folder):
    path = folder / "mp_rank_00_model_states.pt"
    assert_imports(folder, save({"module": STATE, "mp_world_size": 1, "dp_world_size": 4}, path))
    save({"module": STATE, "mp_world_size": 2, "dp_world_size": 2}, path)
    assert_refused(folder, "one of DeepSpeed's 2 model-parallel ranks", path)


def test_whole_safetensors_from_torchs_writer(folder):
    dcp.save(STATE, storage_writer=dcp.HuggingFaceStorageWriter(str(folder)), no_dist=True)
    for checkpoint in folder, folder / "model-00001-of-00001.safetensors":
        assert assert_imports(folder, checkpoint).notes == ()


@pytest.mark.parametrize("text", ["{", "3", json.dumps({A: {"saved_offsets": [-1, 0]}})])
def test_offsets_that_cannot_be_read_are_not_passed_over(folder, text):
    save_file(STATE, folder / "model.safetensors", {"DCP_SHARDING_INFO": text})
    assert_refused(folder, "does not say where its tensors belong")


def test_a_distributed_checkpoint_of_safetensors_is_refused_as_such(folder):
    writer = dcp.FileSystemWriter(folder, serialization_format=SerializationFormat.SAFETENSORS)
    dcp.save(STATE, storage_writer=writer, no_dist=True)
    assert_refused(folder, "saved as SerializationFormat.SAFETENSORS")


def test_tied_tables_that_safetensors_saves_once(folder):
    tables = nn.ModuleDict({name: nn.Embedding.from_pretrained(ROWS["a"]) for name in "abc"})
    path = folder / "model.safetensors"
    save_model(nn.ModuleDict({"embeddings": tables}), path, {"best": "embeddings.a.weight"})
    report = assert_imports(folder, path, dict.fromkeys("abc", ROWS["a"]))
    assert [item.table.name for item in report.tables] == ["a", "b", "c"]
    assert not report.skipped_others
    assert_notes(folder, "'embeddings.b.weight' is saved only as sharing memory with 'embeddings.a")


def test_tied_tables_that_an_index_names(folder):
    save_parts(folder, index="pytorch_model.bin.index.json", **{"embedding_bags.c.weight": B})
    assert_imports(folder, expected=ROWS | {"c": ROWS["b"]})
