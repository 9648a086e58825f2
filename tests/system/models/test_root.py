"""One set of shards serves a folder of models. Each answer is checked against its own model."""

import asyncio
import json
import shutil
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path

import grpc
import numpy as np
import pytest

import shardbag
from shardbag import Client, InvalidRequest, NotFound, Unavailable
from shardbag.messages.lookups import encode_request
from shardbag.request.features import make_options, make_request
from tests.compatibility.user import run as command
from tests.support.callers import Callers
from tests.support.cluster import Cluster, run, wait_until
from tests.support.copies import ROOMY, warm
from tests.support.raw import unary_lookup
from tests.support.versions import FEATURES, QUICK, History, Traffic

NAMES = ["2025", "ads", "feed & more"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("root")


@pytest.fixture(scope="module")
def models(root):
    (root / "notes.txt").write_text("no model")
    (root / "empty").mkdir()
    return {name: History(root / name, seed=seed) for seed, name in enumerate(NAMES)}


@pytest.fixture(scope="module")
def cluster(root, models):
    with Cluster(f"--root={root}", 2, *QUICK) as running:
        yield running


@pytest.fixture
def clients(cluster):
    with Client(cluster.address, 30) as routed, Client(cluster.address, 30, direct=True) as direct:
        yield routed, direct


@pytest.fixture
def others(cluster, models):
    """No lookup of another model fails or is wrong meanwhile."""
    with Traffic(models["ads"], cluster.address, model="ads") as traffic:
        traffic.reach(models["ads"].newest)
        yield
        traffic.reach(models["ads"].newest)


def listed(cluster):
    return {each["name"]: each for each in cluster.router.json("/v1/models")["models"]}


def reach(clients, history):
    """Until the newest version answers. Until then the model may be unknown, or loading."""

    def has_arrived(client):
        with suppress(NotFound, Unavailable):
            return history.check(client, model=history.path.name) == history.newest

    wait_until(lambda: all(map(has_arrived, clients)), f"version {history.newest} answers")


def remove(cluster, history):
    # Renamed first, so that no shard sees half a model.
    shutil.rmtree(history.path.rename(history.path.with_name(".removed")))
    wait_until(lambda: history.path.name not in listed(cluster), "the model is gone")


def test_each_model_answers_with_its_own_rows(client, models):
    assert client.models() == NAMES
    for name, history in models.items():
        history.check(client, model=name)
        assert client.model(model=name).name == name


def test_a_client_has_a_model_that_each_call_may_override(cluster, models, mode):
    with Client(cluster.address, model="ads", **mode) as client:
        models["ads"].check(client)
        models["2025"].check(client, model="2025")
        assert client.model().name == client.status()["model_name"] == "ads"


def test_concurrent_lookups_of_several_models_are_never_joined(cluster, models, mode):
    async def look_up():
        async with shardbag.AsyncClient(cluster.address, **mode) as client:
            return await asyncio.gather(*(client.lookup(FEATURES, model=n) for n in NAMES * 20))

    for name, pooled in zip(NAMES * 20, asyncio.run(look_up()), strict=True):
        np.testing.assert_array_equal(pooled.values, models[name].expected[pooled.version])


def test_each_model_has_its_own_copies(cluster, models, mode):
    with Client(cluster.address, local_bytes=ROOMY, **mode) as client:
        for name in NAMES:
            warm(client, FEATURES, FEATURES, model=name)
        for name, history in models.items():
            history.check(client, model=name)


def test_http_and_stock_grpc_name_the_model(cluster, models):
    for name, history in models.items():
        answer = cluster.router.json("/v1/lookup", {"features": FEATURES, "model": name})
        expected = history.expected[answer["version"]]
        np.testing.assert_array_equal(answer["values"], expected)
        request = make_request(FEATURES, None, None, make_options(name))
        assert unary_lookup(cluster.address, encode_request(request)).values == expected.tobytes()
    for route in ("model", "plan", "shards"):
        assert cluster.router.request(f"/v1/{route}?model=feed+%26+more")[0] == 200
        assert cluster.router.request(f"/v1/{route}?model=absent")[0] == 404
    assert list(listed(cluster)) == NAMES
    status, text = cluster.router.request("/v1/lookup?base=9", {"features": {}, "model": "ads"})
    assert status == 400 and "give base in the JSON body" in text


def test_a_missing_or_unknown_name_gets_the_list_of_names(cluster, client):
    with pytest.raises(InvalidRequest, match=r"name a model.*'2025', 'ads', 'feed & more'"):
        client.lookup(FEATURES)
    for name in ("absent", "empty", "../ads"):
        with pytest.raises(NotFound, match=r"is not served.*'2025', 'ads', 'feed & more'"):
            client.lookup(FEATURES, model=name)
    with pytest.raises(grpc.RpcError) as raised:
        request = make_request(FEATURES, None, None, make_options("absent"))
        unary_lookup(cluster.address, encode_request(request))
    assert raised.value.code() == grpc.StatusCode.NOT_FOUND


def test_metrics_count_by_model_and_take_no_label_from_a_caller(cluster, models):
    def counts():
        return [cluster.router.metric("shardbag_requests_total", model=name) for name in NAMES]

    before = counts()
    cluster.router.json("/v1/lookup", {"features": FEATURES, "model": "ads"})
    assert (
        cluster.router.request("/v1/lookup", {"features": FEATURES, "model": "made-up"})[0] == 404
    )
    assert np.subtract(counts(), before).tolist() == [0, 1, 0]
    for process in (cluster.router, *cluster.shards):
        assert "made-up" not in process.request("/metrics")[1]
    for name, history in models.items():
        assert cluster.router.metric("shardbag_model_version", model=name) == history.newest


def test_the_commands_take_a_model(cluster, root, models, tmp_path):
    (request := tmp_path / "request.json").write_text(json.dumps({"features": FEATURES}))
    answer = json.loads(command("lookup", cluster.address, request, "--model=2025"))
    expected = models["2025"].expected[answer["version"]]
    np.testing.assert_array_equal(answer["values"], expected)
    assert all(name in command("status", cluster.address) for name in NAMES)
    assert "Model 'ads'" in command("status", cluster.address, "--model=ads")
    bench = command("bench", cluster.address, "--model=ads", "--seconds=0.2", "--json")
    assert json.loads(bench)["answered"] > 0


def test_verify_compares_the_named_model(cluster, root, clients, tmp_path):
    np.save(source := tmp_path / "item.npy", rows := np.arange(12, dtype="f").reshape(4, 3))
    for name, values in {"right": rows, "wrong": rows + 1}.items():
        shardbag.publish(root / name, {"item": values}, pooling="sum")
    try:
        wait_until(lambda: {"right", "wrong"} <= set(clients[0].models()), "both are served")
        verify = "verify", cluster.address, source, "--pooling=sum"
        assert [run(*verify, f"--model={name}").returncode for name in ("right", "wrong")] == [0, 1]
    finally:
        for name in ("right", "wrong"):
            shutil.rmtree(root / name)
        wait_until(lambda: list(listed(cluster)) == NAMES, "both are gone")


def test_plan_gives_the_bytes_that_the_shards_hold(cluster, root):
    planned = json.loads(command("plan", f"--root={root}", "--shards=2", "--json"))
    assert list(planned["models"]) == NAMES
    for slot, total in enumerate(planned["total"]):
        assert cluster.router.metric("shardbag_table_bytes", shard=str(slot)) == total


def test_a_model_comes_changes_and_goes_and_frees_its_memory(cluster, root, clients, others):
    history = History(root / "passing", seed=7)
    reach(clients, history)
    uids = [history.directory.manifest(1).uid]

    def mapped():
        maps = [Path(f"/proc/{shard.popen.pid}/maps").read_text() for shard in cluster.shards]
        return [any(uid in text for uid in uids) for text in maps]

    assert all(mapped())
    for change in (history.update, history.swap):
        uids.append(history.directory.manifest(change()).uid)
        reach(clients, history)
    with Callers([], [partial(history.check, each, model="passing") for each in clients]) as load:
        remove(cluster, history)
        wait_until(lambda: not any(mapped()), "the shards have let go of its rows")
    assert {type(error) for error in load.errors} == {NotFound}
    for client in clients:
        with pytest.raises(NotFound, match="'passing' is not served"):
            client.lookup(FEATURES, model="passing")
    assert "passing" not in cluster.router.request("/metrics")[1]


def test_a_copied_folder_is_a_model_of_its_own(cluster, root, models, clients):
    original = History(root / "original", seed=8)
    twin = original.copy_to(root / ".twin")
    twin.path = twin.path.rename(root / "twin")
    for history in (original, twin):
        reach(clients, history)
    original.update()
    twin.swap()
    for history in (original, twin, original):
        reach(clients, history)
    original.directory.activate(1)
    for client in clients:
        wait_until(lambda c=client: original.check(c, model="original") == 1, "the pin is served")
    shutil.rmtree(original.path.rename(root / ".old"))
    twin.path = twin.path.rename(root / "original")

    def is_promoted(client):
        with suppress(NotFound, Unavailable):
            return client.lookup(FEATURES, model="original").version == twin.newest

    wait_until(lambda: all(map(is_promoted, clients)), "the old folder's pin is forgotten")
    reach(clients, twin)
    remove(cluster, twin)
    wait_until(lambda: list(listed(cluster)) == NAMES, "both names are gone")


def test_another_model_may_take_a_name_at_once(cluster, root, clients, others):
    first, second = History(root / "reused", seed=9), History(root / ".next", seed=10)
    reach(clients, first)
    for client in clients:
        first.check(client, model="reused", base=1)
    first.path.rename(root / ".old")
    second.path = second.path.rename(root / "reused")

    def is_second(client):
        with suppress(NotFound, Unavailable):
            values = client.lookup(FEATURES, model="reused").values
            assert any(np.array_equal(values, each.expected[1]) for each in (first, second))
            return np.array_equal(values, second.expected[1])

    wait_until(lambda: all(map(is_second, clients)), "the second model answers")
    for client in clients:
        with pytest.raises(NotFound, match="another has taken its number"):
            client.lookup(FEATURES, model="reused", base=1)
    shutil.rmtree(root / ".old")
    remove(cluster, second)


@pytest.mark.parametrize("damaged", ["manifest.json", "*.safetensors"])
def test_a_damaged_model_is_named_and_served_once_mended(cluster, root, clients, others, damaged):
    history = History(root / ".staged", seed=11)
    [file] = history.path.glob(f"1/{damaged}")
    file.write_bytes((sound := file.read_bytes())[:-40])
    history.path = history.path.rename(root / "broken")
    wait_until(lambda: file.name in listed(cluster).get("broken", {}).get("problem", ""), "named")
    assert clients[0].models() == NAMES
    for client in clients:
        with pytest.raises(Unavailable, match=file.name):
            client.lookup(FEATURES, model="broken")
    for process in (cluster.router, *cluster.shards):
        assert process.request("/readyz")[0] == 200
    (history.path / "1" / file.name).write_bytes(sound)
    reach(clients, history)
    remove(cluster, history)


def test_a_listing_that_fails_removes_no_model(cluster, root, models, clients):
    away = root.rename(root.with_name("away"))
    try:
        wait_until(lambda: "new models: " in command("status", cluster.address), "it is reported")
        assert clients[0].models() == NAMES
        for client, name in product(clients, NAMES):
            models[name].check(client, model=name)
    finally:
        away.rename(root)
    models["2025"].update()
    reach(clients, models["2025"])


def test_every_model_is_back_after_a_restart_beside_a_damaged_one(cluster, root, models, clients):
    (root / "junk/1").mkdir(parents=True)
    (root / "junk/1/manifest.json").write_text("{")
    for process in (cluster.router, *cluster.shards):
        process.kill()
    for process in (cluster.router, *cluster.shards):
        process.start()
    cluster.wait_whole()
    for client, name in product(clients, NAMES):
        assert models[name].check(client, model=name) == models[name].newest
    assert "manifest.json" in listed(cluster)["junk"]["problem"]
    assert all("'junk'" in shard.log() for shard in cluster.shards)
