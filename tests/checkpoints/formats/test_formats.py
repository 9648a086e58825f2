"""Each way of saving a model is either read exactly, or refused with its cause."""

import argparse
import collections
import datetime
import json
import logging
import os
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.serialization import config as serialization_config
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

from shardbag.base.errors import InvalidModel
from shardbag.checkpoints.importer import import_checkpoint
from tests.store.models import flip_bit, read_back

DATA = Path(__file__).parents[4] / "shared/data"
SEED = torch.Generator().manual_seed(0)
TABLES = {"user": torch.randn(11, 8, generator=SEED), "item": torch.randn(7, 8, generator=SEED)}


def state(prefix="", change=lambda rows: rows):
    return {f"{prefix}embedding_bags.{name}.weight": change(rows) for name, rows in TABLES.items()}


def collection(**options):
    configs = [
        EmbeddingBagConfig(name=name, num_embeddings=len(t), embedding_dim=8, feature_names=[name])
        for name, t in TABLES.items()
    ]
    ebc = EmbeddingBagCollection(configs, **options)
    ebc.load_state_dict(state())
    return ebc


def saved(tmp_path, content, **options):
    torch.save(content, tmp_path / "model.pt", **options)
    return tmp_path / "model.pt"


def assert_imports(checkpoint, expected=TABLES, **options):
    target = checkpoint.parent / "imported"
    report = import_checkpoint(checkpoint, target, pooling="sum", **options)
    rows = read_back(target)
    assert rows.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(rows[name], values.float().numpy())
    return report


def assert_refused(checkpoint, message, **options):
    target = checkpoint.parent / "imported"
    with pytest.raises(InvalidModel, match=message) as refusal:
        import_checkpoint(checkpoint, target, pooling="sum", **options)
    assert "\n" not in str(refusal.value)
    assert not list(target.glob("*"))


def flat_views():
    user, item = torch.cat([torch.zeros(3, 8), *TABLES.values()])[3:].split([11, 7])
    return {"embedding_bags.user.weight": user, "embedding_bags.item.weight": item}


STATE_DICTS = {
    "plain": lambda: collection().state_dict(),
    "parameters": lambda: dict(collection().named_parameters()),
    "prefixed": lambda: state("_dmp_wrapped_module.module._orig_mod.sparse."),
    "wrapped": lambda: {"epoch": 3, "state_dict": state("model."), "lr_schedulers": []},
    "subclass_of_dict": lambda: collections.defaultdict(list, state()),
    "everyday_objects": lambda: {
        "hyper_parameters": {"tables": collection().embedding_bag_configs(), "loss": nn.BCELoss()},
        "args": argparse.Namespace(out=Path("runs"), seen={1}, day=datetime.date(2020, 1, 2)),
        "metrics": [np.float64(0.5), np.arange(3), b"raw", torch.device("cpu"), torch.float16],
        "random": [np.random.RandomState(0), np.random.default_rng(0), torch.get_rng_state()],
        "state_dict": state(),
    },
    "optimizer": lambda: {
        "optimizer": {f"state.{k}.momentum1": v + 1 for k, v in state().items()},
        "model": state(),
    },
    "sparse_optimizer": lambda: {"sum": [torch.eye(3).to_sparse()], "model": state()},
    "empty_tensors": lambda: {"a": torch.empty(0), "b": torch.empty(0, 4), **state()},
    "tied": lambda: {"head": TABLES["item"], "again": TABLES["item"], **state()},
    "views_of_one_storage": flat_views,
    "transposed": lambda: state(change=lambda rows: rows.T.contiguous().T),
    "strided": lambda: state(change=lambda rows: rows.repeat_interleave(2, 1)[:, 1::2]),
}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("form", STATE_DICTS)
def test_state_dicts(tmp_path, form, zipped):
    assert_imports(saved(tmp_path, STATE_DICTS[form](), _use_new_zipfile_serialization=zipped))


def test_a_large_transposed_table(tmp_path):
    rows = torch.randn(8, 700_000, generator=torch.Generator().manual_seed(1)).T
    assert_imports(saved(tmp_path, {"emb_l.0.weight": rows}), {"emb_l.0": rows})


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_an_archive_that_another_tool_repacked(tmp_path, compression):
    with (
        zipfile.ZipFile(saved(tmp_path, state())) as old,
        zipfile.ZipFile(tmp_path / "new.pt", "w", compression) as new,
    ):
        for name in reversed(old.namelist()):
            new.writestr(name, old.read(name))
    assert_imports(tmp_path / "new.pt")
    flip_bit(tmp_path / "new.pt", (tmp_path / "new.pt").read_bytes().index(b"data/1") + 40)
    with pytest.raises(InvalidModel, match="damaged" if compression else "is corrupt"):
        import_checkpoint(tmp_path / "new.pt", tmp_path / "other", pooling="sum")


def save_legacy(content, path):
    torch.save(content, path, _use_new_zipfile_serialization=False)


def save_compressed(content, path):
    torch.save(content, plain := path.with_suffix(".plain"))
    with zipfile.ZipFile(plain) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name), compresslevel=1)


@pytest.mark.parametrize("save", [torch.save, save_legacy, save_file])
@pytest.mark.parametrize(
    ("given", "stored"),
    [("float32", "fp32"), ("float16", "fp16"), ("bfloat16", "fp32"), ("float64", "fp32")],
)
def test_rows_keep_their_precision_whatever_the_file_is_called(tmp_path, save, given, stored):
    dtype, path = getattr(torch, given), tmp_path / "model.safetensors"
    save(state(change=lambda rows: rows.to(dtype)), path)
    report = assert_imports(path, {name: rows.to(dtype) for name, rows in TABLES.items()})
    assert {(item.table.dtype, item.loss.max_error) for item in report.tables} == {(stored, 0)}


def test_safetensors_with_an_index(tmp_path):
    folder = tmp_path / "set"
    folder.mkdir()
    files = {name: f"part-{i}.safetensors" for i, name in enumerate(state())}
    for name, rows in state().items():
        save_file({name: rows}, folder / files[name])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "part-1.safetensors").rename(tmp_path / "away")
    assert_refused(folder, r"part-1\.safetensors: No such file")
    (tmp_path / "away").rename(folder / "part-1.safetensors")
    assert_imports(folder)


@pytest.mark.parametrize("name", ["movielens", "criteo"])
def test_trained_models(tmp_path, name):
    if not (DATA / name).exists():
        pytest.skip(f"the trained models are not in {DATA}")
    import_checkpoint(DATA / name / "model.pt", tmp_path, config=DATA / name / "tables.yaml")
    weights = torch.load(DATA / name / "model.pt")
    tables = {key.split(".")[-2]: rows for key, rows in weights.items() if "embedding_bags" in key}
    np.testing.assert_equal(read_back(tmp_path), {k: v.numpy() for k, v in tables.items()})


@pytest.mark.parametrize("zipped", [True, False])
def test_code_in_a_pickle_is_never_run(tmp_path, monkeypatch, zipped):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    content = {**state(), "hook": MakesAFolder()}
    assert_refused(saved(tmp_path, content, _use_new_zipfile_serialization=zipped), "run code")
    assert not (tmp_path / "ran").exists()


REFUSED = {
    "module": (collection, r"pickled Python object \(torchrec.*EmbeddingBagCollection\)"),
    "name_twice": (lambda: {"a": {"b": TABLES["user"]}, "a.b": TABLES["item"]}, "two tensors"),
    "float8": (lambda: state(change=lambda rows: rows.to(torch.float8_e5m2)), "is float8_e5m2"),
    "negated": (lambda: state(change=torch._neg_view), "not stored as plain dense"),
    "meta": (lambda: state(change=lambda rows: rows.to("meta")), "holds no values"),
    "sparse": (lambda: state(change=lambda rows: rows.to_sparse()), "not stored as plain dense"),
    "integers": (lambda: state(change=lambda rows: rows.long()), "is int64"),
    "no_rows": (lambda: state(change=lambda rows: rows[:0]), "0 x 8, which holds nothing"),
    "averaged_copy": (lambda: {"model": state(), "ema": state()}, "several tables are named"),
    "dense_only": (lambda: nn.Linear(3, 3).state_dict(), "no embedding table is recognised"),
    "number": (lambda: 3, "no embedding table is recognised"),
}


@pytest.mark.parametrize("form", REFUSED)
def test_what_cannot_be_served_exactly_is_refused(tmp_path, form):
    make, message = REFUSED[form]
    assert_refused(saved(tmp_path, make()), message)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickled_module_is_imported_only_when_trusted(tmp_path, zipped):
    content = {"model": collection(), "epoch": 3}
    path = saved(tmp_path, content, _use_new_zipfile_serialization=zipped)
    assert_refused(path, "save only the tensors.*--trust-pickle")
    assert_imports(path, trust_pickle=True)


def test_a_trusted_module_is_refused_if_its_state_dict_would_lose_a_setting(tmp_path):
    model = nn.ModuleDict({"emb_l": nn.ModuleList([nn.EmbeddingBag(4, 2, padding_idx=0)])})
    assert_refused(saved(tmp_path, model), "'emb_l.0' has padding_idx set", trust_pickle=True)


def test_classes_that_a_pickle_names_are_never_built(tmp_path):
    class OpensAFile:
        def __reduce__(self):
            return logging.FileHandler, (str(tmp_path / "ran"),)

    assert_imports(saved(tmp_path, {**state(), "log": OpensAFile()}))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("save", [torch.save, save_legacy, save_compressed])
def test_a_table_is_never_in_memory_whole(tmp_path, save):
    save({"emb_l.0.weight": torch.ones(2**16, 256)}, tmp_path / "model.pt")
    tracemalloc.start()
    try:
        import_checkpoint(tmp_path / "model.pt", tmp_path / "ctr", pooling="sum")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2**26 / 3


@pytest.mark.parametrize("save", [torch.save, save_legacy, save_file])
@pytest.mark.parametrize("kept", [0.1, 0.6, 0.99])
def test_a_truncated_file_is_refused(tmp_path, save, kept):
    save(state(), tmp_path / "model")
    os.truncate(tmp_path / "model", int(kept * (tmp_path / "model").stat().st_size))
    assert_refused(tmp_path / "model", "truncated")


@pytest.mark.parametrize(
    ("place", "message"),
    [
        (TABLES["item"].numpy().tobytes(), "is corrupt: the bytes of 'embedding_bags.item.weight'"),
        (b"item.weight", "its list of tensors does not match its checksum"),
    ],
    ids=["rows", "pickle"],
)
def test_a_flipped_bit_in_a_state_dict_is_noticed(tmp_path, place, message):
    path = saved(tmp_path, state())
    flip_bit(path, path.read_bytes().index(place))
    assert_refused(path, message)


def test_a_state_dict_saved_without_checksums(tmp_path):
    # Undoing a monkeypatch would leave torch's config without the setting, for every later test.
    with serialization_config.patch("save.compute_crc32", False):
        path = saved(tmp_path, state())
    with zipfile.ZipFile(path) as archive:
        assert not any(record.CRC for record in archive.infolist())
    assert_imports(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"tables: []\n", "is not a checkpoint"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_other_files_are_refused(tmp_path, content, message):
    (tmp_path / "model.pt").write_bytes(content)
    assert_refused(tmp_path / "model.pt", message)
