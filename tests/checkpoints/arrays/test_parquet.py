"""Parquet as its usual writers save it."""

from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardbag import InvalidModel, hash_strings
from shardbag.store.directory import ModelDirectory
from tests.checkpoints.models import run_import
from tests.compatibility.user import run
from tests.support.keyed import stored_table

IDS = np.array([5, -3, 2**40, 8, 0, 77])
ROWS = np.arange(24, dtype=np.float32).reshape(6, 4) / 4
TABLE = pa.table({"id": IDS, "vector": list(ROWS)})
EXPECTED = dict(zip(IDS.tolist(), ROWS.tolist(), strict=True))


def frame():
    return pd.DataFrame({"id": IDS, "vector": list(ROWS)})


def like_spark(folder, table=TABLE):
    """Parts, an empty one, a marker and checksums."""
    folder.mkdir()
    for number, part in enumerate([table[:0], table[:2], table[2:]]):
        name = f"part-0000{number}-1f0e-c000.snappy.parquet"
        pq.write_table(part, folder / name, flavor="spark", store_schema=False)
        (folder / f".{name}.crc").write_bytes(b"crc\0")
    (folder / "_SUCCESS").touch()
    pq.write_metadata(table.schema, folder / "_common_metadata")


def duck(path, select, options):
    with duckdb.connect() as connection:
        connection.register("items", TABLE)
        connection.execute(f"COPY (SELECT {select} FROM items) TO '{path}' ({options})")


def with_vector(column):
    return lambda path: pq.write_table(TABLE.set_column(1, "a.b c", column), path, row_group_size=4)


WRITERS = {
    "spark": like_spark,
    "pandas": lambda path: frame().to_parquet(path),
    "pandas, shuffled": lambda path: frame().iloc[[3, 0, 5, 1, 2, 4]].to_parquet(path, index=False),
    "pandas, by index": lambda path: frame().set_index("id").to_parquet(path),
    "pandas, unnamed index": lambda path: frame()[["vector"]].set_axis(IDS).to_parquet(path),
    "pandas, nullable": lambda path: frame().astype({"id": "Int64"}).to_parquet(path),
    "pandas, partitioned": lambda p: (
        frame().assign(day=IDS % 2).to_parquet(p, partition_cols=["day"])
    ),
    "polars": lambda path: pl.DataFrame({"id": IDS, "vector": ROWS.tolist()}).write_parquet(path),
    "polars, arrays": lambda path: pl.DataFrame({"vector": ROWS, "id": IDS}).write_parquet(path),
    "duckdb": lambda path: duck(path, "id, vector::FLOAT[4] AS vector", "FORMAT parquet"),
    "duckdb, by thread": lambda path: duck(path, "*", "FORMAT parquet, PER_THREAD_OUTPUT"),
    "duckdb, partitioned": lambda p: duck(p, "*, id > 5 AS b", "FORMAT parquet, PARTITION_BY b"),
    "half floats": with_vector(pa.array(list(ROWS.astype(np.float16)))),
    "tensors": with_vector(pa.FixedShapeTensorArray.from_numpy_ndarray(ROWS)),
    "unsigned": lambda p: pq.write_table(TABLE.set_column(0, "id", pa.array(IDS.view("u8"))), p),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_it_needs_no_config_and_names_the_table(tmp_path, writer):
    WRITERS[writer](tmp_path / "item.snappy.parquet")
    run_import(tmp_path, tmp_path / "item.snappy.parquet")
    assert stored_table(tmp_path / "ctr", "item") == EXPECTED


COUNTS = [1, 2, 3, 4, 5, 6]
BESIDE_A_COUNT = {
    r"'id' \(double\)": lambda path: frame().assign(id=IDS / 1, n=COUNTS).to_parquet(path),
    r"'id' \(.*(uuid|binary)": lambda path: duck(
        path, "uuid() AS id, id AS n, vector", "FORMAT parquet"
    ),
    "'id' .* is a partition column": lambda path: (
        frame().assign(n=COUNTS).to_parquet(path, partition_cols=["id"])
    ),
    "'__index_level_0__'": lambda path: (
        frame().assign(id=COUNTS).rename(columns={"id": "n"}).set_axis(IDS).to_parquet(path)
    ),
}


@pytest.mark.parametrize("listed", BESIDE_A_COUNT)
def test_another_column_never_takes_the_place_of_the_keys(tmp_path, listed):
    BESIDE_A_COUNT[listed](source := tmp_path / "item")
    (draft := tmp_path / "draft.yaml").write_text(run("inspect", source))
    for config in (None, draft):
        with pytest.raises(InvalidModel, match=rf"{listed}.*keys: \.\.\."):
            run_import(tmp_path, source, config=config)
    run_import(tmp_path, source, {"name": "item", "keys": "n"})
    assert sorted(stored_table(tmp_path / "ctr", "item").values()) == ROWS.tolist()


def test_a_partition_column_cannot_be_the_key(tmp_path):
    frame().to_parquet(tmp_path / "item", partition_cols=["id"])
    with pytest.raises(InvalidModel, match=r"'item\.id' is a partition column"):
        run_import(tmp_path, tmp_path / "item")


def test_the_report_says_which_column_gave_the_keys(tmp_path):
    WRITERS["pandas, partitioned"](tmp_path / "item")
    report = run("import", tmp_path / "item", tmp_path / "ctr", "--pooling=sum")
    assert "has its keys from 'item.id'" in report


def test_sparks_vectors_and_empty_output_get_their_own_advice(tmp_path):
    vector = {"type": 1, "size": 1, "indices": [0], "values": [0.5]}
    like_spark(tmp_path / "item", TABLE.set_column(1, "vector", [[vector] * 6]))
    for tables in ([], [{"name": "item", "keys": "id", "tensor": "vector"}]):
        with pytest.raises(InvalidModel, match="vector_to_array"):
            run_import(tmp_path, tmp_path / "item", *tables)
    with pytest.raises(InvalidModel, match=r"is int64; a table's rows must be lists of floats$"):
        run_import(tmp_path, tmp_path / "item", {"name": "item", "tensor": "id"})
    like_spark(tmp_path / "empty", TABLE[:0])
    with pytest.raises(InvalidModel, match=r"has no rows; .* set 'embedding_dim'"):
        run_import(tmp_path, tmp_path / "empty")


def test_an_index_that_pandas_saves_as_a_range_is_the_keys(tmp_path):
    frame()[["vector"]].set_axis(pd.RangeIndex(10, 22, 2, name="id")).to_parquet(tmp_path / "item")
    run_import(tmp_path, tmp_path / "item")
    assert stored_table(tmp_path / "ctr", "item") == dict(
        zip(range(10, 22, 2), ROWS.tolist(), strict=True)
    )


@pytest.mark.parametrize("kind", ["pandas", "categorical", "polars"])
def test_string_keys(tmp_path, kind):
    texts, path = ["a", "", "é", "007", "7", " a"], tmp_path / "sku.parquet"
    if kind == "polars":
        pl.DataFrame({"sku": texts, "vector": ROWS}).write_parquet(path)
    else:
        frame().assign(id=pd.Categorical(texts) if kind == "categorical" else texts).to_parquet(
            path
        )
    [imported] = run_import(tmp_path, path, unknown="zeros").tables
    assert (imported.table.keyed.key_type, imported.table.keyed.unknown) == ("string", "zeros")
    expected = dict(zip(hash_strings(texts).tolist(), ROWS.tolist(), strict=True))
    assert stored_table(tmp_path / "ctr", "sku") == expected


def changed(column, row, value):
    values = TABLE.to_pydict()
    values[column][row] = value
    return pa.table(values, TABLE.schema)


PART = r"of \S+item/part-00002-1f0e-c000.snappy.parquet"


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (
            changed("id", 4, -3),
            rf"key -3 .*\(row 1 of \S+part-00001\S+\) is repeated in row 2 {PART}",
        ),
        (changed("id", 4, None), rf"table 'item': row 2 {PART} is null in column 'id'"),
        (changed("vector", 3, None), rf"key 8 \(row 1 {PART}\) is null in column 'vector'"),
        (changed("vector", 3, [1, 2]), rf"key 8 \(row 1 {PART}\) has 2 values, but others have 4"),
        (changed("vector", 0, []), r"key 5 .* has 0 values, but others have 4"),
        (changed("vector", 5, [1, 2, None, 4]), rf"key 77 \(row 3 {PART}\) has a null among"),
        (changed("vector", 5, [1, 2, np.inf, 4]), rf"key 77 \(row 3 {PART}\), column 2 is inf"),
        (
            TABLE.append_column("title", [["x"] * 6]),
            r"'id' \(int64\), .*'title' \(string\).*keys: \.\.\., tensor: 'vector'",
        ),
        (TABLE.append_column("other", TABLE["vector"]), r"'other' \(float32\[4\]\). Choose them"),
        (TABLE.drop_columns("id"), "does not show which of its columns has the keys"),
        (TABLE.set_column(0, "id", [IDS / 1]), r"'id' \(double\)"),
        (TABLE.set_column(1, "vector", [[[Decimal("0.1")]] * 6]), "decimal"),
    ],
)
def test_bad_rows_and_unclear_columns_are_refused_by_name(tmp_path, table, message):
    like_spark(tmp_path / "item", table)
    with pytest.raises(InvalidModel, match=message):
        run_import(tmp_path, tmp_path / "item")
    assert not list(tmp_path.glob("ctr/*"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("part-9.parquet", b"", "part-9.parquet is a truncated or damaged Parquet file"),
        ("000009_0", b"PAR1 and no more", "000009_0 is a truncated or damaged"),
        ("_delta_log/0.json", b"{}", "is a Delta Lake table"),
        ("metadata/v1.metadata.json", b"{}", "Iceberg table"),
        ("_temporary/0/part-9.parquet", b"", "has not finished"),
        (
            "part-9.parquet",
            pa.table({"id": ["x"], "vector": [ROWS[0]]}),
            "int64 in .* but string in",
        ),
        ("part-9.parquet", pa.table({"id": [1]}), "'item.vector' is not in .*part-9"),
    ],
)
def test_a_folder_that_is_not_one_whole_table_is_refused(tmp_path, name, content, message):
    like_spark(tmp_path / "item")
    (path := tmp_path / "item" / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content) if isinstance(content, bytes) else pq.write_table(content, path)
    with pytest.raises(InvalidModel, match=message):
        run_import(tmp_path, tmp_path / "item", {"name": "item", "tensor": "vector"})


def test_a_config_chooses_columns_and_inspect_drafts_it(tmp_path):
    wide = TABLE.append_column("title", [list("abcdef")]).append_column("twice", [list(2 * ROWS)])
    pq.write_table(wide, source := tmp_path / "item.parquet")
    draft = run("inspect", source)
    assert "tensor: item.twice" in draft and "# one of: id, title" in draft
    by_title = {"name": "titles", "keys": "title", "tensor": "twice", "expected_keys": 99}
    report = run_import(
        tmp_path, source, {"name": "item", "keys": "id", "tensor": "vector"}, by_title
    )
    assert stored_table(tmp_path / "ctr", "item") == EXPECTED
    assert (
        stored_table(tmp_path / "ctr", "titles")[hash_strings(["b"])[0]] == (2 * ROWS[1]).tolist()
    )
    assert report.tables[1].table.num_embeddings == 99
    with pytest.raises(InvalidModel, match="cannot have 'ids: exact'"):
        run_import(tmp_path, source, {"name": "item", "tensor": "vector", "ids": "exact"})


def test_a_draft_imports_as_it_is_and_an_empty_file_starts_an_empty_table(tmp_path):
    like_spark(tmp_path / "item")
    (config := tmp_path / "draft.yaml").write_text(run("inspect", tmp_path / "item"))
    run_import(tmp_path, tmp_path / "item", config=config)
    assert stored_table(tmp_path / "ctr", "item") == EXPECTED
    pq.write_table(TABLE[:0], tmp_path / "item.parquet")
    run_import(tmp_path, tmp_path / "item.parquet", {"name": "item", "embedding_dim": 4})
    assert stored_table(tmp_path / "ctr", "item") == {}
    assert ModelDirectory(tmp_path / "ctr").newest().schema.tables[0].embedding_dim == 4
