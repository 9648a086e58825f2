import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from shardbag import InvalidModel, hash_strings, publish, publish_update
from shardbag.model.keys import KEY_RANGE
from shardbag.model.plan import Piece
from shardbag.planner.planner import make_plan
from shardbag.store import datafile
from shardbag.store.arrays import given
from shardbag.store.compact import compact
from shardbag.store.directory import ModelDirectory
from shardbag.store.keyed import sorting
from shardbag.store.rows import map_pieces
from tests.support.cluster import environment
from tests.support.keyed import stored_table

ROWS = np.arange(12, dtype=np.float32).reshape(3, 4)
NAN = np.where(ROWS == 6, np.nan, ROWS)


@pytest.mark.parametrize(
    "table",
    [
        ([7, -1, 9], ROWS.tolist()),
        [np.array([7, 2**64 - 1, 9], np.uint64), ROWS.astype(np.float64)],
        (torch.tensor([7, -1, 9], dtype=torch.int32), torch.tensor(ROWS, requires_grad=True)),
        (np.array([7, -1, 9], object), torch.tensor(ROWS).bfloat16()),
        ((7, -1, 9), np.asfortranarray(ROWS)),
    ],
)
def test_lists_arrays_and_tensors_give_one_table(tmp_path, table):
    assert publish(tmp_path, {"item": table}, pooling="sum") == 1
    assert stored_table(tmp_path, "item") == dict(zip([7, -1, 9], ROWS.tolist(), strict=True))


def test_an_option_is_for_all_the_tables_that_it_applies_to_or_for_some(tmp_path):
    tables = {"sku": (["a", "b", "c"], ROWS), "user": ([], ROWS[:0]), "two": ROWS[:2].tolist()}
    publish(
        tmp_path,
        tables | {"half": ROWS.astype(np.float16)},
        pooling={"sku": "sum", "user": "mean", "two": "none", "half": "sum"},
        unknown={"sku": "default"},
        default_row=[1, 2, 3, 4],
        expected_keys={"user": 10**6},
        feature_names={"sku": ["seen", "bought"]},
        ids="modulo",
    )
    sku, user, two, half = ModelDirectory(tmp_path).newest().schema.tables
    assert (sku.keyed.key_type, sku.keyed.default_rows) == ("string", ((1, 2, 3, 4),))
    assert (user.keyed.unknown, user.num_embeddings, sku.feature_names[1]) == (
        "error",
        10**6,
        "bought",
    )
    assert (two.keyed, two.ids, two.num_embeddings, half.dtype) == (None, "modulo", 2, "fp16")


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (([1, 2, 1], ROWS), {}, "'item': key 1 is given twice"),
        (
            ([-1, 2, 2**64 - 1], ROWS),
            {},
            r"key -1 \(unsigned, 18446744073709551615\) is given twice",
        ),
        ((["a", "b", "a"], ROWS), {}, "key 'a' is given twice"),
        ((["a", "b", "c"], NAN), {}, "key 'b', column 2 is nan"),
        ((["a", None, "c"], ROWS), {}, "None is not a string"),
        (([1.0, 2.0, 3.0], ROWS), {}, "1.0 is not a 64-bit integer"),
        (("abc", ROWS), {}, "must be a flat array"),
        (({1, 2, 3}, ROWS), {}, "must be a flat array"),
        (([1, 2], ROWS), {}, "has 2 keys, but 3 rows"),
        (([], []), {}, r"shape \(0, dim\)"),
        (([1, 2, 3], ROWS), {"key_type": "string"}, "has string keys, but was given key 1"),
        (([1, 2, 3], ROWS), {"unknown": "zero"}, "unknown is 'zero'"),
        (([1, 2, 3], ROWS), {"unknown": "default"}, "needs a default_row"),
        (([1, 2, 3], ROWS), {"default_row": ROWS[0]}, "only with unknown: default"),
        (([1, 2, 3], ROWS), {"unknown": "default", "default_row": [1]}, "has 1 values"),
        (([1, 2, 3], ROWS), {"unknown": "default", "default_row": NAN[1]}, "NaN"),
        (
            ([1, 2, 3], ROWS),
            {"unknown": "default", "default_row": [1e9] * 4, "dtype": "int8"},
            "the default row, column 0",
        ),
        (([1, 2, 3], ROWS), {"expected_keys": 0}, "expected_keys must be a count above 0"),
        (([1, 2, 3], ROWS), {"ids": {"item": "modulo"}}, "ids must be 'keyed'"),
        (([1, 2, 3], ROWS), {"pooling": None}, "say how it is pooled"),
        (([1, 2, 3], ROWS), {"dtype": {"itme": "int8"}}, "dtype names table 'itme'"),
        (([1, 2, 3], ROWS), {"feature_names": "item"}, "must be a list of names"),
        (ROWS, {"unknown": "zeros"}, "applies to none of the tables"),
        (ROWS, {"ids": "zch"}, "ids must be 'exact' or"),
        (NAN, {}, "row 1, column 2 is nan"),
    ],
)
def test_a_bad_table_is_refused_and_adds_nothing(tmp_path, table, options, message):
    with pytest.raises(InvalidModel, match=message):
        publish(tmp_path, {"good": ROWS, "item": table}, **{"pooling": "sum"} | options)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("tables", "delete", "message"),
    [
        ({"sku": (["a"], ROWS[:1])}, {"sku": ["b", "a"]}, "key 'a' is both written and deleted"),
        ({"sku": (["a", "b", "a"], ROWS)}, {}, "key 'a' is given twice"),
        ({"sku": ([1], ROWS[:1])}, {}, "has string keys, but was given key 1"),
        ({}, {"user": ["1"]}, "has int64 keys, but was given key '1'"),
        ({}, {"sku": "abc"}, "must be a flat array"),
        ({"user": ([1, 5, 3], NAN)}, {}, "key 5, column 2 is nan"),
        ({"user": ([1], ROWS)}, {}, r"1 keys need rows of shape \(1, 4\)"),
        ({}, {"plain": [0]}, "not keyed, so its rows cannot be deleted"),
        ({}, {"nothing": [0]}, "no table 'nothing'"),
        ({}, [1], "delete is a dict"),
    ],
)
def test_a_bad_update_is_refused_whole(tmp_path, tables, delete, message):
    start = {"sku": (np.array([], str), ROWS[:0]), "user": ([], ROWS[:0]), "plain": ROWS}
    publish(tmp_path, start, pooling="sum")
    with pytest.raises(InvalidModel, match=message):
        publish_update(tmp_path, tables, delete=delete)
    assert ModelDirectory(tmp_path).versions() == [1]


def test_two_strings_with_one_hash_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(given, "hash_strings", lambda texts: hash_strings([t[0] for t in texts]))
    with pytest.raises(InvalidModel, match="key 'ab' and key 'ac' have one hash"):
        publish(tmp_path, {"sku": (["ab", "b", "ac"], ROWS)}, pooling="sum")


def test_sorting_and_compacting_across_runs_and_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(sorting, "RUN_BYTES", 2**19)
    monkeypatch.setattr(datafile, "BLOCK_BYTES", 2**13)
    keys = np.arange(20_000) << 40
    rows = np.arange(len(keys), dtype=np.float32)[:, None].repeat(60, axis=1)
    publish(tmp_path, {"item": (keys, rows)}, pooling="sum")
    publish_update(tmp_path, {"item": (keys[:99] + 1, rows[:99])}, delete={"item": {0, 5, 1 << 40}})
    directory = ModelDirectory(tmp_path)
    manifest = compact(directory)
    expected = {
        key: [float(key >> 40)] * 60 for key in [*keys[2:].tolist(), *(keys[:99] + 1).tolist()]
    }
    assert stored_table(tmp_path, "item") == expected
    assert manifest.data.size - len(expected) * 240 <= 10 * len(expected) + 2048
    assert len(load_file(tmp_path / manifest.data_path)["keys.item"]) == len(expected)

    pieces = make_plan(manifest.schema, 7).pieces
    counts = [map_pieces(directory, manifest, [piece]).row_counts[0] for piece in pieces]
    assert sum(counts) == len(expected) and max(counts) < 1.1 * min(counts)
    with pytest.raises(InvalidModel, match=f"key {5 << 40} is given twice"):
        publish(tmp_path, {"item": (np.append(keys[:-1], 5 << 40), rows)}, pooling="sum")


@pytest.mark.parametrize("part", ["keys", "key_directory", "rows"])
def test_a_shard_checks_its_own_range_and_no_other(tmp_path, monkeypatch, part):
    monkeypatch.setattr(datafile, "BLOCK_BYTES", 256)
    publish(tmp_path, {"item": (np.arange(4000), np.ones((4000, 4)))}, pooling="sum")
    manifest = (directory := ModelDirectory(tmp_path)).newest()
    extent = manifest.data.parts[part]["item"]
    with (tmp_path / manifest.data_path).open("r+b") as file:
        file.seek(extent.offset + extent.size * 3 // 4)
        file.write(b"damage")
    map_pieces(directory, manifest, [Piece("item", 0, KEY_RANGE // 2, 0)])
    with pytest.raises(InvalidModel, match=r"corrupt: .* of table 'item'"):
        map_pieces(directory, manifest, [Piece("item", KEY_RANGE // 2, KEY_RANGE, 1)])


def test_a_directory_that_does_not_match_its_keys_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(datafile, "directory_of", lambda source: [np.array([0, 0, 0, 0, 16])])
    publish(tmp_path, {"item": (np.arange(16), np.ones((16, 4)))}, pooling="sum")
    directory = ModelDirectory(tmp_path)
    with pytest.raises(InvalidModel, match="do not match their directory"):
        map_pieces(directory, directory.newest(), [Piece("item", 0, KEY_RANGE, 0)])


@pytest.mark.parametrize(
    ("options", "flag", "ranges"),
    [
        ({}, "auto", [(0, 1), (1, 2), (2, 3), (3, 4)]),
        ({}, "table_wise", [(0, 4)]),
        ({"expected_keys": 100, "sharding": "data_parallel"}, "auto", [(0, 4)] * 4),
        ({"expected_keys": 2**30, "sharding": "table_wise"}, "auto", [(0, 2), (2, 4)]),
    ],
)
def test_pieces_are_even_ranges_however_few_the_keys(tmp_path, options, flag, ranges):
    publish(tmp_path, {"item": (np.arange(5), np.ones((5, 4)))}, pooling="sum", **options)
    schema = ModelDirectory(tmp_path).newest().schema
    (plan := make_plan(schema, 4, sharding=flag)).check(schema)
    assert [(4 * p.start / KEY_RANGE, 4 * p.stop / KEY_RANGE) for p in plan.pieces] == ranges


def test_publishing_needs_neither_torch_nor_grpc(tmp_path):
    script = (
        "import sys; sys.modules['torch'] = sys.modules['grpc'] = None; import shardbag;"
        "shardbag.publish(sys.argv[1], {'a': (['x'], [[1.0]]), 'b': [[2.0]]}, pooling='sum');"
        "shardbag.publish_update(sys.argv[1], delete={'a': ['x']})"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], env=environment(), check=True)
    assert ModelDirectory(tmp_path).versions() == [1, 2]
