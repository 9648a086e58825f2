import json
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from shardbag.base.errors import InvalidRequest
from shardbag.cli.app import app
from shardbag.model.id_map import IdMap
from shardbag.model.schema import Schema, Table
from shardbag.store.directory import ModelDirectory
from shardbag.store.write import write_model
from tests.support.cluster import COMMAND, Cluster, serve

QUICK = ("--seconds", 0.2, "--warmup", 0)


def bench(*arguments):
    result = CliRunner().invoke(app, ["bench", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    model = tmp_path_factory.mktemp("bench") / "model"
    flags = "--tables 3 --rows 50 --dim 8 --ids-per-bag 3,1,2 --weighted"
    bench("--write-model", model, *flags.split())
    with serve(model) as cluster:
        yield cluster.address


def test_a_named_shape_is_written_with_its_hints_and_cap(tmp_path):
    flags = ("--shape", "dlrm", "--max-rows", 100, "--dtype", "fp16")
    assert "version 1" in bench("--write-model", tmp_path, *flags).stdout
    tables = ModelDirectory(tmp_path).newest().schema.tables
    assert [table.num_embeddings for table in tables[4:9]] == [100, 3, 100, 100, 63]
    assert sum(table.ids_per_bag for table in tables) == 214
    assert {(table.embedding_dim, table.dtype) for table in tables} == {(128, "fp16")}


def test_the_history_shape_is_written_unpooled_and_loaded_a_sample_at_a_time(tmp_path):
    bench("--write-model", tmp_path, "--shape", "history", "--max-rows", 200, "--dim", 8)
    tables = ModelDirectory(tmp_path).newest().schema.tables
    assert [table.num_embeddings for table in tables] == [200, 200, 128]
    assert sum(table.ids_per_bag for table in tables) == 12_289
    assert {(table.pooling, table.dtype) for table in tables} == {("none", "fp16")}
    with serve(tmp_path) as cluster:
        result = json.loads(bench(cluster.address, *QUICK, "--shape", "history", "--json").stdout)
    assert (result["batch_size"], result["errors"]) == (1, {})


def test_the_seed_decides_the_rows(tmp_path):
    for seed in (1, 1, 2):
        bench("--write-model", tmp_path, "--tables", 2, "--rows", 9, "--seed", seed)
    first, again, other = (ModelDirectory(tmp_path).manifest(v).data.extents for v in (1, 2, 3))
    assert first == again != other
    assert first["t0"].crc32 != first["t1"].crc32


@pytest.mark.parametrize("flags", ["--callers 3", "--direct --dtype fp16 --alpha 1.2"])
def test_a_closed_loop_reports_json(address, flags):
    result = json.loads(bench(address, *QUICK, "--batch-size", 64, "--json", *flags.split()).stdout)
    assert result["errors"] == {}
    assert result["answered"] >= result["callers"]
    assert result["samples_per_second"] == pytest.approx(
        64 * result["answered"] / result["seconds"]
    )
    latency = result["latency_ms"]
    assert 0 < latency["p50"] <= latency["p99"] <= latency["p99.9"] <= latency["max"]


def test_an_open_loop_answers_every_seeded_arrival(address):
    result = bench(address, *QUICK, "--rate", 100, "--seed", 3)
    assert "answered    19 requests" in result.stdout
    assert result.stdout.endswith("errors      0\n")
    assert "0/0.2 s: " in result.stderr


def search(address, flags):
    arguments = [address, *QUICK, "--batch-size", 1, "--find-rate", *flags.split()]
    return ["bench", *map(str, arguments)]


def test_a_search_reports_the_rate_that_met_the_bound(address):
    flags = "--p99 250 --min-rate 50 --max-rate 100 --json"
    ended = CliRunner().invoke(app, search(address, flags))
    result = json.loads(ended.stdout)
    assert ended.exit_code == 0
    assert ended.stderr.startswith("step 1: 100 requests/s for 5 s\n")
    [best] = [step for step in result["steps"] if step["met"]][-1:]
    assert (best["rate"], best["errors"]) == (result["highest_rate"], {})
    assert best["answered"] > 400
    assert best["latency_ms"]["p99"] <= 250


def test_a_search_for_an_impossible_bound_fails(address):
    ended = CliRunner().invoke(app, search(address, "--p99 0.001 --min-rate 1000"))
    assert ended.exit_code == 1
    assert ended.stderr.count(": missed (") == 2
    assert "met at" not in ended.stdout
    assert ended.stdout.endswith("even --min-rate missed the bound\n")


def test_a_search_starts_no_step_that_it_has_no_time_for(address):
    flags = "--p99 0.001 --min-rate 1000 --max-seconds 1.5 --json"
    ended = CliRunner().invoke(app, search(address, flags))
    assert (ended.exit_code, json.loads(ended.stdout)["ending"]) == (1, "max_seconds")
    assert "step 2" not in ended.stderr


def test_ctrl_c_ends_a_search_with_the_steps_so_far(address):
    command = [*COMMAND, *search(address, "--p99 0.001 --min-rate 500 --json")]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        assert any("missed" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        output, errors = process.communicate(timeout=60)
    result = json.loads(output)
    assert (process.returncode, result["ending"], len(result["steps"])) == (130, "interrupted", 1)
    assert "Traceback" not in errors


@pytest.mark.heavy
def test_a_search_keeps_its_steps_when_the_service_is_lost(counting_dir, monkeypatch):
    monkeypatch.setattr("shardbag.loadgen.find_rate._QUIET_SECONDS", 0)
    with Cluster(counting_dir, 1) as cluster:

        def kill_after_a_step(line, err=False):
            lines.append(line)
            if "missed" in line and err:
                cluster.router.kill()

        lines = []
        monkeypatch.setattr("typer.echo", kill_after_a_step)
        flags = "--p99 0.001 --min-rate 1000 --timeout 0.5 --local-bytes 0 --json"
        ended = CliRunner().invoke(app, search(cluster.address, flags))
    result = json.loads(lines[-1])
    assert (ended.exit_code, result["ending"], len(result["steps"])) == (1, "unavailable", 1)


def test_every_kind_of_table_takes_the_load(tmp_path):
    tables = (
        Table("sequence", 8, 4, ("sequence", "shared"), "none"),
        Table("scored", 8, 4, ("scored",), "sum", is_weighted=True),
        Table("placed", 8, 4, ("placed", "shared"), "sum", position_weights=((1.0, 0.5), (2.0,))),
        *(Table(ids, 8, 4, (ids,), "mean", ids=ids) for ids in ("skip", "modulo", "zch")),
    )
    rows = {table.name: np.ones((8, 4), np.float32) for table in tables}
    write_model(tmp_path, Schema(tables), rows, {"zch": IdMap(np.arange(8) * 3, np.arange(8))})
    with Cluster(tmp_path, 2, "--sharding=row_wise") as cluster:
        for mode in ([], ["--direct"]):
            flags = (*QUICK, "--ids-per-bag", 5, "--json", *mode)
            result = json.loads(bench(cluster.address, *flags).stdout)
            assert result["answered"] > 0
            assert result["errors"] == {}


def test_a_trace_is_replayed(address, tmp_path):
    torch.save((torch.arange(12), torch.arange(0, 13, 2)), tmp_path / "trace.pt")
    torch.save(torch.ones(12), tmp_path / "weights.pt")
    files = ("--trace", tmp_path / "trace.pt", "--weights", tmp_path / "weights.pt")
    result = json.loads(bench(address, *QUICK, *files, "--batch-size", 1, "--json").stdout)
    assert result["answered"] > 0
    assert result["errors"] == {}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "give either a router's ADDRESS"),
        ("ADDRESS --write-model DIR", "give either a router's ADDRESS"),
        ("--write-model DIR --tables 3", "needs --shape, or both --tables and --rows"),
        ("--write-model DIR --shape dlrm --rows 5", "give --shape or --rows, not both"),
        ("--write-model DIR --tables 3 --rows 5 --ids-per-bag 1,2", "2 numbers for 3 tables"),
        ("ADDRESS --ids-per-bag [/red]", "not '[/red]'"),
        ("ADDRESS --rate 5 --callers 2", "give --callers or --rate, not both"),
        ("ADDRESS --rate 0", "--rate must be from"),
        ("ADDRESS --seconds inf", "--seconds must be from"),
        ("ADDRESS --find-rate", "--find-rate needs --p99"),
        ("ADDRESS --p99 0", "--p99 only applies with --find-rate"),
        ("ADDRESS --find-rate --p99 nan", "--p99 must be from"),
        ("ADDRESS --find-rate --p99 9 --rate 5", "give --find-rate or --rate, not both"),
        ("ADDRESS --find-rate --p99 9 --callers 5", "give --find-rate or --callers, not both"),
        ("--write-model DIR --find-rate", "give --find-rate or --write-model, not both"),
        ("ADDRESS --find-rate --p99 9 --min-rate 6 --max-rate 5", "from 0.001 to 5, not 6"),
        ("ADDRESS --find-rate --p99 5000", "must be under --timeout, 5 s"),
        ("ADDRESS --find-rate --p99 9 --max-rate 0.5", "needs 1001 s to measure a p99"),
        ("ADDRESS --dtype int8", "replies are fp32 or fp16"),
        ("ADDRESS --rows 5", "--rows only applies with --write-model"),
        ("ADDRESS --offsets DIR", "--offsets only applies with --trace"),
        ("ADDRESS --shape dlrm", "26 features, but the model has 3"),
    ],
)
def test_bad_input_is_refused(address, tmp_path, flags, message):
    known = {"ADDRESS": address, "DIR": tmp_path}
    with pytest.raises(InvalidRequest) as raised:
        bench(*(known.get(word, word) for word in flags.split()))
    assert message in str(raised.value)


def test_requests_that_the_server_refuses_get_one_line(address):
    command = [sys.executable, "-m", "shardbag", "bench", address, "--batch-size", "70000"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stdout) == (1, "")
    [line] = ended.stderr.splitlines()
    assert "70000" in line.replace(",", "")
