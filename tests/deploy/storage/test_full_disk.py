"""The commands on a small file system that is really full. Needs user namespaces."""

import errno
import os
import subprocess
from pathlib import Path

import pytest

from shardbag.store.directory import ModelDirectory
from tests.store.models import column, set_row, write_zeros
from tests.support.cluster import run


@pytest.fixture(params=["size=1m", "size=64m,nr_inodes=64"], ids=["blocks", "inodes"])
def disk(request, tmp_path):
    """A tmpfs in a helper's own mount namespace, which goes when the helper does."""
    script = 'mount -t tmpfs -o "$0" tmpfs "$1" && echo mounted && exec cat'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, request.param, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as helper:
        assert helper.stdout.readline() == b"mounted\n"
        yield Path(f"/proc/{helper.pid}/root{tmp_path}")


def fill(disk):
    with pytest.raises(OSError) as full:
        for number in range(1000):
            (disk / f"filler-{number}").write_bytes(os.urandom(4096))
    assert full.value.errno == errno.ENOSPC


@pytest.mark.parametrize("pinned", [None, 1])
def test_prune_frees_space_and_activate_then_works(disk, pinned):
    path = disk / "ctr"
    for value in range(1, 5):
        write_zeros(path)
        set_row(path, 0, value)
    if pinned:
        ModelDirectory(path).activate(pinned)
    fill(disk)
    refused = run("activate", path, 7).stderr
    assert "No space left on device" in refused
    assert "shardbag prune" in refused
    expected = "Removed: 2-6. Kept: 1, 7-8." if pinned else "Removed: 1-6. Kept: 7-8."
    assert run("prune", path, "--keep=2").stdout.startswith(expected)
    assert run("activate", path, 7).stdout.startswith("Pinned version 7.")
    assert column(path, 8) == [4, 0, 0, 0, 0]
    assert not list(path.glob(".*"))
