"""Versions that leave the directory while they are in use."""

import os

from shardbag import Client
from shardbag.store.prune import prune
from tests.support.cluster import Cluster, wait_until
from tests.support.versions import QUICK, Traffic


def test_a_leased_version_outlasts_its_files_and_a_restart_says_what_is_gone(history, tmp_path):
    leased, cache = history.update(), tmp_path / "cache"
    flags = *QUICK, "--keep-previous-seconds=0", "--cache-volume", f"--cache-dir={cache}"
    with Cluster(history.path, 2, *flags) as cluster, Client(cluster.address, 30) as client:
        with Traffic(history, cluster.address, local_bytes=0, version=leased) as traffic:
            traffic.reach(leased)
            newest = history.swap()
            wait_until(lambda: history.check(client) == newest, "the next version is served")
            # As a removal does on NFS, this would kill a process that had the file mapped.
            os.truncate(history.path / history.directory.manifest(1).data_path, 0)
            assert prune(history.directory, 1) == [1, 2]
            newest = history.update()
            wait_until(lambda: history.check(client) == newest, "its update is served")
            traffic.reach(leased, answers=20)

        cluster.shards[0].kill()
        cluster.shards[0].start()
        message = f"version {leased} was pruned or deleted"
        wait_until(lambda: message in cluster.shards[0].log(), "the shard names the cause")
        cluster.wait_whole()
        assert history.check(client) == newest
