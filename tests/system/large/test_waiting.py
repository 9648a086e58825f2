"""Nothing waits behind work that is slow, stalled or of no use any more."""

import socket
from contextlib import ExitStack

import pytest

from shardbag import Client, InvalidRequest
from tests.support.cluster import Cluster, wait_until
from tests.support.faults import frozen
from tests.support.versions import FEATURES, QUICK, ROWS, History, held_by

MIB = 2**20


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    return History(tmp_path_factory.mktemp("models") / "model")


@pytest.fixture(scope="module")
def cluster(history):
    with Cluster(history.path, 2, *QUICK, "--keep-previous-seconds=0") as running:
        yield running


@pytest.mark.parametrize(
    "framing",
    [b"Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n", b"Content-Length: 60000000\r\n\r\n{"],
)
def test_uploads_that_stall_hold_only_what_they_sent(cluster, history, framing):
    def held():
        return [cluster.router.metric(f"shardbag_queued_{what}") for what in ("requests", "bytes")]

    with ExitStack() as uploads:
        for _ in range(20):
            upload = socket.create_connection(("127.0.0.1", cluster.router.http_port))
            uploads.enter_context(upload).sendall(
                b"POST /v1/lookup HTTP/1.1\r\nHost: a\r\n" + framing
            )
        wait_until(lambda: held() == [0, 20], "each holds its one byte")
        with Client(cluster.address) as client:
            history.check(client)
    wait_until(lambda: held() == [0, 0], "they have let go")


def test_json_past_a_limit_is_refused_before_it_is_parsed(cluster):
    # Its end is missing, which a parser would have complained of.
    status, text = cluster.router.request("/v1/lookup", b'{"features":{"cut":[' + b"[1]," * 10**5)
    assert status == 400 and "100000 samples" in text and "--max-batch-size" in text


def test_a_shards_error_does_not_wait_for_an_earlier_shard(history):
    features = {"cut": [[0] + [ROWS - 1] * 3000] + [[ROWS - 1]] * 500}
    with (
        Cluster(history.path, 2, "--max-queued-bytes=16KiB") as cluster,
        Client(cluster.address, 3, local_bytes=0) as client,
        frozen(cluster.shards[0]),
        pytest.raises(InvalidRequest, match="--max-queued-bytes"),
    ):
        client.lookup(features)


def test_a_long_load_gives_way_to_a_rollback(cluster, history):
    def states():
        replicas = cluster.router.json("/v1/shards")["replicas"]
        return [{v["version"]: v["state"] for v in r["status"]["versions"]} for r in replicas]

    history.swap()
    wait_until(lambda: list(held_by(cluster.router).values()) == [[2], [2]], "1 is let go")
    history.add_ballast(512 * MIB)
    large = history.swap()
    wait_until(lambda: all(each.get(large) == "loading" for each in states()), "it is loading")
    history.directory.activate(1)
    with Client(cluster.address) as client:
        wait_until(lambda: client.lookup(FEATURES).version == 1, "the rollback is served")
    for shard in cluster.shards:
        assert f"gave up loading version {large}" in shard.log()
        assert shard.metric("shardbag_shard_load_failed") == 0
