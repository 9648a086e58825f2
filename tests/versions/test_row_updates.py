"""Row updates under load, with processes killed meanwhile."""

import multiprocessing
import time

import numpy as np

from shardbag import Client
from tests.support.cluster import Cluster, wait_until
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
