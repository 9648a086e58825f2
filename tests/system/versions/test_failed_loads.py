"""A version that cannot be loaded leaves the old one serving."""

import shutil

from shardbag import Client
from shardbag.store.directory import ModelDirectory
from tests.support.cluster import Cluster, shard, wait_until
from tests.support.versions import QUICK, History, Traffic, held_by

NO_KEEPING = (*QUICK, "--keep-previous-seconds=0")


def has_failed(process):
    return process.metric("shardbag_shard_load_failed") == 1


def holder_of_whole(cluster):
    """The shard that alone reads the table `whole`, and the other one."""
    with Client(cluster.address, 30) as client:
        (slot,) = [piece.shard for piece in client.model().pieces if piece.table == "whole"]
    return cluster.shards[slot], cluster.shards[1 - slot]


def problems(front):
    return [replica["problem"] for replica in front.json("/v1/shards")["replicas"]]


def test_corrupt_versions_are_reported_once_and_load_when_mended(history):
    with Cluster(history.path, 2, *NO_KEEPING) as up, Traffic(history, up.address) as traffic:
        victim, _ = holder_of_whole(up)
        for publish in (history.swap, history.update):
            with history.damaged(publish, "whole") as version:
                wait_until(lambda: has_failed(victim), "the load fails")
                wait_until(lambda: "checksum" in "".join(problems(up.router)), "status says why")
                assert victim.metric("shardbag_shard_wanted_version") == version
                assert victim.metric("shardbag_shard_version") == version - 1
                traffic.reach(version - 1, answers=10)
            traffic.reach(version)
            assert not has_failed(victim)
            assert victim.log().count(f"cannot load version {version}") == 1


def test_shards_that_restart_in_the_middle_of_a_swap_load_the_old_version(history):
    with Cluster(history.path, 2, *NO_KEEPING) as up, Client(up.address, 30) as client:
        victim, healthy = holder_of_whole(up)
        with history.damaged(history.swap, "whole"):
            wait_until(lambda: held_by(up.router)[healthy.address] == [1, 2], "one has both")
            for process in (healthy, victim):
                process.kill()
                process.start()
                up.wait_whole()
                assert history.check(client) == 1
            assert held_by(up.router) == {healthy.address: [1, 2], victim.address: [1]}

            # Now nobody remembers version 1.
            for process in (up.router, healthy):
                process.kill()
            for process in (healthy, up.router):
                process.start()
            up.wait_whole()
            assert history.check(client) == 1
        wait_until(lambda: history.check(client) == 2, "the mended version answers")


def test_a_replica_is_not_ready_without_the_version_that_routers_serve(history):
    with Cluster(history.path, 2, *NO_KEEPING, replicas=2) as up:
        with Client(up.address, 30) as client:
            (slot,) = [piece.shard for piece in client.model().pieces if piece.table == "whole"]
        replica = up.replicas[1 - slot][0]
        with history.damaged(history.swap, "whole"):
            replica.kill()
            (history.path / "1").rename(history.path / "away")
            replica.start().wait_ready("/healthz")
            said = "a router serves version 1, but"
            wait_until(lambda: said in replica.request("/readyz")[1], "it says why it is unready")
            assert replica.request("/readyz")[0] == 503
            (history.path / "away").rename(history.path / "1")
            replica.wait_ready()


def test_a_version_that_is_still_being_copied_in(history, tmp_path):
    source = shutil.copytree(history.path, tmp_path / "source")
    data_path = ModelDirectory(source).manifest(history.swap(source)).data_path
    content = (source / data_path).read_bytes()
    with Cluster(history.path, 2, *QUICK) as up, Traffic(history, up.address) as traffic:
        (history.path / "2").mkdir()
        with (history.path / data_path).open("wb", buffering=0) as file:
            traffic.reach(1, answers=10)
            shutil.copy(source / "2/manifest.json", history.path / "2")
            for part in (content[:700], content[700:900]):
                file.write(part)
                said = f"it has {file.tell()} bytes"
                wait_until(lambda s=said: s in problems(up.router)[0], "it has tried again")
                traffic.reach(1)
            file.write(content[900:])
        traffic.reach(2)


def test_a_shard_with_nothing_to_load_exits_with_one_message(history):
    history.update()
    (history.path / history.directory.manifest(1).data_path).write_bytes(b"short")
    with shard(history.path, 0, 1) as process:
        assert process.popen.wait(60) == 1
        assert process.log().count("is truncated") == 1
        assert "Traceback" not in process.log()


def test_two_versions_that_do_not_fit_are_changed_by_a_rolling_restart(tmp_path):
    history = History(tmp_path / "model", ballast_bytes=2**20)
    with (
        Cluster(history.path, 1, *QUICK, "--memory=1.5MiB", replicas=2) as up,
        Traffic(history, up.address) as traffic,
    ):
        traffic.reach(history.update())
        history.swap()
        wait_until(lambda: all(problems(up.router)), "both say so")
        assert "does not fit beside version 2" in problems(up.router)[0]
        assert "--memory is 1.5 MiB" in problems(up.router)[0]
        traffic.reach(2, answers=10)

        up.shards[0].kill()
        up.shards[0].start()
        traffic.reach(3)
        wait_until(lambda: list(held_by(up.router).values()) == [[3], [3]], "the other follows")
