import json
import os
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import save_file

from shardbag.base.errors import InvalidModel
from shardbag.checkpoints.importer import import_checkpoint
from tests.store.models import read_back

RNG = np.random.default_rng(0)
TENSORS = {
    name: RNG.standard_normal(shape, np.float32)
    for name, shape in {
        "query.embedding_bags.user.weight": (9, 17),
        "query.embedding_bags.item.weight": (6, 3),
        "candidate.embedding_bags.item.weight": (6, 3),
        "towers.tag.weight": (4, 1),
        "head.weight": (2, 3),
        "head.bias": (2,),
    }.items()
}


@pytest.fixture
def run(tmp_path):
    def run(*tables, tensors=TENSORS, pooling="sum", **options):
        save_file(tensors, tmp_path / "model.safetensors")
        (tmp_path / "config.json").write_text(json.dumps({"tables": tables}))
        paths = tmp_path / "model.safetensors", tmp_path / "ctr"
        return import_checkpoint(
            *paths, config=tmp_path / "config.json", pooling=pooling, **options
        )

    return run


def test_the_config_picks_and_orders_tables_and_the_rest_is_reported(tmp_path, run):
    report = run(
        {"name": "tag"},
        {"name": "ad", "tensor": "candidate.embedding_bags.item.weight"},
        {"name": "user", "num_embeddings": 9, "embedding_dim": 17},
    )
    rows = read_back(tmp_path / "ctr")
    assert list(rows) == ["tag", "ad", "user"]
    np.testing.assert_array_equal(rows["tag"], TENSORS["towers.tag.weight"])
    np.testing.assert_array_equal(rows["ad"], TENSORS["candidate.embedding_bags.item.weight"])
    np.testing.assert_array_equal(rows["user"], TENSORS["query.embedding_bags.user.weight"])
    assert [t.name for t in report.skipped_tables] == ["query.embedding_bags.item.weight"]
    assert {t.name for t in report.skipped_others} == {"head.weight", "head.bias"}


def test_a_model_may_have_no_tables(tmp_path, run):
    assert run(pooling=None).manifest.version == 1
    assert read_back(tmp_path / "ctr") == {}


@pytest.mark.parametrize("dtype", ["fp16", "int8", "int4"])
def test_the_reported_error_is_the_real_one(tmp_path, run, dtype):
    rows = np.random.default_rng(1).standard_normal((40_000, 17), np.float32)
    told = []
    report = run(
        {"name": "a"}, tensors={"a": rows}, dtype=dtype, progress=lambda *pair: told.append(pair)
    )
    error = read_back(tmp_path / "ctr")["a"] - rows
    [item] = report.tables
    assert item.loss.max_error == np.abs(error).max() > 0
    assert item.loss.relative_error == pytest.approx(error.std() / rows.std(), rel=1e-2)
    assert len(told) > 1
    assert told[-1] == (item.table.nbytes, item.table.nbytes)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"name": "usr"}, "no table 'usr'; did you mean 'user'"),
        ({"name": "head"}, "no table 'head'"),
        ({"name": "item"}, "could be .*candidate.*query.*; say which with 'tensor'"),
        ({"name": "a", "tensor": "ag.weight"}, "no tensor 'ag.weight'"),
        ({"name": "a", "tensor": "head.bias"}, "a table has two dimensions"),
        ({"name": "user", "num_embeddings": 10}, "num_embeddings is 10, but it is 9"),
        ({"name": "user", "embedding_dim": 16}, "embedding_dim is 16, but it is 17"),
    ],
)
def test_a_config_that_does_not_fit_the_checkpoint_is_refused(tmp_path, run, entry, message):
    with pytest.raises(InvalidModel, match=message):
        run(entry)
    assert not (tmp_path / "ctr").exists()


def test_pooling_is_never_guessed(run):
    with pytest.raises(InvalidModel, match="table 'tag': its pooling is not stated"):
        run({"name": "user", "pooling": "mean"}, {"name": "tag"}, pooling=None)


def test_a_bad_value_late_in_a_table_adds_no_version(tmp_path, run):
    rows = np.ones((40_000, 16), np.float32)
    rows[39_999, 2] = np.nan
    with pytest.raises(InvalidModel, match="table 'a': row 39999, column 2 is nan"):
        run({"name": "a"}, tensors={"a": rows})
    assert os.listdir(tmp_path / "ctr") == []


def test_a_checkpoint_that_is_saved_over_meanwhile_is_refused(tmp_path, run):
    def save_again(_done, _total):
        save_file({name: rows + 1 for name, rows in TENSORS.items()}, path, {"step": "2"})

    path = tmp_path / "model.safetensors"
    with pytest.raises(InvalidModel, match="changed while it was being read"):
        run({"name": "user"}, {"name": "tag"}, progress=save_again)
    assert os.listdir(tmp_path / "ctr") == []


def test_a_table_is_never_in_memory_whole(tmp_path):
    rows = np.ones((2**17, 128), np.float32)
    save_file({"emb_l.0.weight": rows}, tmp_path / "model")
    tracemalloc.start()
    try:
        import_checkpoint(tmp_path / "model", tmp_path / "ctr", pooling="sum", dtype="int8")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < rows.nbytes / 4
