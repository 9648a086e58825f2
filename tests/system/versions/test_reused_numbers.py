"""A folder that is deleted by hand frees its number, so only the uid names a version."""

import shutil

import numpy as np

from shardbag import Client
from shardbag.store.directory import ModelDirectory
from tests.support.cluster import Cluster, run, wait_until
from tests.support.faults import frozen
from tests.support.versions import FEATURES, QUICK, held_by


def replace_from(history, number):
    """Delete this version and all later ones, and publish other rows under its number."""
    for each in range(number, history.newest + 1):
        shutil.rmtree(history.path / str(each))
    history.newest, history.seed = number - 1, history.seed + 1
    assert history.swap() == number


def wait_for_newest(history, address, **lookup):
    expected = history.expected[history.newest]
    for direct in (False, True):
        with Client(address, 30, direct=direct) as client:
            wait_until(
                lambda c=client: np.array_equal(c.lookup(FEATURES, **lookup).values, expected),
                "the new rows answer",
            )
            assert history.check(client, **lookup) == history.newest
            assert client.model().version_uid == history.directory.newest().uid


def test_the_new_rows_are_served_under_a_number_that_is_used_again(history):
    history.swap()
    with Cluster(history.path, 2, *QUICK) as up, Client(up.address, 30, direct=True) as running:
        assert history.check(running, version=2) == 2
        with frozen(*up.shards):  # They never see the directory without a version 2.
            replace_from(history, 2)
        wait_for_newest(history, up.address)
        wait_for_newest(history, up.address, version=2)
        wait_until(
            lambda: np.array_equal(running.lookup(FEATURES).values, history.expected[2]),
            "a running direct client follows",
        )
        assert "2 (withdrawn)" in run("status", up.address).stdout

        history.update()
        history.update()
        wait_for_newest(history, up.address)
        replace_from(history, 2)  # The newest number goes down.
        wait_for_newest(history, up.address)
        history.update()
        wait_for_newest(history, up.address)
        assert not any(each.metric("shardbag_shard_load_failed") for each in up.shards)


def test_servers_follow_a_directory_that_goes_back_and_forth(history, tmp_path):
    history.update()
    with Cluster(history.path, 2, *QUICK) as up, Client(up.address, 30) as client:
        (history.path / "2").rename(tmp_path / "away")
        wait_until(lambda: history.check(client) == 1, "the newest that is left answers")
        (tmp_path / "away").rename(history.path / "2")
        wait_until(lambda: history.check(client) == 2, "the restored version answers")


def test_a_replacement_that_is_damaged_raises_the_alarm(history):
    history.swap()
    with Cluster(history.path, 1, *QUICK) as up:
        with frozen(*up.shards):
            replace_from(history, 2)
            (history.path / history.directory.newest().data_path).write_bytes(b"short")
        wait_until(lambda: up.shards[0].metric("shardbag_shard_load_failed"), "it says so")
        wait_until(lambda: "truncated" in run("status", up.address).stdout, "status says why")


def test_a_pin_is_not_inherited_by_another_version_of_its_number(history, tmp_path):
    copy = shutil.copytree(history.path, tmp_path / "copy")
    history.swap()
    pinned = history.expected[2]
    history.directory.activate(2)
    with Cluster(history.path, 1, *QUICK) as up, Client(up.address, 30) as client:
        history.newest, history.seed = 1, 1
        history.swap(copy)
        shutil.rmtree(history.path / "2")
        (copy / "2").rename(history.path / "2")
        assert "has replaced the one that was pinned" in run("inspect", history.path).stderr
        np.testing.assert_array_equal(client.lookup(FEATURES).values, pinned)

        up.shards[0].kill()
        up.shards[0].start().wait_ready()
        wait_until(lambda: held_by(up.router) == {up.shards[0].address: [1]}, "it falls back")
        assert up.shards[0].metric("shardbag_shard_load_failed") == 1
        ModelDirectory(history.path).activate(2)
        wait_for_newest(history, up.address)
