"""The forms in which `publish` and `publish_update` take keys and rows."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

from shardbag import InvalidModel, hash_strings, publish, publish_update
from shardbag.store.compact import compact
from shardbag.store.directory import ModelDirectory
from tests.support.keyed import stored_table

ROWS = np.arange(12, dtype=np.float32).reshape(3, 4)
TEXTS = ["a", "a\0", "é"]


def table_of(keys, rows=ROWS):
    return dict(zip(keys, rows.tolist(), strict=True))


@pytest.mark.parametrize(
    "column",
    [
        pl.Series,
        lambda texts: pl.Series(texts, dtype=pl.Categorical),
        pa.array,
        lambda texts: pa.chunked_array([texts[:1], texts[1:]], pa.large_string()),
        lambda texts: pd.Series(texts, index=range(len(texts), 0, -1)),
        lambda texts: dict.fromkeys(texts).keys(),
    ],
)
def test_string_keys_from_a_column(tmp_path, column):
    hashes = hash_strings(TEXTS).tolist()
    assert hash_strings(column(TEXTS)).tolist() == hashes
    publish(tmp_path, {"sku": (column(TEXTS), ROWS)}, pooling="sum")
    assert stored_table(tmp_path, "sku") == table_of(hashes)
    publish_update(tmp_path, delete={"sku": column(TEXTS[1:])})
    compact(ModelDirectory(tmp_path))
    assert stored_table(tmp_path, "sku") == table_of(hashes[:1], ROWS[:1])


def test_an_array_of_bytes_is_utf_8(tmp_path):
    publish(tmp_path, {"sku": (np.array([b"a", b"", "é".encode()]), ROWS)}, pooling="sum")
    assert stored_table(tmp_path, "sku") == table_of(hash_strings(["a", "", "é"]).tolist())


@pytest.mark.parametrize(
    ("keys", "key_type"),
    [
        (pl.Series([], dtype=pl.String), "string"),
        (pa.array([], pa.string()), "string"),
        (pl.Series([], dtype=pl.Int64), "int64"),
        (pa.array([], pa.int64()), "int64"),
    ],
)
def test_an_empty_column_keeps_its_type(tmp_path, keys, key_type):
    publish(tmp_path, {"item": (keys, ROWS[:0])}, pooling="sum")
    assert ModelDirectory(tmp_path).newest().schema.tables[0].keyed.key_type == key_type


@pytest.mark.parametrize(
    "rows",
    [
        pd.Series(list(ROWS), index=[2, 0, 1]),
        pl.Series(ROWS.tolist()),
        pl.Series(ROWS),
        pl.DataFrame(ROWS),
        pa.chunked_array([ROWS[:1].tolist(), ROWS[1:].tolist()]),
        pa.FixedShapeTensorArray.from_numpy_ndarray(ROWS),
        dict(enumerate(ROWS)).values(),
    ],
)
def test_rows_from_a_dataframe_or_a_dict(tmp_path, rows):
    publish(tmp_path, {"item": (pl.Series([7, -1, 9]), rows), "plain": rows}, pooling="sum")
    update = dict.fromkeys([2, 1, 0]).keys(), rows
    publish_update(tmp_path, {"item": update, "plain": update})
    compact(ModelDirectory(tmp_path))
    assert stored_table(tmp_path, "item") == table_of([7, -1, 9]) | table_of([2, 1, 0])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (([2, 1, 0], np.array([0.1, 0.2, 0.3])), r"shape \[3\], .* reshape\(-1, 1\)"),
        (([2, 1, 0], [0.1, 0.2, 0.3]), "reshape"),
        (([2, 1, 0], torch.ones(3)), "reshape"),
        (([2, 1, 0], torch.eye(3).to_sparse()), "to_dense"),
        (torch.eye(3).to_sparse(), "to_dense"),
        (([1, 2], pl.Series([[1.0, 2.0], [3.0]])), "row 0 has 2 values, and row 1 has 1"),
        (([1, 2], pa.array([[1.0, 2.0], None])), "row 1 has 0"),
        (([1, 2], pa.array([[1.0, 2.0], [3.0, None]])), "key 2, column 1 is nan"),
        (([1, 2], pd.Series(["1", "2"])), "must be floats"),
        ((pl.Series(["a", None, "c"]), ROWS), "None is not a string"),
        ((np.array([b"a", b"b", b"\xff"]), ROWS), "table 'item': .* is not UTF-8 text"),
    ],
)
def test_other_forms_are_refused(tmp_path, table, message):
    with pytest.raises(InvalidModel, match=message):
        publish(tmp_path, {"item": table}, pooling="sum")


@pytest.mark.parametrize(
    "ids", [pd.Series([1, 99], index=[1, 0]), pd.Series([1, 99], index=[5, 6]), pa.array([1, 99])]
)
def test_a_row_id_outside_the_table_is_found_by_position(tmp_path, ids):
    publish(tmp_path, {"plain": ROWS}, pooling="sum")
    with pytest.raises(InvalidModel, match="row 99 is outside"):
        publish_update(tmp_path, {"plain": (ids, ROWS[:2])})
