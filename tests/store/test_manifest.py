import json

import pytest

from shardbag.base.errors import InvalidModel
from shardbag.base.signed_json import checksum
from shardbag.model.schema import Table
from shardbag.store.directory import ModelDirectory
from shardbag.store.manifest import decode_manifest, encode_manifest
from tests.store.models import table, write

OWN = {"in_data_folder": False}


@pytest.fixture
def manifest(tmp_path):
    full = Table("é", 9, 3, ("x", "y"), "sum", True, "int4", "row_wise", 2.5)
    return write(tmp_path, full, table("b"))[0]


def signed(manifest, **changes):
    fields = json.loads(encode_manifest(manifest)) | changes
    return json.dumps(fields | {"checksum": checksum(fields)}).encode()


def test_every_field_comes_back_however_the_json_is_spaced(manifest):
    assert decode_manifest(encode_manifest(manifest)) == manifest
    respaced = json.dumps(json.loads(encode_manifest(manifest)), sort_keys=True, ensure_ascii=False)
    assert decode_manifest(respaced.encode()) == manifest


def test_no_flipped_bit_gives_another_manifest(manifest):
    text = encode_manifest(manifest)
    for position in range(len(text)):
        damaged = bytearray(text)
        damaged[position] ^= 1
        with pytest.raises(InvalidModel):
            decode_manifest(bytes(damaged))


def test_an_unknown_field_is_passed_over(manifest):
    assert decode_manifest(signed(manifest, statistics={"b": [1, 2]})) == manifest


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": 2}, "has format 2.* upgrade shardbag"),
        ({"requires": ["holograms"]}, "requires 'holograms'.* upgrade shardbag"),
        ({"version": "1"}, "no valid 'version'"),
        ({"version": True}, "no valid 'version'"),
        ({"version": 2**63}, "no valid 'version'"),
        ({"uid": "\ud800"}, "no valid 'uid'"),
        ({"line": {"uid": "u", "numbers": [[2, 1]]}}, "no valid 'numbers'"),
        ({"parent": "", "parent_version": 1, "version": 2}, "no valid 'parent'"),
        ({"tables": [{}]}, "no valid 'name'"),
        ({"data": {"file": "../x", "size": 999, "block_bytes": 999} | OWN}, "'data' is not valid"),
        ({"data": {"file": "x", "size": 200, "block_bytes": 999} | OWN}, "table 'é' do not fit"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(tmp_path, manifest, changes, message):
    (tmp_path / "1/manifest.json").write_bytes(signed(manifest, **changes))
    with pytest.raises(InvalidModel, match=f"1/manifest.json: .*{message}"):
        ModelDirectory(tmp_path).newest()


@pytest.mark.parametrize("text", [b"", b"[]", b"{}", b"\xff\x00", b"[" * 5000])
def test_other_content_is_refused(text):
    with pytest.raises(InvalidModel, match="damaged"):
        decode_manifest(text)


def test_a_folder_name_that_is_not_utf_8_gives_a_model_name_that_can_be_sent(tmp_path):
    write(tmp_path / "caf\udce9", table("a"))
    assert ModelDirectory(tmp_path / "caf\udce9").newest().name == "caf?"


def test_a_table_name_that_is_not_unicode_is_not_written(tmp_path):
    with pytest.raises(InvalidModel, match="a name is not valid Unicode"):
        write(tmp_path, table("\ud800"))
