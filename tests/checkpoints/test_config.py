import json

import pytest

from shardbag.base.errors import InvalidModel
from shardbag.checkpoints.config import config_schema, load_config
from shardbag.model.schema import Table

SHAPE = "num_embeddings: 9, embedding_dim: 4"


def schema_of(tmp_path, text, name="tables.yaml", encoding="utf-8", **flags):
    (tmp_path / name).write_text(text, encoding)
    return config_schema(load_config(tmp_path / name), **flags)


def test_a_tables_own_settings_win_over_flags_and_defaults(tmp_path):
    text = f"""
    is_weighted: true
    tables:
      - {{name: a, {SHAPE}, pooling: , sharding: , ids_per_bag: null}}
      - {{name: b, {SHAPE}, feature_names: [x, y], pooling: MEAN, is_weighted: no, dtype: int4,
          sharding: row_wise, ids: exact, ids_per_bag: 2.5, tensor: t.weight}}
    """
    assert schema_of(tmp_path, text, pooling="sum", dtype="fp16").tables == (
        Table("a", 9, 4, ("a",), "sum", True, "fp16"),
        Table("b", 9, 4, ("x", "y"), "mean", False, "int4", "row_wise", 2.5),
    )


@pytest.mark.parametrize("ids", ["skip", "modulo", "modulo_unsigned"])
def test_sequences_and_raw_ids(tmp_path, ids):
    text = f"tables: [{{name: a, {SHAPE}, pooling: None, ids: {ids}}}]"
    assert schema_of(tmp_path, text).tables == (Table("a", 9, 4, ("a",), "none", ids=ids),)


def test_names_stay_text_and_numbers_are_decimal(tmp_path):
    text = """
    tables:
      - &first {name: no, feature_names: [010, 1.10, on], num_embeddings: 1_000, embedding_dim: 016}
      - {<<: *first, name: 2024-01-01}
    """
    assert schema_of(tmp_path, text).tables == tuple(
        Table(name, 1000, 16, ("010", "1.10", "on"), "sum") for name in ("no", "2024-01-01")
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("name", "indent"), [("c.json", "\t"), ("c.yaml", 2)])
def test_files_from_any_editor_are_read(tmp_path, encoding, name, indent):
    document = {"tables": [{"name": "é", "num_embeddings": 9, "embedding_dim": 4}]}
    text = json.dumps(document, indent=indent, ensure_ascii=False).replace("\n", "\r\n")
    assert schema_of(tmp_path, text, name, encoding).tables == (Table("é", 9, 4, ("é",), "sum"),)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("name: a, poling: sum", "table 'a': unknown key 'poling'; did you mean 'pooling'"),
        ("Name: a", "table number 1: unknown key 'Name'; did you mean 'name'"),
        ("pooling: sum", "table number 1: 'name' is missing"),
        ("name: a, pooling: max", "'pooling' is 'max'; it should be 'sum', 'mean'"),
        ("name: a, ids: hash", "'ids' is 'hash'; it should be 'exact', 'skip'"),
        ("name: a, pooling: sum, pooling: mean", "line 1: 'pooling' is given twice"),
        ("name: a, feature_names: 'x, y'", "'feature_names' is 'x, y'; it must be a list"),
        ("name: a, num_embeddings: 0", "'num_embeddings' is '0'; it should be greater than 0"),
        ("name: a, ids_per_bag: nan", "'ids_per_bag' is 'nan'"),
        ("name: a", "must give its num_embeddings and embedding_dim"),
        (f"name: a, {SHAPE}, feature_names: []", "at least one feature"),
        (f"name: a, {SHAPE}, pooling: mean, is_weighted: true", "weighted table must use sum"),
    ],
)
def test_a_bad_table_is_explained(tmp_path, entry, message):
    with pytest.raises(InvalidModel, match=message):
        schema_of(tmp_path, f"tables: [{{{entry}}}]")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.yaml", "", "must have the key 'tables'"),
        ("c.yaml", "tables:", "'tables' is None; it must be a list"),
        ("c.yaml", "tables: [a]", "table number 1: it is 'a'; write a table like"),
        ("c.yaml", "tables:\n\t- name: a", "not valid YAML: line 2"),
        ("c.yaml", "tables: !!python/name:os.getcwd", "not valid YAML: line 1"),
        ("c.yaml", "PK\x03\x04", "not YAML or JSON text"),
        ("c.json", '{"tables": [', "line 1 column 13"),
        ("c.json", '{"tables": [], "tables": []}', "'tables' is given twice"),
    ],
)
def test_a_bad_file_is_named_in_one_line(tmp_path, name, text, message):
    with pytest.raises(InvalidModel, match=f"^config .*{name}: .*{message}.*$"):
        schema_of(tmp_path, text, name)
