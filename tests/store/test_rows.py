import os

import numpy as np
import psutil
import pytest
from safetensors import safe_open

from shardbag.base.errors import InvalidModel
from shardbag.model.plan import Piece
from shardbag.store.directory import ModelDirectory
from shardbag.store.packing import pack_rows
from shardbag.store.rows import map_pieces
from tests.store.models import data_file, flip_bit, piece_rows, read_back, table, write


def test_pieces_are_found_in_a_read_only_buffer_with_room_to_spare(tmp_path):
    manifest, rows = write(tmp_path, table("a", 7, 17), table("b", 9, 1))
    pieces = [Piece("b", 4, 9, 0), Piece("a", 2, 3, 0)]
    mapped = map_pieces(ModelDirectory(tmp_path), manifest, pieces)
    np.testing.assert_array_equal(piece_rows(manifest, mapped, 0, pieces[0]), rows["b"][4:])
    np.testing.assert_array_equal(piece_rows(manifest, mapped, 1, pieces[1]), rows["a"][2:3])
    assert not mapped.buffer.flags.writeable
    assert len(mapped.buffer) - (mapped.offsets[0] + 5 * 16) >= 128
    assert [extent.offset % 128 for extent in manifest.data.extents.values()] == [0, 0]


def test_a_model_without_tables_maps(tmp_path):
    manifest, _ = write(tmp_path)
    assert map_pieces(ModelDirectory(tmp_path), manifest, []).offsets == ()


def test_the_data_file_opens_as_safetensors_whatever_the_tables_are_called(tmp_path):
    names = ["__metadata__", "spare", "../up", "padding.spare", 'a "b"\n[red]', "商品😀"]
    dtypes = ["fp32", "fp16", "int8", "int4", "fp32", "fp32"]
    tables = [table(name, dtype=dtype) for name, dtype in zip(names, dtypes, strict=True)]
    manifest, rows = write(tmp_path, *tables)
    assert list(read_back(tmp_path)) == names
    assert len(list(tmp_path.rglob("*"))) == 3
    with safe_open(data_file(tmp_path, manifest), "numpy") as file:
        for name, dtype in zip(names, dtypes, strict=True):
            expected = pack_rows(rows[name], dtype)
            np.testing.assert_array_equal(file.get_tensor(f"rows.{name}"), expected)


def test_corruption_is_refused_by_exactly_the_pieces_that_touch_its_block(tmp_path):
    # Rows of 80 bytes: row 52428 lies across the end of the first block, and 104857 of the second.
    manifest, rows = write(tmp_path, table("a"), table("big", 120_000, 17))
    np.testing.assert_array_equal(read_back(tmp_path)["big"], rows["big"])
    flip_bit(data_file(tmp_path, manifest), manifest.data.extents["big"].offset + 4 * 2**20)
    directory = ModelDirectory(tmp_path)
    clean = [Piece("a", 0, 5, 0), Piece("big", 0, 52428, 0), Piece("big", 104858, 120_000, 0)]
    map_pieces(directory, manifest, clean)
    for piece in Piece("big", 0, 52429, 0), Piece("big", 104857, 120_000, 0):
        with pytest.raises(InvalidModel, match="rows 52428 to 104857 of table 'big'") as refusal:
            map_pieces(directory, manifest, [piece])
        assert manifest.data.name in str(refusal.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (-1, "is truncated"),
        (-200, "is truncated.* table 'b'"),
        (-(10**6), "is truncated: it has 0 bytes.* table 'a'"),
        (1, "is too long"),
    ],
)
def test_a_file_of_the_wrong_size_is_refused(tmp_path, change, message):
    manifest, _ = write(tmp_path, table("a"), table("b"))
    os.truncate(data_file(tmp_path, manifest), max(0, manifest.data.size + change))
    with pytest.raises(InvalidModel, match=f"{manifest.data.name} {message}"):
        map_pieces(ModelDirectory(tmp_path), manifest, [])


def test_a_missing_file_is_named(tmp_path):
    manifest, _ = write(tmp_path, table("a"))
    data_file(tmp_path, manifest).unlink()
    with pytest.raises(InvalidModel, match=f"{manifest.data.name}: No such file"):
        read_back(tmp_path)


@pytest.mark.parametrize("piece", [Piece("a", 0, 6, 0), Piece("a", -1, 2, 0), Piece("x", 0, 1, 0)])
def test_a_piece_outside_the_model_is_refused(tmp_path, piece):
    manifest, _ = write(tmp_path, table("a"), table("b"))
    with pytest.raises(InvalidModel, match="has no rows"):
        map_pieces(ModelDirectory(tmp_path), manifest, [piece])


def test_dropping_the_buffer_releases_the_file(tmp_path):
    manifest, _ = write(tmp_path, table("a"))
    process = psutil.Process()

    def held():
        return any(
            manifest.uid in item.path for item in process.memory_maps() + process.open_files()
        )

    buffer = map_pieces(ModelDirectory(tmp_path), manifest, [Piece("a", 0, 5, 0)]).buffer
    assert held()
    del buffer
    assert not held()
