"""A shard refuses a damaged model by name, and never turns ready with it."""

import json
import shutil

import pytest

from shardbag.base.signed_json import checksum
from tests.support.cluster import shard
from tests.support.models import mixed_model


def truncate(rows, manifest):
    rows.write_bytes(rows.read_bytes()[:-1000])
    return rows, "is truncated"


def empty(rows, manifest):
    rows.write_bytes(b"")
    return rows, "is truncated"


def remove(rows, manifest):
    rows.unlink()
    return rows, "No such file"


def flip_a_bit(rows, manifest):
    data = bytearray(rows.read_bytes())
    data[data.index(mixed_model().source["right"][5].tobytes())] ^= 1
    rows.write_bytes(data)
    return rows, "of table 'right' do not match their checksum"


def cut_the_manifest(rows, manifest):
    manifest.write_text(manifest.read_text()[:200])
    return manifest, "not valid JSON"


def edit_the_manifest(rows, manifest):
    manifest.write_text(manifest.read_text().replace('"mean"', '"sum"'))
    return manifest, "checksum does not match"


def rewrite(manifest, **changes):
    fields = json.loads(manifest.read_text()) | changes
    manifest.write_text(json.dumps(fields | {"checksum": checksum(fields)}))


def newer_format(rows, manifest):
    rewrite(manifest, format=99)
    return manifest, "it has format 99"


def unknown_requirement(rows, manifest):
    rewrite(manifest, requires=["teleport"])
    return manifest, "it requires 'teleport'"


DAMAGES = [truncate, empty, remove, flip_a_bit, cut_the_manifest, edit_the_manifest]


@pytest.mark.parametrize("damage", [*DAMAGES, newer_format, unknown_requirement])
def test_a_shard_exits_and_names_the_file(model_dir, tmp_path, damage):
    copy = shutil.copytree(model_dir, tmp_path / "ctr")
    [rows] = (copy / "1").glob("rows-*")
    path, cause = damage(rows, copy / "1" / "manifest.json")
    with shard(copy, 0, 1) as process:
        assert process.popen.wait(60) == 1
        *before, last = process.log().splitlines()
    assert str(path) in last and cause in last
    assert not [line for line in before if line.endswith(": ready") or "Traceback" in line]
