import numpy as np
import pytest

from shardbag.base.errors import InvalidModel
from shardbag.model.id_map import IdMap
from shardbag.model.plan import Piece
from shardbag.model.schema import Schema, Table
from shardbag.store.directory import ModelDirectory
from shardbag.store.rows import map_pieces
from shardbag.store.write import write_model
from tests.store.models import data_file, flip_bit, table, write

GOOD = IdMap(np.array([-(2**63), 7, 2**40, 2**63 - 1]), np.array([2, 0, 1, 3]))


def write_zch(path, id_maps):
    schema = Schema((table("a", 4), table("z", 4, ids="zch")))
    return write_model(path, schema, dict.fromkeys("az", np.ones((4, 3))), id_maps)


def test_a_map_is_checked_and_mapped_only_for_the_shard_that_holds_its_table(tmp_path):
    manifest, directory = write_zch(tmp_path, {"z": GOOD}), ModelDirectory(tmp_path)
    found = map_pieces(directory, manifest, [Piece("z", 0, 4, 0)]).id_maps["z"]
    assert found.rows_of(np.array([2**40, 8, -(2**63), 7])).tolist() == [1, 3, 2, 0]
    assert not found.raw_ids.flags.writeable

    flip_bit(data_file(tmp_path, manifest), manifest.data.id_maps["z"].offset + 8)
    assert map_pieces(directory, manifest, [Piece("a", 0, 4, 0)]).id_maps == {}
    with pytest.raises(InvalidModel, match="the ids of table 'z' do not match their checksum"):
        map_pieces(directory, manifest, [Piece("z", 0, 4, 0)])


@pytest.mark.parametrize(
    ("id_maps", "message"),
    [
        ({}, "has no id map"),
        ({"z": GOOD, "a": GOOD}, "'a', which is not a ZCH table"),
        ({"z": GOOD._replace(raw_ids=GOOD.raw_ids[::-1])}, "not sorted"),
        ({"z": GOOD._replace(raw_ids=GOOD.raw_ids[:3])}, "needs 4 integers"),
        ({"z": GOOD._replace(raw_ids=np.arange(4.0))}, "not float64"),
        ({"z": GOOD._replace(rows=GOOD.rows + 1)}, "points to row 4"),
        ({"z": GOOD._replace(rows=GOOD.rows - 1)}, "points to row -1"),
    ],
)
def test_a_bad_map_adds_nothing(tmp_path, id_maps, message):
    with pytest.raises(InvalidModel, match=message):
        write_zch(tmp_path, id_maps)
    assert ModelDirectory(tmp_path).versions() == []


@pytest.mark.parametrize(
    ("stored", "requires"),
    [
        (table("a", traffic=((np.int64(2), np.float32(0.5)),)), ()),
        (Table("a", 5, 3, ("a",), "none"), ("sequences",)),
        (table("a", ids="skip"), ("raw_ids",)),
        (table("a", ids="modulo_unsigned"), ("raw_ids",)),
        (table("a", position_weights=((np.float32(0.1), 2.0),)), ("position_weights",)),
    ],
)
def test_a_version_requires_what_its_tables_need(tmp_path, stored, requires):
    write(tmp_path, stored)
    manifest = ModelDirectory(tmp_path).newest()
    assert (manifest.schema.tables, manifest.requires) == ((stored,), requires)


def test_a_position_weight_that_is_not_finite_is_refused(tmp_path):
    with pytest.raises(InvalidModel, match="position weight is not finite"):
        write(tmp_path, table("a", position_weights=((float("nan"),),)))
