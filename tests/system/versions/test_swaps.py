"""Full versions come and go under load."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from shardbag import Client
from shardbag.base.errors import NotFound
from shardbag.model.schema import Schema, Table
from shardbag.store.write import write_model
from tests.support.cluster import Cluster, router, shard, wait_until
from tests.support.versions import QUICK, History, Traffic, held_by


def footprint(process):
    proc = Path(f"/proc/{process.popen.pid}")
    resident = int(re.search(r"VmRSS:\s+(\d+)", (proc / "status").read_text())[1]) * 1024
    maps = (proc / "maps").read_text()
    files = set(re.findall(r"rows-\w+", maps))
    return np.array([resident, len(os.listdir(proc / "fd")), maps.count("\n"), len(files)])


@pytest.mark.heavy
def test_thirty_swaps_of_a_50_mb_model_level_off(tmp_path):
    history, footprints = History(tmp_path / "model", ballast_bytes=50_000_000), {}
    with Cluster(history.path, 2, *QUICK) as up, Traffic(history, up.address) as traffic:
        traffic.reach(1)
        for version in range(2, 32):
            traffic.reach(history.swap())
            if version > 3:  # Keeps the disk from filling.
                shutil.rmtree(history.path / str(version - 3))
            if version in (6, 31):
                both = [[version - 1, version]] * 2
                wait_until(lambda b=both: list(held_by(up.router).values()) == b, "two are held")
                wait_until(lambda: footprint(up.shards[0])[3] == 2, "two files are mapped")
                footprints[version] = footprint(up.shards[0])
    assert traffic.paths == [list(range(1, 32))] * 2
    resident, descriptors, mappings, _ = footprints[31] - footprints[6]
    assert resident < 20_000_000  # One version on this shard is 25 MB.
    assert descriptors <= 2
    assert mappings < 25


def test_ones_swapped_for_twos_give_two_or_four_and_tables_may_change(tmp_path):
    def publish(value, *tables):
        rows = {t.name: np.full((t.num_embeddings, t.embedding_dim), value, "f") for t in tables}
        return write_model(tmp_path / "m", Schema(tables), rows).version

    def sums_until(version):
        def has_arrived():
            pooled = client.lookup({"a": [[0, 3]]})
            seen.add((pooled.version, *pooled.values[0].tolist()))
            return pooled.version == version

        wait_until(has_arrived, f"version {version} answers")

    table, seen = Table("a", 4, 1, ("a",), "sum", sharding="row_wise"), set()
    publish(1, table)
    with Cluster(tmp_path / "m", 2, *QUICK) as up, Client(up.address, 30) as client:
        sums_until(1)
        sums_until(publish(2, table))
        grown = Table("a", 40, 2, ("a",), "mean", sharding="row_wise")
        sums_until(publish(7, Table("new", 3, 1, ("new",), "sum"), grown))
        assert seen == {(1, 2), (2, 4), (3, 7, 7)}
        assert client.lookup({"new": [[2]], "a": [[39]]}).values.tolist() == [[7, 7, 7]]
        assert client.lookup({"a": [[0, 3]]}, version=2).values.tolist() == [[4]]


def test_a_rollback_is_followed_and_outlasts_imports_and_new_routers(history):
    with Cluster(history.path, 2, *QUICK) as up, Traffic(history, up.address) as traffic:
        traffic.reach(1)
        traffic.reach(history.swap())
        traffic.reach(history.swap())
        history.directory.activate(1)  # No shard holds it any more.
        traffic.reach(1)
        history.swap()
        with router(up.shards) as fresh, Client(fresh.wait_ready().address, 30) as client:
            assert history.check(client) == 1
            assert history.check(client, version=3) == 3
        assert up.shards[0].metric("shardbag_shard_wanted_version") == 1
        history.directory.activate(None)
        traffic.reach(4)
    assert [path[:4] for path in traffic.paths] == [[1, 2, 3, 1]] * 2


def test_an_old_version_stays_while_it_is_named_and_then_goes(history):
    arguments = *QUICK, "--keep-previous-seconds=0"
    with Cluster(history.path, 2, *arguments) as up, Client(up.address, 30) as client:
        with Client(up.address, 30, direct=True) as pinned:
            for version in (2, 3):
                assert history.check(pinned, version=1) == 1
                history.swap()
                wait_until(lambda v=version: history.check(client) == v, "the new one answers")
            wait_until(lambda: list(held_by(up.router).values()) == [[1, 3]] * 2, "2 has gone")
            assert history.check(pinned, version=1) == 1
        wait_until(lambda: list(held_by(up.router).values()) == [[3]] * 2, "1 has gone")
        with pytest.raises(NotFound, match=r"version 1 of .* is not held; the shards hold 3$"):
            history.check(client, version=1)


def test_resharding_from_two_to_three(history):
    with Cluster(history.path, 2, *QUICK) as old:
        old.router.kill()
        with (
            shard(history.path, 0, 3, *QUICK) as first,
            shard(history.path, 1, 3, *QUICK) as second,
            shard(history.path, 2, 3, *QUICK) as third,
        ):
            third.kill()
            with (
                router([*old.shards, first, second, third]).wait_ready() as front,
                Traffic(history, front.address) as traffic,
            ):
                traffic.reach(history.update())
                third.start()
                wait_until(lambda: sum(2 in v for v in held_by(front).values()) == 5, "all have it")
                assert front.json("/v1/shards")["num_shards"] == 2
                assert old.shards[0].stop() == 0
                old.shards[1].kill()
                traffic.reach(2, answers=10)
                assert front.json("/v1/shards")["num_shards"] == 3
                traffic.reach(history.update())
