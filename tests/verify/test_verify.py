"""`shardbag verify` against real processes that serve every kind of table."""

import json

import numpy as np
import pytest
import torch
import typer
from torch import nn
from typer.testing import CliRunner

from shardbag import Client
from shardbag.base.errors import NotFound
from shardbag.checkpoints.importer import import_checkpoint
from shardbag.cli.commands.verify import verify_command
from shardbag.cli.options.groups import with_groups
from tests.checkpoints.models import RAW_IDS, bags, position_weighted, zch
from tests.support.cluster import Cluster, run
from tests.support.torchrec_reference import make_kjt

APP = typer.Typer()
APP.command()(with_groups(verify_command))
TABLES = {
    "cut": {"pooling": "mean", "sharding": "row_wise", "feature_names": ["cut", "shared"]},
    "coarse": {"pooling": "sum", "dtype": "int4", "sharding": "row_wise"},
    "copied": {"pooling": "mean", "dtype": "fp16", "ids": "skip", "sharding": "data_parallel"},
    "signed": {"pooling": "sum", "dtype": "int8", "ids": "modulo"},
    "unsigned": {"pooling": "none", "ids": "modulo_unsigned", "sharding": "row_wise"},
    "sequence": {"pooling": "none", "ids": "skip"},
    "scored": {"pooling": "sum", "is_weighted": True, "feature_names": ["shared"]},
    "user": {"pooling": "sum"},
    "item": {"pooling": "sum", "feature_names": ["item_id", "history"]},
}
PLAIN = dict.fromkeys(list(TABLES)[:-2], (1001, 8))


def state(seed=0):
    modules = {"plain": bags(PLAIN, seed), "hashed": zch(), "ranked": position_weighted()}
    return nn.ModuleDict(modules).state_dict()


def write_config(path, tables):
    path.write_text(json.dumps({"tables": [{"name": n} | t for n, t in tables.items()]}))
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verify")
    torch.save(state(), folder / "model.pt")
    config = write_config(folder / "config.json", TABLES)
    import_checkpoint(folder / "model.pt", folder / "ctr", config=config)
    return folder


@pytest.fixture(scope="module")
def address(folder):
    with Cluster(folder / "ctr", 2) as cluster:
        yield cluster.address


@pytest.fixture
def verify(address, folder, tmp_path):
    """Each table's line of the output, and the error that ends the command, if any."""

    def verify(*arguments, saved=None, tables=TABLES):
        checkpoint = tmp_path / "model.pt" if saved else folder / "model.pt"
        if saved:
            torch.save(saved, checkpoint)
        if tables is not None:
            arguments += ("--config", write_config(tmp_path / "config.json", tables))
        result = CliRunner().invoke(APP, [address, *map(str, [checkpoint, *arguments])])
        lines = [line.split(maxsplit=1) for line in result.stdout.splitlines()[1:]]
        return {name: " ".join(rest.split()) for name, rest in lines}, result.exception

    return verify


def failures(outcome):
    lines, error = outcome
    failed = {
        name: line.partition("FAILED: ")[2] for name, line in lines.items() if "FAILED" in line
    }
    assert f"in {len(failed)} of" in str(error) if failed else error is None
    return failed


def test_imported_zch_and_position_weights_are_served_as_torchrec_computes_them(address):
    users = {"user": [RAW_IDS[:3].tolist(), [5, int(RAW_IDS[7])]]}
    items = {"item_id": [[1, 2], []], "history": [[3, 4, 5, 6, 7], [52, 0]]}
    with Client(address) as client, torch.no_grad():
        expected = zch()(make_kjt(users))[0].values(), position_weighted()(make_kjt(items)).values()
        served = client.lookup(users | items).values
    np.testing.assert_allclose(served, torch.cat(expected, 1), atol=1e-5)


@pytest.mark.parametrize("tables", [TABLES, None])
def test_the_served_checkpoint_passes_with_its_real_error(verify, tables):
    lines, error = verify(tables=tables)
    assert error is None
    assert all(lines[name].endswith(" ok") for name in TABLES)
    dtype, _, from_source, unexplained, _ = lines["coarse"].split()
    assert dtype == "int4"
    assert float(unexplained) < 1e-5 < 0.05 < float(from_source)
    assert ("Not" in lines) == (tables is None)  # which says that pooling was not checked


def test_another_checkpoint_fails(verify):
    assert failures(verify(saved=state(seed=1))).keys() == PLAIN.keys()


@pytest.mark.parametrize("name", ["cut", "coarse", "unsigned"])
def test_a_swap_at_either_end_of_any_piece_fails(verify, address, name):
    with Client(address) as client:
        pieces = [piece for piece in client.model().pieces if piece.table == name]
    assert len(pieces) == 2
    for row in (row for piece in pieces for row in (piece.start, piece.stop - 1)):
        saved = state()
        rows = saved[f"plain.embedding_bags.{name}.weight"]
        rows[[row, 100]] = rows[[100, row]]
        [(table, fault)] = failures(verify("--rows=0", saved=saved)).items()
        assert table == name
        assert f"ids [{row}]: off by" in fault


def test_a_change_smaller_than_the_quantization_error_fails(verify):
    saved = state()
    saved["plain.embedding_bags.coarse.weight"] += 0.02
    saved["plain.embedding_bags.cut.weight"] *= 1.0001
    assert failures(verify(saved=saved)).keys() == {"coarse", "cut"}


@pytest.mark.parametrize(
    ("ending", "table"), [("_mch_remapped_ids_mapping", "user"), ("weights.history", "item")]
)
def test_another_id_map_or_other_position_weights_fail(verify, ending, table):
    saved = {name: t.flip(0) if name.endswith(ending) else t for name, t in state().items()}
    assert failures(verify(saved=saved)).keys() == {table}


@pytest.mark.parametrize(
    ("name", "setting", "fault"),
    [
        ("cut", {"pooling": "sum"}, "pooling should be 'sum', but is 'mean'"),
        ("signed", {"ids": "skip"}, "ids should be 'skip', but is 'modulo'"),
        ("coarse", {"dtype": "int8"}, "dtype should be 'int8', but is 'int4'"),
        ("absent", {"pooling": "sum"}, "not served"),
    ],
)
def test_a_service_that_contradicts_the_config_fails(verify, name, setting, fault):
    tables = TABLES | {name: TABLES.get(name, {}) | setting}
    assert failures(verify(tables=tables)) == {name: fault}


def test_tables_in_another_order_fail(verify):
    tables = {name: TABLES[name] for name in ("coarse", "cut")}
    assert failures(verify(tables=tables)).keys() == {"coarse", "cut"}


def test_requests_choose_the_rows(verify, tmp_path):
    features = {"cut": [[3, 4], []] * 3000, "copied": [[-1, 7], [9]] * 3000, "other": [[1]] * 6000}
    (tmp_path / "requests.json").write_text(json.dumps({"features": features}))
    saved = state()
    saved["plain.embedding_bags.cut.weight"][0] = 0
    lines, error = verify("--requests", tmp_path / "requests.json", saved=saved)
    assert error is None
    assert lines["cut"].startswith("fp32 6,000 ")
    assert lines["coarse"].endswith("not in the requests")
    saved["plain.embedding_bags.cut.weight"][4] = 0
    assert (
        "ids [3, 4]"
        in failures(verify("--requests", tmp_path / "requests.json", saved=saved))["cut"]
    )


def test_checking_nothing_is_not_a_pass(verify, tmp_path):
    (tmp_path / "requests.json").write_text('{"features": {"other": [[1]]}}')
    assert "nothing was checked" in str(verify("--requests", tmp_path / "requests.json")[1])
    assert "nothing was checked" in str(verify(tables={})[1])


def test_a_version_that_is_not_held_is_not_checked_in_place_of_it(verify):
    assert isinstance(verify("--version=2")[1], NotFound)


def test_the_exit_status_and_one_line_tell_of_a_failure(address, folder):
    result = run("verify", address, folder / "model.pt", "--dtype=fp32")
    assert result.returncode == 1
    assert result.stderr == (
        f"error: version 1 of 'ctr' differs from {folder / 'model.pt'} in 3 of 9 tables\n"
    )
