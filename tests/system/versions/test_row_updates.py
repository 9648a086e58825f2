"""Row updates under load, with processes killed meanwhile."""

import multiprocessing
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from shardbag import Client, Unavailable
from tests.support.cluster import Cluster, router, shard, wait_until
from tests.support.faults import frozen, wait_state
from tests.support.versions import QUICK, Traffic, held_by, publish_without_end


def test_two_hundred_updates_then_a_rollback_into_the_chain(history):
    with (
        Cluster(history.path, 2, *QUICK) as up,
        Traffic(history, up.address) as traffic,
        Client(up.address, 30) as client,
    ):
        traffic.reach(1)
        for _ in range(200):
            if (version := history.update()) % 8 == 1:
                traffic.reach(version)
        assert all(path == sorted(path) and path[-1] == 201 for path in traffic.paths)
        for version in range(170, 202):
            assert history.check(client, version=version) == version

        assert 50 not in held_by(up.router)[up.shards[0].address]
        for version in (190, 50, 1):
            history.directory.activate(version)
            traffic.reach(version)
            assert history.check(client, version=201) == 201
        history.directory.activate(None)
        traffic.reach(history.update())
        # All of that used the rows that were loaded at the start, and one kernel.
        assert up.shards[0].log().count("pooling on") == 1


def test_publishers_and_replicas_are_killed_at_random_moments(history):
    for _ in range(2000):
        history.expect_update()
    random = np.random.default_rng(0)

    def newest():
        return history.directory.wanted().version

    with (
        Cluster(history.path, 2, *QUICK, replicas=2) as up,
        Traffic(history, up.address) as traffic,
    ):
        traffic.reach(1)
        for victim in random.permutation(up.shards):
            publisher = multiprocessing.get_context("forkserver").Process(
                target=publish_without_end, args=(history.path,), daemon=True
            )
            publisher.start()
            try:
                before = newest()
                wait_until(lambda before=before: newest() > before, "it publishes")
                time.sleep(random.uniform(0, 0.1))
                victim.kill()
                victim.start()
                time.sleep(random.uniform(0, 0.3))
            finally:
                publisher.kill()
                publisher.join()
            up.wait_whole()
            traffic.reach(newest(), answers=5)


def test_a_lookup_waits_for_a_replica_that_is_one_update_behind(history, tmp_path):
    # The slow replica has a copy of the directory, in which the update's rows are a pipe.
    copy, staged = shutil.copytree(history.path, tmp_path / "copy"), tmp_path / "staged"
    with (
        shard(history.path, 0, 1, *QUICK) as quick,
        shard(copy, 0, 1, *QUICK) as slow,
        router([quick, slow]) as front,
        Client(front.wait_ready().address, 30) as client,
        ThreadPoolExecutor() as threads,
    ):
        wait_state(front, slow, "serving")
        wait_state(front, quick, "serving")
        with frozen(front):  # Its lease would have the slow one try before the pipe is there.
            data = history.directory.manifest(history.update()).data_path
            shutil.copytree(history.path / "2", staged, ignore=shutil.ignore_patterns("rows-*"))
            os.mkfifo(staged / os.path.basename(data))
            staged.rename(copy / "2")
        wait_until(lambda: history.check(client) == 2, "the update is served")
        history.check(client, version=2)
        quick.kill()
        wait_state(front, quick, "down")
        with pytest.raises(Unavailable, match="no live replica"):
            history.check(client, version=2)  # It does not wait for ever.

        wait_until(lambda: front.metric("shardbag_queued_requests") == 0, "the router is idle")
        lookup = threads.submit(history.check, client, version=2)
        wait_until(lambda: front.metric("shardbag_queued_requests") == 1, "the lookup waits")
        (copy / data).write_bytes((history.path / data).read_bytes())
        assert lookup.result() == 2
