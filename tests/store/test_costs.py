"""Work is counted in reads, listings and calls, which load on the machine does not change."""

import cProfile
import gc
import os
import pstats
import weakref
from collections import Counter

import numpy as np
import pytest

from shardbag import InvalidModel, publish
from shardbag.cli.render.model import show_model
from shardbag.store.backends import local
from shardbag.store.backends.local import LocalFiles
from shardbag.store.directory import ModelDirectory
from shardbag.store.prune import prune
from shardbag_shards.versions.loader import older_versions
from tests.store.models import set_row, write_zeros


@pytest.fixture
def counts(monkeypatch):
    """Of listings, and of the times that each manifest's bytes were read."""
    counts, read, entries = Counter(), LocalFiles.read_if_changed, LocalFiles.entries

    def counted_read(files, name, tag):
        found = read(files, name, tag)
        counts[name] += found is not None and found[1] is not None
        return found

    def counted_entries(files, folder=""):
        counts["listings"] += 1
        return entries(files, folder)

    monkeypatch.setattr(local, "_CLOCK_TICK_SECONDS", -1)
    monkeypatch.setattr(LocalFiles, "read_if_changed", counted_read)
    monkeypatch.setattr(LocalFiles, "entries", counted_entries)
    return counts


def test_following_updates_reads_each_manifest_once(tmp_path, counts):
    write_zeros(tmp_path)
    follower, reads = ModelDirectory(tmp_path), Counter()
    for value in range(12):
        set_row(tmp_path, 0, value)
        counts.clear()
        for _ in range(2):
            follower.chain(follower.wanted().version)
        reads += counts
    del reads["listings"]
    assert (len(reads), set(reads.values())) == (13, {1})


@pytest.mark.parametrize(
    "work",
    [
        lambda directory: older_versions(directory, 30),
        lambda directory: show_model(directory, check=False),
        lambda directory: prune(directory, 30),
    ],
    ids=["fallbacks", "inspect", "prune"],
)
def test_going_through_every_version_lists_a_few_times(tmp_path, counts, work):
    write_zeros(tmp_path)
    for value in range(29):
        set_row(tmp_path, 0, value)
    counts.clear()
    work(ModelDirectory(tmp_path))
    assert counts.pop("listings") <= 10
    assert max(counts.values()) <= 2


def test_a_manifest_that_is_changed_in_place_is_read_again(tmp_path, counts):
    write_zeros(tmp_path)
    (directory := ModelDirectory(tmp_path)).newest()
    file = tmp_path / "1/manifest.json"
    file.write_text(file.read_text().replace('"sum"', '"max"'))
    os.utime(file, (0, 0))
    with pytest.raises(InvalidModel, match="damaged"):
        directory.newest()


def test_manifests_that_nothing_uses_are_not_kept(tmp_path):
    directory, seen = ModelDirectory(tmp_path), []
    for _ in range(20):
        seen.append(weakref.ref(directory.chain(write_zeros(tmp_path).version)[0]))
    gc.collect()
    assert sum(each() is not None for each in seen) <= 8


def test_writing_and_reading_a_version_is_linear_in_its_tables(tmp_path):
    class Name(str):
        """Makes a search in a list of names count as calls."""

        __hash__ = str.__hash__

        def __eq__(self, other):
            return str.__eq__(self, other)

    def calls(count):
        tables = {Name(f"t{n}"): np.zeros((2, 4), "f") for n in range(count)}
        with cProfile.Profile() as profile:
            publish(tmp_path / str(count), tables, pooling="sum")
            ModelDirectory(tmp_path / str(count)).newest()
        return pstats.Stats(profile).total_calls

    assert calls(1000) < 11 * calls(100)
