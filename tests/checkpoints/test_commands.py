"""`shardbag import` and `shardbag inspect`."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
import typer
from safetensors.numpy import save_file
from typer.testing import CliRunner

from shardbag.base.errors import InvalidModel
from shardbag.checkpoints.sample import read_sample
from shardbag.cli.commands.import_ import import_command
from shardbag.cli.commands.inspect import inspect_command
from shardbag.model.schema import Schema
from shardbag.planner.traffic import with_traffic
from shardbag.store.directory import ModelDirectory
from tests.store.models import data_file, flip_bit, read_back, table, write

APP = typer.Typer()
APP.command("import")(import_command)
APP.command("inspect")(inspect_command)
ROWS = np.arange(12, dtype=np.float32).reshape(4, 3)

# An import in a Python without torch. With "pause", it stops midway and says so.
IMPORT = """
import signal, sys, time
sys.modules["torch"] = None
signal.signal(signal.SIGINT, signal.default_int_handler)
from rich.progress import Progress
from shardbag.cli.commands.import_ import run_import
if sys.argv[3:] == ["pause"]:
    Progress.update = lambda *_, **__: (print("paused", flush=True), time.sleep(600))
run_import(sys.argv[1:2], sys.argv[2], pooling="sum")
"""


def shardbag(*arguments):
    result = CliRunner().invoke(APP, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def checkpoint(tmp_path):
    tensors = {"embedding_bags.[red]a.weight": ROWS, "tag.weight": ROWS, "step": ROWS[0]}
    save_file(tensors, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_import_reports_what_it_found_skipped_and_lost(tmp_path, checkpoint):
    output = shardbag(
        "import", checkpoint, tmp_path / "ctr", "--pooling", "MEAN", "--dtype", "int4"
    )
    _, found, skipped, others, done = output.splitlines()
    assert " ".join(found.split()) == "[red]a 4 3 int4 64 B max 0.066, rms 0.59% mean [red]a"
    assert skipped == "Skipped tag.weight [4, 3]: not in a config."
    assert others == "Skipped other tensors: 1 (step)."
    assert done.startswith(f"Imported version 1 of 'ctr' into {tmp_path / 'ctr'}")


@pytest.mark.parametrize(
    "tables",
    [
        {f"embedding_bags.{n}.weight": n for n in ["no", "null", "7", "a: #b", 'x"\n', "商品😀"]},
        {f"{tower}.embeddings.t.weight": f"{tower}.embeddings.t" for tower in ("query", "item")},
        {"user.weight": "user", "towers.item.weight": "towers.item"},
        {},
    ],
    ids=["odd_names", "two_collections", "plain_embeddings", "no_tables"],
)
def test_the_drafted_config_imports_once_pooling_is_stated(tmp_path, tables):
    tensors = {key: ROWS + index for index, key in enumerate(tables)}
    dense = {"head.weight": ROWS, "head.bias": ROWS[0], "odd\ntables: 3": ROWS}
    save_file(tensors | dense, tmp_path / "model")
    (tmp_path / "draft.yaml").write_text(shardbag("inspect", tmp_path / "model"), "utf-8")
    command = ["import", tmp_path / "model", tmp_path / "ctr", "--config", tmp_path / "draft.yaml"]
    if tables:
        with pytest.raises(InvalidModel, match="pooling is not stated"):
            shardbag(*command)
    shardbag(*command, "--pooling", "sum")
    expected = {name: tensors[key] for key, name in tables.items()}
    np.testing.assert_equal(read_back(tmp_path / "ctr"), expected)


def test_inspect_shows_a_model_directory_and_checks_its_rows_on_request(tmp_path):
    first, _ = write(tmp_path, table("old"))
    write(tmp_path, table("new", 1200, is_weighted=True))
    assert shardbag("inspect", tmp_path, "--check").count("every row checked") == 2
    flip_bit(data_file(tmp_path, first), first.data.extents["old"].offset)
    last = shardbag("inspect", tmp_path).splitlines()[-1]
    assert " ".join(last.split()) == "new 1,200 3 fp32 18.8 KiB weighted sum new"
    with pytest.raises(InvalidModel, match="rows 0 to 4 of table 'old' do not match"):
        shardbag("inspect", tmp_path, "--check")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["inspect", "absent"], "no checkpoint or model directory at absent"),
        (["inspect", "ctr/1"], "give the folder above it"),
        (["import", "absent", "new"], "cannot read the checkpoint absent: No such file"),
        (["import", "ctr", "model.safetensors"], "holds an imported model, not a checkpoint"),
        (["import", "model.safetensors", "model.safetensors", "--pooling=sum"], "Not a directory"),
        (["import", "model.safetensors", "ctr/1", "--pooling=sum"], "give the folder above it"),
        (["import", "model.safetensors", "new", "--config=absent"], "config absent: cannot read"),
    ],
)
def test_a_wrong_path_is_explained(tmp_path, checkpoint, monkeypatch, arguments, message):
    write(tmp_path / "ctr", table("a"))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidModel, match=message):
        shardbag(*arguments)


def test_importing_needs_no_torch(tmp_path, checkpoint):
    torch.save({"embedding_bags.b.weight": torch.tensor(ROWS)}, tmp_path / "model.pt")
    for path, name in (checkpoint, "[red]a"), (tmp_path / "model.pt", "b"):
        subprocess.run([sys.executable, "-c", IMPORT, path, tmp_path / "ctr"], check=True)
        np.testing.assert_array_equal(read_back(tmp_path / "ctr")[name], ROWS)


def test_a_sample_of_requests_is_kept_as_traffic(tmp_path, checkpoint):
    (tmp_path / "requests.json").write_text('{"features": {"[red]a": [[0, 0, 0], [0, 3]]}}')
    command = ["import", checkpoint, tmp_path / "ctr", "--pooling=sum"]
    shardbag(*command, "--requests", tmp_path / "requests.json")
    [stored] = ModelDirectory(tmp_path / "ctr").newest().schema.tables
    assert stored.ids_per_bag == 2.5
    assert np.interp(1, *zip(*stored.traffic, strict=True)) > 1 / 4  # row 0 is the hot one
    sample = read_sample(tmp_path / "requests.json")
    assert (stored,) == with_traffic(Schema((table("[red]a", 4),)), sample).tables


def test_import_says_when_a_pinned_version_keeps_it_waiting(tmp_path, checkpoint):
    command = ["import", checkpoint, tmp_path / "ctr", "--pooling=sum"]
    assert "is pinned" not in shardbag(*command)
    ModelDirectory(tmp_path / "ctr").activate(1)
    assert shardbag(*command).splitlines()[-1] == (
        "Version 1 is pinned, so version 2 is not served until "
        f"`shardbag activate {tmp_path / 'ctr'} latest`."
    )


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_import_leaves_no_half_version(tmp_path, checkpoint, stop):
    target = tmp_path / "ctr"
    command = [sys.executable, "-c", IMPORT, checkpoint, target, "pause"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            assert process.stdout.readline() == b"paused\n"
            # Another import meanwhile neither waits for it nor removes its draft.
            shardbag("import", checkpoint, target, "--pooling", "sum")
            assert len(os.listdir(target)) == 2
        finally:
            process.send_signal(stop)
    assert process.returncode != 0
    assert ModelDirectory(target).versions() == [1]
    assert len(os.listdir(target)) == (2 if stop == signal.SIGKILL else 1)
    shardbag("import", checkpoint, target, "--pooling", "sum")
    assert sorted(os.listdir(target)) == ["1", "2"]
