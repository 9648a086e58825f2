"""How a root's models share memory, queues and the lookups that name none of them."""

import asyncio
import json
import shutil
from collections import Counter
from contextlib import ExitStack

import numpy as np
import pytest

from shardbag import AsyncClient, Client, JaggedBatch, Overloaded, Unavailable
from shardbag.store.lines import keep
from tests.support.cluster import Cluster, router, run, serve, shard, wait_until
from tests.support.faults import states, wait_state
from tests.support.versions import FEATURES, QUICK, History, Traffic

MIB = 2**20


def problems(cluster):
    return {each["name"]: each["problem"] for each in cluster.router.json("/v1/models")["models"]}


def test_a_model_that_does_not_fit_is_named_and_never_displaces_one_in_use(tmp_path):
    models = {name: History(tmp_path / name, 4 * MIB, seed) for seed, name in enumerate("bcd")}
    options = f"--root={tmp_path}", "--memory=5MiB"
    planned = run("plan", *options, "--shards=2")
    assert planned.returncode == 1 and "model 'd': it does not fit" in planned.stderr
    with Cluster(options[0], 2, options[1], *QUICK) as cluster, Client(cluster.address) as client:
        assert client.models() == ["b", "c"]
        with pytest.raises(Unavailable, match=r"does not fit.*--memory is 5"):
            client.lookup(FEATURES, model="d")
        models["a"] = History(tmp_path / "a", 4 * MIB, 3)
        wait_until(lambda: "does not fit" in problems(cluster).get("a", ""), "a is refused")
        # By name alone, a shard that starts now would take a and b.
        cluster.shards[0].kill()
        cluster.shards[0].start()
        cluster.wait_whole()
        for name in "bc":
            models[name].check(client, model=name)
        shutil.rmtree(models["b"].path.rename(tmp_path / ".removed"))
        wait_until(lambda: client.models() == ["a", "c"], "a has the memory that b had")
        models["a"].check(client, model="a")


def test_an_overloaded_model_leaves_room_for_another(tmp_path):
    History(tmp_path / "hot")
    light = History(tmp_path / "light", seed=1)
    heavy = JaggedBatch(["cut"], np.zeros(40_000, np.int32), np.full(2000, 20))
    outcomes = Counter()

    async def flood(client):
        while True:
            try:
                await client.lookup(heavy, model="hot")
            except Overloaded:
                outcomes["refused"] += 1
                await asyncio.sleep(0.005)

    async def main(address):
        async with AsyncClient(address, 60, local_bytes=0) as client:
            await client.lookup(heavy, model="hot")
            floods = [asyncio.create_task(flood(client)) for _ in range(60)]
            while outcomes["beside refusals"] < 30:
                before, pooled = outcomes["refused"], await client.lookup(FEATURES, model="light")
                np.testing.assert_array_equal(pooled.values, light.expected[1])
                outcomes["beside refusals"] += outcomes["refused"] > before
            for each in floods:
                each.cancel()

    bounds = ["--max-queued-requests=10", "--local-bytes=0"]
    with Cluster(f"--root={tmp_path}", 1, router_arguments=bounds) as cluster:
        asyncio.run(asyncio.wait_for(main(cluster.address), 60))


def test_shards_move_from_a_directory_to_a_root_under_traffic(tmp_path):
    ads, feed = History(tmp_path / "ads"), History(tmp_path / "feed", seed=1)
    with ExitStack() as cleanup:
        old = [cleanup.enter_context(shard(ads.path, slot, 2, *QUICK)) for slot in range(2)]
        root = f"--root={tmp_path}"
        new = [
            cleanup.enter_context(shard(root, slot, 2, "--default-model=ads", *QUICK))
            for slot in range(2)
        ]
        for process in new:
            process.wait_ready().kill()
        front = cleanup.enter_context(router(old + new)).wait_ready()
        with Traffic(ads, front.address) as traffic:
            traffic.reach(1)
            for process in new:
                wait_state(front, process.start().wait_ready(), "foreign")
            traffic.reach(1, answers=300)  # Direct clients hear of new shards within a second.
            for process in old:
                assert process.stop() == 0
                traffic.reach(1, answers=5)
            traffic.reach(ads.update())
            for client in traffic.clients:
                feed.check(client, model="feed")


def test_serve_takes_a_root_and_a_default_model(tmp_path):
    ads, feed = History(tmp_path / "ads"), History(tmp_path / "feed", seed=1)
    with serve(f"--root={tmp_path}", "--default-model=feed") as process:
        for direct in (False, True):
            with Client(process.address, 30, direct=direct) as client:
                feed.check(client)
                ads.check(client, model="ads")
        status = json.loads(run("status", process.address, "--json").stdout)
        assert (status["model_name"], status["default_model"]) == ("feed", "feed")
        assert "Serving 2 of 2 model(s)" in process.log()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "either a model directory, or --root"),
        (["{root}/ads", "--root={root}"], "either a model directory, or --root"),
        (["{root}/ads", "--default-model=ads"], "only applies with --root"),
        (["--root={root}/ads"], "is a model directory, not a root"),
        (["--root={root}/absent"], "absent"),
        (["{root}"], "--root"),
    ],
)
def test_a_mistaken_source_is_refused(tmp_path, arguments, cause):
    History(tmp_path / "ads")
    arguments = [each.format(root=tmp_path) for each in arguments]
    with shard(*arguments[:1] or ["--threads=1"], 0, 1, *arguments[1:]) as process:
        assert process.popen.wait(60) == 1 and cause in process.log()


def test_what_is_in_use_keeps_its_memory_through_a_restart(tmp_path):
    grown, lines = History(tmp_path / "grown", 2 * MIB), History(tmp_path / "lines", 8 * MIB, 1)
    keep(lines.directory, 1)
    lines.swap()
    options = f"--root={tmp_path}", "--memory=10MiB"
    with Cluster(options[0], 2, options[1], *QUICK) as cluster, Client(cluster.address) as client:
        History(tmp_path / "added", 8 * MIB, 2)
        assert "model 'lines': it does not fit" in run("plan", *options, "--shards=2").stderr
        grown.add_ballast(12 * MIB)
        grown.swap()
        wait_until(lambda: all(map(problems(cluster).get, ["added", "grown"])), "neither fits")
        for process in cluster.shards:
            process.kill()
            process.start().wait_ready()
            wait_until(lambda: "down" not in states(cluster.router).values(), "it is found")
        wait_until(lambda: not problems(cluster)["lines"], "both shards are back")
        assert [lines.check(client, model="lines", base=base) for base in (1, 2)] == [1, 2]
        assert grown.check(client, model="grown") == 1
        assert client.models() == ["grown", "lines"]
