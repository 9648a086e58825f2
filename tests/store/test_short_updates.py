import gc
import json
import shutil
import tracemalloc

import numpy as np
import pytest

from shardbag import InvalidModel, publish, publish_update
from shardbag.base.signed_json import signed
from shardbag.store.backends.local import LocalDraft
from shardbag.store.compact import compact
from shardbag.store.directory import ModelDirectory
from shardbag.store.lines import revert
from shardbag.store.prune import prune
from tests.compatibility import user
from tests.store.models import column, just_before, set_row


def publish_zeros(path, **options):
    return publish(path, dict.fromkeys("ab", np.zeros((5, 3), "f")), pooling="sum", **options)


def publish_wide(path, short_updates):
    tables = {f"t{n}": np.zeros((50, 4 << n % 4), "f") for n in range(855)}
    publish(
        path, tables | {"a": np.zeros((50, 3), "f")}, pooling="sum", short_updates=short_updates
    )


def stored(path, version):
    return json.loads((path / f"{version}/manifest.json").read_text())


def short_versions(path):
    versions = ModelDirectory(path).versions()
    return [version for version in versions if "short_updates" in stored(path, version)["requires"]]


def test_a_one_row_update_of_856_tables_writes_under_16_kib(tmp_path):
    publish_wide(tmp_path, short_updates=True)
    set_row(tmp_path, 1, 7)
    assert sum(file.stat().st_size for file in (tmp_path / "2").iterdir()) < 16 * 1024
    assert column(tmp_path)[:3] == [0, 7, 0]


@pytest.mark.parametrize("short_updates", [False, True])
def test_a_chain_of_856_tables_keeps_little_for_each_update(tmp_path, short_updates):
    publish_wide(tmp_path, short_updates)
    for row in range(6):
        set_row(tmp_path, row, 7)
    base = (directory := ModelDirectory(tmp_path)).manifest(1)
    tracemalloc.start()
    try:
        chain = directory.chain(7)
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 6 * 16 * 1024
    finally:
        tracemalloc.stop()
    assert all(link.schema is base.schema for link in chain)


def test_updates_reverts_and_compactions_inherit_it_but_imports_do_not(tmp_path, monkeypatch):
    directory = ModelDirectory(tmp_path)
    publish_zeros(tmp_path, short_updates=True)
    set_row(tmp_path, 0, 1)
    just_before(monkeypatch, LocalDraft, "commit", lambda: set_row(tmp_path, 1, 2))
    assert compact(directory).version == 5  # 4 is behind, and 5 has the update that overtook it.
    assert publish_zeros(tmp_path) == 6
    set_row(tmp_path, 4, 9)
    revert(directory, 5)
    set_row(tmp_path, 2, 3)
    assert short_versions(tmp_path) == [2, 3, 5, 8, 9]
    assert prune(directory, 1) == [1, 2, 3, 6, 7]
    assert column(tmp_path) == [1, 2, 3, 0, 0]
    assert directory.newest().requires == ("row_updates",)  # All that routers must understand.


def test_keys_are_inserted_and_deleted(tmp_path):
    rows = np.ones((2, 3), "f")
    publish(tmp_path, {"a": rows, "k": ([5, 6], rows)}, pooling="sum", short_updates=True)
    publish_update(tmp_path, {"k": ([7, 8], rows)}, delete={"k": [5]})
    assert compact(ModelDirectory(tmp_path)).row_count("k") == 3


def test_import_takes_the_flag(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((5, 3), "f"))
    user.run("import", tmp_path / "a.npy", tmp_path / "ctr", "--pooling=sum", "--short-updates")
    set_row(tmp_path / "ctr", 0, 1)
    assert short_versions(tmp_path / "ctr") == [2]
    assert "takes short updates" in user.run("inspect", tmp_path / "ctr")


def test_a_short_update_is_refused_without_its_own_full_version(tmp_path):
    for name in "ours", "theirs":
        publish_zeros(tmp_path / name, short_updates=True)
    set_row(path := tmp_path / "ours", 0, 1)
    shutil.rmtree(path / "1")
    with pytest.raises(InvalidModel, match="version 1 was pruned or deleted"):
        ModelDirectory(path).newest()
    shutil.copytree(tmp_path / "theirs/1", path / "1")
    with pytest.raises(InvalidModel, match="holds another version under that number"):
        ModelDirectory(path).newest()


def test_short_updates_cannot_take_their_tables_from_each_other(tmp_path):
    publish_zeros(tmp_path, short_updates=True)
    for row in range(2):
        set_row(tmp_path, row, 1)
    source = {"version": 2, "uid": stored(tmp_path, 2)["uid"]}
    (tmp_path / "3/manifest.json").write_bytes(
        signed(stored(tmp_path, 3) | {"tables_from": source})
    )
    with pytest.raises(InvalidModel, match=r"2/manifest\.json: it is a short update"):
        ModelDirectory(tmp_path).newest()


def test_the_option_is_true_or_false(tmp_path):
    with pytest.raises(InvalidModel, match="short_updates must be True or False, not 'no'"):
        publish_zeros(tmp_path, short_updates="no")
