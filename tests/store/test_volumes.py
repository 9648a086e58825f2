"""Mounted volumes and full disks, played by a local folder whose system calls fail as theirs do."""

import errno
import os
import shutil
import time

import pytest

from shardbag.base.errors import InvalidModel
from shardbag.model.schema import Schema
from shardbag.store.activations import ActivationLog
from shardbag.store.backends import mounts
from shardbag.store.backends.failures import DiskFull
from shardbag.store.backends.local import LocalFiles
from shardbag.store.directory import ModelDirectory
from shardbag.store.lines import keep
from shardbag.store.prune import default_grace_seconds, prune
from tests.compatibility import user
from tests.store.models import column, just_before, set_row, table, write_zeros


def failing(code):
    def call(*arguments, **options):
        raise OSError(code, os.strerror(code))

    return call


@pytest.fixture
def directory(tmp_path):
    for _ in range(3):
        write_zeros(tmp_path / "my models")
    return ModelDirectory(tmp_path / "my models")


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """Has the mount table give the model directory this type of file system."""

    def mount(kind):
        lines = [
            "/dev/sda / ext4 rw 0 0",
            rf"server:/x {tmp_path}/my\040models {kind} rw 0 0",
            f"server:/y {tmp_path}/my nfs rw 0 0",
        ]
        (tmp_path / "mounts").write_text("\n".join(lines))
        monkeypatch.setattr(mounts, "MOUNTS", tmp_path / "mounts")

    return mount


@pytest.fixture
def make_old(directory, monkeypatch):
    """Makes the files that are there now an hour old. No call can set a file's ctime."""
    old, age, root = set(), LocalFiles.age, directory.files.root
    monkeypatch.setattr(LocalFiles, "age", lambda f, name: age(f, name) + 3600 * (name in old))
    return lambda: old.update(str(file.relative_to(root)) for file in root.rglob("*"))


@pytest.mark.parametrize("code", [errno.ENOTSUP, errno.EPERM, errno.ENOSYS])
def test_missing_hard_links_are_named_and_stop_only_records(directory, monkeypatch, code):
    monkeypatch.setattr(os, "link", failing(code))
    for command in lambda: directory.activate(1), lambda: prune(directory, 1):
        with pytest.raises(InvalidModel, match=r"has no hard links .* gs:// or az:// URL"):
            command()
    assert write_zeros(str(directory)).version == 4
    assert sorted(directory.files.entries()) == [*"1234", "activations"]


@pytest.mark.parametrize("code", [errno.ENOTSUP, errno.EPERM, errno.EMFILE])
def test_missing_renames_are_named_before_any_row_is_written(directory, monkeypatch, code):
    monkeypatch.setattr(os, "rename", failing(code))
    with pytest.raises(InvalidModel, match=r"cannot rename folders .* gs:// or az:// URL"):
        directory.publish(Schema((table("a"),)), lambda _: pytest.fail("rows were read"))
    assert sorted(directory.files.entries()) == [*"123"]


@pytest.mark.parametrize(
    ("kind", "seconds"), [("nfs4", 900), ("fuse.gcsfuse", 900), ("cifs", 900), ("xfs", 0)]
)
def test_prune_has_a_grace_by_default_only_on_network_volumes(directory, mount, kind, seconds):
    mount(kind)
    assert default_grace_seconds(directory) == seconds
    assert prune(directory, 1) == ([] if seconds else [1, 2])


def test_the_command_says_why_versions_stay_and_takes_another_grace(directory, mount):
    mount("nfs")
    printed = user.run("prune", directory, "--keep=1")
    assert printed.startswith("Removed: none. Kept: 1-3.\nVersions replaced in the last 900 s stay")
    assert (
        user.run("prune", directory, "--keep=1", "--grace-seconds=0") == "Removed: 1-2. Kept: 3.\n"
    )
    with pytest.raises(InvalidModel, match="0 seconds or more, not nan"):
        user.run("prune", directory, "--grace-seconds=nan")


def test_the_grace_counts_from_when_a_version_was_replaced(directory, make_old):
    set_row(str(directory), 0, 1)
    make_old()
    write_zeros(str(directory))
    assert prune(directory, 1, 60) == [1, 2]
    assert column(str(directory), 4)[0] == 1
    make_old()
    assert prune(directory, 1, 60) == [3, 4]


def test_the_grace_ends_by_the_clock(directory, monkeypatch):
    later = time.time() + 61
    monkeypatch.setattr(time, "time", lambda: later)
    assert (prune(directory, 1, 600), prune(directory, 1, 60)) == ([], [1, 2])


def test_the_grace_covers_a_version_that_was_just_pinned_or_kept(directory, make_old):
    write_zeros(str(directory))
    directory.activate(1)
    keep(directory, 2)
    make_old()
    directory.activate(None)
    keep(directory, 2, is_kept=False)
    assert prune(directory, 1, 60) == [3]
    make_old()
    assert prune(directory, 1, 60) == [1, 2]


def test_prune_needs_no_room_for_a_record_a_folder_or_a_longer_name(directory, monkeypatch):
    for call in "link", "rename", "mkdir":
        monkeypatch.setattr(os, call, failing(errno.ENOSPC))
    assert prune(directory, 1) == [1, 2]
    assert directory.files.entries() == ["3"]


def test_a_pin_that_comes_while_a_full_disk_is_pruned_is_spared(directory, monkeypatch):
    def pin_and_fill():
        directory.activate(2)
        raise DiskFull("full")

    just_before(monkeypatch, ActivationLog, "append", pin_and_fill)
    assert prune(directory, 1) == [1]


def test_a_pin_of_a_version_that_went_meanwhile_is_taken_back(directory, monkeypatch):
    directory.activate(1)
    gone = directory.files.root / "2"
    just_before(monkeypatch, ActivationLog, "append", lambda: shutil.rmtree(gone))
    with pytest.raises(InvalidModel, match="has no version 2"):
        directory.activate(2)
    assert directory.wanted()[:3] == (3, 1, True)
