"""`base=` follows one line of versions. Each answer is checked for the version that it names."""

import grpc
import numpy as np
import pytest

from shardbag import Client, InvalidRequest, NotFound
from shardbag.messages.lookups import encode_request
from shardbag.request.features import make_options, make_request
from tests.compatibility.user import run as command
from tests.support.cluster import Cluster, wait_until
from tests.support.copies import ROOMY
from tests.support.raw import unary_lookup
from tests.support.versions import FEATURES, QUICK, History, Traffic, held_by

BRIEF = (*QUICK, "--keep-previous-seconds=0")


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    return History(tmp_path_factory.mktemp("root") / "model")


@pytest.fixture(scope="module", params=["directory", "root"])
def cluster(request, history):
    source = [history.path]
    if request.param == "root":
        source = [f"--root={history.path.parent}", "--default-model=model"]
    with Cluster(source[0], 2, *source[1:], *BRIEF) as running:
        yield running


@pytest.fixture
def base(cluster, history):
    """A new line, which is served. No line is kept or pinned afterwards."""
    version = history.swap()
    with Client(cluster.address) as client:
        wait_until(lambda: history.check(client) == version, "the new line is served")
    yield version
    history.directory.activate(None)
    command("keep", history.path, version, "--no-longer")


def test_a_line_is_followed_through_updates_compactions_and_rollbacks(cluster, history, base):
    named = history.update()
    wait_until(lambda: cluster.router.json("/v1/model")["version"] == named, "it is served")
    with Traffic(history, cluster.address, base=named) as traffic:
        traffic.reach(named)
        for change in (history.update, history.compact, history.update):
            traffic.reach(change())
        history.directory.activate(base)
        traffic.reach(base)
        history.directory.activate(None)
        traffic.reach(history.compact())
        command("prune", history.path, "--keep=1")
        assert not (history.path / str(named)).exists()
        traffic.reach(history.update())
    with Client(cluster.address) as client:
        assert history.check(client, base=base) == history.newest


@pytest.mark.parametrize("local_bytes", [0, ROOMY])
def test_two_lines_are_served_side_by_side(cluster, history, base, local_bytes):
    with Traffic(history, cluster.address, local_bytes, base=base) as old:
        old.reach(last := history.update())
        retrained = history.swap()
        wait_until(lambda: cluster.router.json("/v1/model")["version"] == retrained, "it is served")
        with Traffic(history, cluster.address, local_bytes, base=retrained) as new:
            new.reach(newest := history.update())
            old.reach(last, answers=20)
            old.reach(reverted := history.revert(last))
            old.reach(history.update())
            new.reach(newest, answers=20)
    assert {v for path in old.paths for v in path} <= {base, last, reverted, reverted + 1}
    assert {v for path in new.paths for v in path} <= {retrained, newest}


def test_a_kept_line_outlasts_a_prune_and_a_restart_of_every_process(cluster, history, base):
    last = history.update()
    command("keep", history.path, base)
    retrained = history.swap()
    command("prune", history.path, "--keep=1")
    for process in (cluster.router, *cluster.shards):
        process.kill()
    for process in (cluster.router, *cluster.shards):
        process.start()
    cluster.wait_whole()
    for direct in (False, True):
        with Client(cluster.address, 30, direct=direct) as client:
            assert history.check(client, base=base) == last
            assert history.check(client, base=retrained) == history.check(client) == retrained


def test_a_line_in_use_outlasts_a_restart_of_the_shards(cluster, history, base, client):
    history.check(client, base=base)
    retrained = history.swap()
    wait_until(lambda: history.check(client) == retrained, "the retrained model is served")
    for shard in cluster.shards:
        assert history.check(client, base=base) == base
        shard.kill()
        shard.start()
        cluster.wait_whole()
    assert history.check(client, base=base) == base


def test_a_line_that_is_not_held_is_not_found_until_it_is_kept(cluster, history, base):
    history.swap()
    wait_until(lambda: all(base not in held for held in held_by(cluster.router).values()), "gone")
    for direct in (False, True):
        refusal = pytest.raises(NotFound, match=f"shardbag keep MODEL_DIR {base}")
        with Client(cluster.address, direct=direct) as client, refusal:
            history.check(client, base=base)
    command("keep", history.path, base)
    wait_until(lambda: all(base in held for held in held_by(cluster.router).values()), "loaded")
    with Client(cluster.address) as client:
        assert history.check(client, base=base) == base


def test_http_and_stock_grpc_take_a_base_and_confirm_it(cluster, history, base):
    command("keep", history.path, base)
    last, retrained = history.update(), history.swap()
    wait_until(lambda: cluster.router.json("/v1/model")["version"] == retrained, "it is served")
    wait_until(lambda: cluster.router.json(f"/v1/model?base={base}")["version"] == last, "known")
    answer = cluster.router.json("/v1/lookup", {"features": FEATURES, "base": base})
    assert answer["version"] == last
    values = np.array(answer["values"])
    np.testing.assert_array_equal(values, history.expected[last])

    def stock(number):
        request = make_request(FEATURES, None, None, make_options(None, base=number))
        return unary_lookup(cluster.address, encode_request(request))

    reply = stock(base)
    assert (reply.base, reply.version, reply.values) == (base, last, values.astype("f").tobytes())
    with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
        stock(10**6)


@pytest.mark.parametrize("options", [{"base": 1, "version": 1}, {"base": -1}, {"base": "1"}])
def test_a_bad_base_is_refused(cluster, options):
    with Client(cluster.address) as client, pytest.raises(InvalidRequest, match="base"):
        client.lookup(FEATURES, **options)
    status, text = cluster.router.request("/v1/lookup", {"features": FEATURES} | options)
    assert status == 400 and "base" in text


def test_a_revert_of_one_line_is_served_while_another_is_pinned(cluster, history, base, client):
    command("keep", history.path, base)
    history.update()
    history.directory.activate(history.swap())
    wait_until(lambda: history.check(client) == history.newest, "the pin is served")
    reverted = history.revert(base)
    wait_until(lambda: history.check(client, base=base) == reverted, "the revert is served")
