"""`shardbag plan`, and reading back the plans that it saves."""

import json
from pathlib import Path

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from shardbag.base.errors import InvalidModel
from shardbag.checkpoints.config import config_schema, load_config
from shardbag.cli.commands.plan import plan_command
from shardbag.model.plan import Piece
from shardbag.model.schema import Schema, Table
from shardbag.planner.plan_file import read_plan
from shardbag.planner.planner import make_plan
from shardbag.store.directory import ModelDirectory
from tests.support.models import Reference

DLRM = Path(__file__).parents[2] / "examples" / "dlrm.yaml"
ITEMS = Schema((Table("item", 10, 4, ("item",), "sum"),))


def run(*args, **env):
    app = typer.Typer()
    app.command()(plan_command)
    env = {"COLUMNS": "120", **env}
    return CliRunner().invoke(app, list(map(str, args)), env=env, catch_exceptions=False)


def write(tmp_path, content):
    path = tmp_path / "file.json"
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def saved(*shards):
    """A plan file, from each shard's row ranges of `item`."""
    held = [[{"table": "item", "start": a, "stop": b} for a, b in ranges] for ranges in shards]
    return {"num_shards": len(shards), "shards": [{"pieces": pieces} for pieces in held]}


def test_the_example_is_the_full_dlrm_model():
    tables = config_schema(load_config(DLRM)).tables
    assert sum(table.num_embeddings for table in tables) == 204_184_588
    assert sum(table.ids_per_bag for table in tables) == 214
    assert "26 tables, 97.4 GiB, on 4 shards" in run(DLRM, "--shards", 4).stdout
    assert "26 tables, 27.4 GiB, on 1 shard\n" in run(DLRM, "--shards", 1, "--dtype", "int8").stdout


def test_a_model_directory_shows_pieces_bytes_and_shares(tmp_path):
    ModelDirectory(tmp_path / "model").publish(ITEMS, lambda table: [np.zeros((10, 16), np.uint8)])
    output = run(tmp_path / "model", "--shards", 3, "--sharding", "row_wise").stdout
    assert [line.split() for line in output.splitlines()[3:]] == [
        ["0", "64", "B", "40.0%", "35.3%", "item[0:4]"],
        ["1", "48", "B", "30.0%", "32.4%", "item[4:7]"],
        ["2", "48", "B", "30.0%", "32.4%", "item[7:10]"],
    ]


def test_a_sample_of_requests_moves_the_cuts(tmp_path):
    ModelDirectory(tmp_path / "model").publish(ITEMS, lambda table: [np.zeros((10, 16), np.uint8)])
    sample = write(tmp_path, {"features": {"item": [[0, 0, 1, 9]] * 1000}})
    flags = ("--shards", 2, "--sharding", "row_wise", "--requests", sample)
    lines = run(tmp_path / "model", *flags).stdout.splitlines()[3:]
    assert sorted((line.split()[-1], line.split()[3]) for line in lines) == [
        ("item[0:1]", "49.4%"),
        ("item[1:10]", "50.6%"),
    ]


@pytest.mark.parametrize("sharding", ["table_wise", "data_parallel"])
def test_names_stay_text(tmp_path, sharding):
    names = ["[/bold]", "[red]x:smile:", "a\x1b[2J"]
    tables = [{"name": name, "num_embeddings": 5, "embedding_dim": 4} for name in names]
    output = run(write(tmp_path, {"tables": tables}), "--shards", 2, "--sharding", sharding).stdout
    assert all(shown in output for shown in ["[/bold]", "[red]x:smile:", r"'a\x1b[2J'"])


def test_a_model_without_tables(tmp_path):
    assert (
        "0 tables, 0 B, on 2 shards" in run(write(tmp_path, {"tables": []}), "--shards", 2).stdout
    )


def test_options_come_from_the_environment_too():
    env = {"SHARDBAG_SHARDING": "table_wise", "SHARDBAG_MEMORY": "32Gi"}
    with pytest.raises(InvalidModel, match=r"4 x 32.0 GiB.* row_wise for 'cat_0'$"):
        run(DLRM, "--shards", 4, **env)


@pytest.mark.parametrize(("option", "value"), [("--memory", "lots"), ("--sharding", "by_column")])
def test_a_bad_option_is_a_usage_error(option, value):
    result = run(DLRM, "--shards", 2, option, value)
    assert result.exit_code == 2
    assert f"'{value}' is not" in result.output


def test_bad_paths_are_named(tmp_path):
    with pytest.raises(InvalidModel, match="absent does not exist"):
        run(tmp_path / "absent", "--shards", 2)
    with pytest.raises(InvalidModel, match="is not a model directory"):
        run(tmp_path, "--shards", 2)
    with pytest.raises(InvalidModel, match="--dtype is for a config"):
        run(tmp_path, "--shards", 2, "--dtype", "int8")
    with pytest.raises(InvalidModel, match="in s3://bucket/model were set at import"):
        run("s3://bucket/model", "--shards", 2, "--dtype", "int8")
    with pytest.raises(InvalidModel, match="cannot read it: No such file"):
        read_plan(tmp_path / "absent", ITEMS)


@pytest.mark.parametrize("sharding", ["auto", "table_wise", "row_wise", "data_parallel"])
def test_a_saved_plan_reads_back_with_the_same_id(tmp_path, sharding):
    schema = config_schema(load_config(DLRM))
    text = run(DLRM, "--shards", 8, "--sharding", sharding, "--json").stdout
    plan = read_plan(write(tmp_path, text), schema)
    assert plan == make_plan(schema, 8, sharding=sharding)
    assert plan.id == json.loads(text)["id"]


def test_an_edited_plan_needs_only_its_pieces(tmp_path):
    path = write(tmp_path, {**saved([(7, 10)], [], [(0, 7)]), "id": "stale"})
    assert read_plan(path, ITEMS).pieces == (Piece("item", 7, 10, 0), Piece("item", 0, 7, 2))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is not JSON"),
        pytest.param("[" * 100_000, "it is not JSON", id="deep"),
        ([], "the file must be an object with the key 'num_shards'"),
        ('{"num_shards": 1, "num_shards": 2}', "'num_shards' is given twice"),
        (saved(), "at least one shard"),
        ({**saved([(0, 10)]), "num_shards": 2}, "num_shards is 2, but 'shards' lists 1"),
        ({"num_shards": 1, "shards": [{"shard": 1, "pieces": []}]}, "shard 1 is listed in place 0"),
        (saved([(0, 10.0)]), "'stop' of piece 0 of shard 0 is 10.0, not a whole number"),
        (saved([(False, 10)]), "'start' of piece 0 of shard 0 is False"),
        (saved([(0, 4)], [(5, 10)]), "each of the 10 rows of table 'item' once"),
        (saved([(0, 6)], [(5, 10)]), "each of the 10 rows of table 'item' once"),
        (saved([(0, 10), (0, 10)]), "each of the 10 rows of table 'item' once"),
    ],
)
def test_a_bad_plan_file_is_refused(tmp_path, content, message):
    with pytest.raises(InvalidModel, match=rf"^plan .*file\.json: .*{message}"):
        read_plan(write(tmp_path, content), ITEMS)


def test_gpu_memory_shows_what_lies_where_and_the_share_of_lookups(tmp_path):
    shapes = {"large": (100, 3), "hot": (10, 6), "cold": (20, 1)}
    tables = [Table(n, rows, 4, (n,), "sum", ids_per_bag=ids) for n, (rows, ids) in shapes.items()]
    for name in ("one", "two"):
        Reference(tables).write(tmp_path / name)
    arguments = tmp_path / "one", "--shards=1", "--gpu-memory=1KiB"
    title, _, _, row = run(*arguments).stdout.splitlines()[-4:]
    assert title == "With 1.0 KiB of GPU memory a shard, GPUs take 70.0% of the lookups"
    assert row.split() == ["0", "480", "B", "70.0%", "cold,", "hot", "large"]
    report = json.loads(run(*arguments, "--json").stdout)
    devices = {piece["table"]: piece["device"] for piece in report["shards"][0]["pieces"]}
    assert devices == {"large": "host", "hot": "gpu", "cold": "gpu"}
    assert (report["gpu_bytes"], report["gpu_lookup_share"]) == (480, 0.7)

    # Two models share the GPU: both hot tables fit, and one cold one.
    shared = json.loads(run("--root", tmp_path, "--shards=1", "--gpu-memory=700", "--json").stdout)
    assert (shared["gpu_bytes"], shared["gpu_lookup_share"]) == ([640], [0.65])
    assert "GPU lookups  65.0%" in run("--root", tmp_path, "--shards=1", "--gpu-memory=700").stdout
