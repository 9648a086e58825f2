"""With two replicas of each shard and two routers, losing any one process fails no request."""

import signal
import time

import pytest

from tests.support.cluster import Cluster, router, shard, wait_until
from tests.support.faults import frozen, rigged, wait_state
from tests.support.load import Load


@pytest.fixture(scope="module")
def cluster(model_dir):
    with Cluster(model_dir, 2, replicas=2) as running, router(running.shards) as second:
        running.routers = [running.router, second.wait_ready()]
        yield running


@pytest.fixture
def load(cluster, reference):
    for process in cluster.shards:
        wait_seen(cluster, process)
    with Load(reference, [each.address for each in cluster.routers]) as running:
        running.advance()
        yield running
        running.advance()
    assert running.errors == []


def wait_seen(cluster, process):
    for each in cluster.routers:
        for replica in cluster.shards if process is each else {process} & {*cluster.shards}:
            wait_state(each, replica, "serving")


def wait_direct_client_has(load, process):
    """It hears of a replica from a router, and so a little later."""

    def has_it():
        statuses = load.clients[1]._client._session._direct._cluster.polled
        return any(str(connection.address) == process.address for connection in list(statuses))

    wait_until(has_it, "the direct client has the replica")


def test_both_replicas_of_each_shard_get_work(cluster, load):
    before = [each.metric("shardbag_shard_ids_total") for each in cluster.shards]
    load.advance(20)
    for process, count in zip(cluster.shards, before, strict=True):
        assert process.metric("shardbag_shard_ids_total") > count


def test_killing_each_process_in_turn_fails_nothing(cluster, load):
    for process in [*cluster.shards, *cluster.routers]:
        process.kill()
        load.advance()
        wait_seen(cluster, process.start().wait_ready())
        if process in cluster.shards:
            wait_direct_client_has(load, process)
        load.advance()


def test_freezing_each_process_in_turn_fails_nothing(cluster, load):
    for process in [*cluster.shards, *cluster.routers]:
        with frozen(process):
            load.advance(30)
            if process in cluster.shards:
                wait_state(cluster.router, process, "stalled", "down")
            load.advance()
        wait_seen(cluster, process)
        load.advance()
    assert sum(each.metric("shardbag_retries_total", reason="hedge") for each in cluster.routers)


def test_a_rolling_restart_that_waits_only_for_readyz_fails_nothing(cluster, load):
    for process in [*cluster.shards, *cluster.routers]:
        assert process.stop() == 0
        time.sleep(0.6)  # With its start, until its callers dial at their slowest.
        process.start().wait_ready()
    for process in [*cluster.shards, *cluster.routers]:
        assert "Traceback" not in process.log()


def test_a_replica_whose_event_loop_is_stuck_is_taken_out_and_brought_back(
    cluster, model_dir, reference, tmp_path, keep
):
    stuck = keep(shard(model_dir, 0, 2, **rigged(tmp_path)))
    front = keep(router([stuck, cluster.replicas[0][0], cluster.replicas[1][0]])).wait_ready()
    wait_state(front, stuck.wait_ready(), "serving")
    with Load(reference, front.address) as load:
        load.advance()
        (tmp_path / "stuck").touch()
        stuck.send_signal(signal.SIGUSR1)
        wait_state(front, stuck, "stalled")
        assert front.metric("shardbag_replicas", shard="0") == 1
        load.advance(20)
        (tmp_path / "stuck").unlink()
        wait_state(front, stuck, "serving")
        load.advance()
        before = stuck.metric("shardbag_shard_ids_total")
        wait_until(lambda: stuck.metric("shardbag_shard_ids_total") > before, "it gets work again")
    assert load.errors == []
