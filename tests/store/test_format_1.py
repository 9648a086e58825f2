"""The fixture is a model directory as the first release wrote it. Never write it anew."""

import json
import shutil
from pathlib import Path

import numpy as np

from shardbag.model.plan import Piece
from shardbag.model.schema import Table
from shardbag.store.compact import compact
from shardbag.store.directory import ModelDirectory
from shardbag.store.rows import map_pieces
from tests.store.models import read_back, set_row

FIXTURE = Path(__file__).parents[1] / "fixtures/format-1"
EXPECTED = json.loads(FIXTURE.with_suffix(".expected.json").read_text())
PLANNED = {"sharding": "row_wise", "ids_per_bag": 2.5, "traffic": ((1, 0.75),)}
TABLES = (
    Table("plain", 4, 3, ("plain", "shared"), "sum", **PLANNED),
    Table("half", 4, 3, ("shared",), "mean", dtype="fp16", ids="skip"),
    Table("bytes", 4, 3, ("scored",), "sum", is_weighted=True, dtype="int8", ids="modulo"),
    Table("nibbles", 4, 3, ("history",), "none", dtype="int4", ids="modulo_unsigned"),
    Table("zch", 4, 3, ("zch",), "sum", ids="zch", sharding="table_wise"),
    Table("positions é", 4, 3, ("clicks",), "sum", position_weights=((1.0, 0.5, 0.25),)),
)


def values(path, version):
    return {name: rows.tolist() for name, rows in read_back(path, version).items()}


def zch_rows(directory, version):
    mapped = map_pieces(directory, directory.manifest(version), [Piece("zch", 0, 4, 0)])
    return mapped.id_maps["zch"].rows_of(np.array([-5, 7, 2**40, 8])).tolist()


def test_it_opens_whole():
    directory = ModelDirectory(FIXTURE)
    assert directory.wanted()[:3] == (1, 2, True)
    assert {str(version): values(FIXTURE, version) for version in directory.versions()} == EXPECTED
    assert [link.schema.tables for link in directory.chain(3)] == [TABLES] * 3
    needs = ("sequences", "raw_ids", "zch", "position_weights", "row_updates")
    assert directory.newest().requires == needs
    assert zch_rows(directory, 1) == [2, 0, 1, 3]


def test_it_can_be_built_on(tmp_path):
    path = shutil.copytree(FIXTURE, tmp_path / "copy")
    directory = ModelDirectory(path)
    assert values(path, compact(directory).version) == EXPECTED["3"]
    assert zch_rows(directory, 4) == [2, 0, 1, 3]
    assert directory.activate(None)[:3] == (2, 4, False)
    assert values(path, set_row(path, 0, 9, "half"))["half"][:2] == [
        [9, 9, 9],
        EXPECTED["3"]["half"][1],
    ]
