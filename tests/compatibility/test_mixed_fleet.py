"""The release's clients, routers, shards and writers work with today's, as in a rolling upgrade."""

import json
from contextlib import ExitStack
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import shardbag
from tests.compatibility import user
from tests.compatibility.reference import EVERY_KIND, Reference, table
from tests.compatibility.release import COMMIT, Today, is_in_history, unpacked_release
from tests.support.cluster import ROOT, wait_until

pytestmark = pytest.mark.skipif(not is_in_history(), reason=f"the checkout has no commit {COMMIT}")

SIDES = ("released", "today")
TABLES = [*EVERY_KIND, table("wide", 2048, sharding="table_wise")]


class Fleet:
    """One model directory, both slots from each side, and each side's router over every mix."""

    def __init__(self, release, folder, cleanup):
        self.code = {"released": release, "today": Today()}
        self.path, self.versions = folder / "model", {}
        self.import_model("released")

        def start(side, *arguments):
            return cleanup.enter_context(self.code[side].start(*arguments))

        shard = ("shard", self.path, "--shards=2", "--poll-seconds=0.05")
        self.shards = {
            (side, slot): start(side, *shard, f"--index={slot}")
            for side, slot in product(SIDES, range(2))
        }
        for process in self.shards.values():
            process.wait_ready("/healthz")
        self.routers = {}
        for side, first, second in product(SIDES, repeat=3):
            flags = [f"--shard={self.shards[key].address}" for key in ((first, 0), (second, 1))]
            self.routers[side, first, second] = start(side, "router", *flags)
        for process in [*self.routers.values(), *self.shards.values()]:
            process.wait_ready()
        for code in self.code.values():
            cleanup.callback(code.call, user.close_clients)

    @property
    def newest(self):
        return max(self.versions, default=0)

    def run(self, writer, *arguments):
        self.code[writer].call(user.run, *arguments)

    def import_model(self, writer):
        model = Reference.random(TABLES, seed=self.newest)
        self.run(writer, "import", *model.import_arguments(self.path.parent), self.path)
        return self._add(model)

    def update(self, writer):
        update, model = self.versions[self.newest].updated(seed=self.newest)
        assert self.code[writer].call(user.publish_update, self.path, update) == self._add(model)
        return self.newest

    def compact(self, writer):
        self.run(writer, "compact", self.path)
        return self._add(self.versions[self.newest])

    def ask(self, function, *arguments):
        """What each side's client gets, routed and direct, from every router."""
        answers = {}
        for side, direct, key in product(SIDES, (False, True), self.routers):
            who = f"{side} client, {direct=}; router, shard 0 and shard 1: {', '.join(key)}"
            address = self.routers[key].address
            answers[who] = self.code[side].call(function, address, direct, *arguments)
        return answers

    def check(self, request, version):
        self.versions[version].check(self.ask(user.lookup, request), request, version)

    def reach(self, version):
        """Until all answer from this version. Each answer on the way must be right for its own."""
        request = self.versions[version].request()

        def has_arrived():
            answers = self.ask(user.lookup, request)
            named = {answer.get("version", version) for answer in answers.values()}
            for each in named:
                theirs = {who: a for who, a in answers.items() if a.get("version", version) == each}
                self.versions[each].check(theirs, request, each)
            return named == {version}

        wait_until(has_arrived, f"every client gets version {version}")
        return version

    def _add(self, model):
        self.versions[self.newest + 1] = model
        return self.newest


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    with unpacked_release(tmp_path_factory.mktemp("release")) as release:
        yield release


@pytest.fixture(scope="module")
def fleet(release, tmp_path_factory):
    with ExitStack() as cleanup:
        yield Fleet(release, tmp_path_factory.mktemp("fleet"), cleanup)


@pytest.fixture(scope="module", params=SIDES)
def writer(request, fleet):
    """The fleet serves a version that this side has imported."""
    fleet.reach(fleet.import_model(request.param))
    return request.param


@pytest.fixture
def model(fleet):
    return fleet.versions[fleet.reach(fleet.newest)]


def test_each_side_runs_its_own_code(fleet, release):
    assert Path(release.call(user.imported_from)).is_relative_to(release.folder)
    assert Path(user.imported_from()).is_relative_to(ROOT / "service")
    for (side, *_), process in [*fleet.routers.items(), *fleet.shards.items()]:
        assert (f"imported {release.folder}/service" in process.log()) == (side == "released")
    for (side, _), process in fleet.shards.items():
        assert (f"imported {release.folder}/shards" in process.log()) == (side == "released")


@pytest.mark.parametrize(
    "keys", ["shared cut", "scored", "sequence", "skip modulo unsigned", "zch", "positions"]
)
def test_each_kind_of_table_is_right_alone(fleet, model, keys):
    fleet.check(model.request(keys.split()), fleet.newest)


def test_a_batch_with_many_repeated_ids_is_right(fleet, model):
    fleet.check(model.request(["sequence", "cut", "scored"], batch_size=128), fleet.newest)


def test_steady_use_is_right_whoever_comes_to_hold_copies(fleet, model):
    # With the wide table a reply is large enough for stored rows, which released shards lack.
    request = model.request(batch_size=24)
    routers = [fleet.routers[key] for key in fleet.routers if key[0] == "today"]
    all_today = fleet.routers["today", "today", "today"]

    def has_copies():
        fleet.check(request, fleet.newest)
        return "shardbag_local_table_bytes{" in all_today.request("/metrics")[1]

    wait_until(has_copies, "today's router has copies")
    for _ in range(3):
        fleet.check(request, fleet.newest)
    fleet.reach(fleet.update("released"))
    assert not any("Traceback" in router.log() for router in routers)


def test_a_variable_batch_is_expanded(fleet, model):
    request, short = model.request(), model.request(["cut", "scored", "zch"], batch_size=4)
    request["features"] |= short["features"]
    request["weights"] |= short["weights"]
    request["inverse_indices"] = {key: [3, 1, 1, 0, 2, 3, 0, 1] * 2 for key in short["features"]}
    fleet.check(request, fleet.newest)


def test_an_fp16_reply_is_rounded_once(fleet, model):
    fleet.check(model.request() | {"dtype": "fp16"}, fleet.newest)


def test_a_reply_that_travels_in_parts_is_whole(fleet, model):
    fleet.check(model.request(["wide"], batch_size=1100), fleet.newest)  # Just over 8 MiB.


@pytest.mark.parametrize(
    ("request_", "error", "cause"),
    [
        ({"features": {"cut": [[77]]}}, "InvalidRequest", "77"),
        ({"features": {"absent": [[1]]}}, "InvalidRequest", "absent"),
        ({"features": {"scored": [[1]]}}, "InvalidRequest", "scored"),
        ({"features": {"cut": [[1]]}, "version": 999}, "NotFound", "999"),
    ],
    ids=["id", "key", "weights", "version"],
)
def test_a_refusal_keeps_its_class_and_its_cause(fleet, request_, error, cause):
    for who, answer in fleet.ask(user.lookup, request_).items():
        assert answer.get("error") == error and cause in answer["message"], f"{who}: {answer}"


def test_every_client_sees_the_model_as_the_release_does(fleet, model, release):
    expected = release.call(user.model, fleet.routers["released", "released", "released"].address)
    assert [each["name"] for each in expected["tables"]] == [each["name"] for each in TABLES]
    for who, seen in fleet.ask(user.model).items():
        assert seen == expected, who


def test_either_side_updates_and_compacts_what_the_other_wrote(fleet, writer):
    [other] = set(SIDES) - {writer}
    fleet.reach(fleet.update(other))
    fleet.reach(fleet.update(writer))
    compacted = fleet.reach(fleet.compact(other))
    fleet.run(writer, "prune", fleet.path, "--keep=1")
    assert [each.name for each in fleet.path.glob("[0-9]*")] == [str(compacted)]
    fleet.reach(fleet.update(writer))


def test_a_named_version_answers_after_the_next_has_come(fleet, writer, model):
    old = fleet.newest
    new = fleet.reach(fleet.update(writer))
    for version in (old, new):
        fleet.check(model.request() | {"version": version}, version)


def test_a_pin_rolls_every_process_back(fleet, writer):
    old, new = fleet.newest, fleet.reach(fleet.update(writer))
    fleet.run(writer, "activate", fleet.path, old)
    try:
        fleet.reach(old)
    finally:
        fleet.run(writer, "activate", fleet.path, "latest")
    fleet.reach(new)


def fields(document, path=""):
    """Where a JSON document has values, and of which type."""
    if isinstance(document, dict):
        return {each for key, value in document.items() for each in fields(value, f"{path}.{key}")}
    if isinstance(document, list):
        return {each for value in document for each in fields(value, f"{path}[]")}
    return {(path, type(document).__name__)}


def routers(fleet):
    return [fleet.routers[side, side, side] for side in SIDES]


def shards(fleet):
    return [fleet.shards[side, 0] for side in SIDES]


BODY = {"features": {"cut": [[1, 9]], "sequence": [[2]], "zch": [[7]], "skip": [[-1]]}}
OPTIONS = {"tables": ["cut"], "model": "model", "dtype": "fp16", "allow_partial": True}


@pytest.mark.parametrize(
    ("servers", "path", "body", "status"),
    [
        *[(servers, "/healthz", None, 200) for servers in (routers, shards)],
        *[(servers, "/readyz", None, 200) for servers in (routers, shards)],
        *[(routers, f"/v1/{name}", None, 200) for name in ("model", "plan", "shards")],
        (routers, "/v1/explain", BODY, 200),
        (routers, "/v1/lookup", BODY, 200),
        (routers, "/v1/lookup", BODY | OPTIONS | {"timeout": 20}, 200),
        (routers, "/v1/lookup", {"features": {"cut": [[77]]}}, 400),
        (routers, "/v1/lookup", BODY | {"model": "another"}, 404),
    ],
)
def test_an_http_route_keeps_its_status_and_its_fields(fleet, model, servers, path, body, status):
    released, today = (server.request(path, body) for server in servers(fleet))
    assert released[0] == today[0] == status
    assert not fields(json.loads(released[1])) - fields(json.loads(today[1]))


def test_the_debug_page_stays_at_the_root(fleet):
    for router in routers(fleet):
        status, text = router.request("/")
        assert status == 200 and "<html" in text


def series(process):
    """Each metric's name and type, with each of its labels, and the values of the fixed ones."""
    found = set()
    for family in text_string_to_metric_families(process.request("/metrics")[1]):
        for sample in family.samples:
            found.add((sample.name, family.type))
            for label, value in sample.labels.items():
                is_fixed = label in ("outcome", "stage", "reason")
                found.add((sample.name, family.type, f"{label}={value}" if is_fixed else label))
    return found


@pytest.mark.parametrize("servers", [routers, shards])
def test_every_metric_keeps_its_name_type_and_labels(fleet, model, servers):
    released, today = map(series, servers(fleet))
    assert released and not released - today


@pytest.mark.parametrize(
    "sizes",
    [
        {"lengths": [1, 0, 2, 0], "weights": [0.5, 1, 2]},
        {"offsets": [0, 1, 1, 3, 3]},
        {"lengths": [1, 0, 2], "batch_size_per_key": [1, 2], "inverse_indices": {"a": [0, 0]}},
    ],
)
def test_a_jagged_batch_has_the_attributes_that_it_had(release, sizes):
    arguments = {"keys": ["a", "b"], "values": [5, 6, 7], **sizes}
    released = release.call(user.jagged_batch, arguments)
    np.testing.assert_equal(user.jagged_batch(arguments), released)


def test_the_release_refuses_a_keyed_version_and_serves_the_one_before(release, tmp_path):
    rows = np.ones((3, 4))
    shardbag.publish(tmp_path, {"item": rows}, pooling="sum")
    shardbag.publish(tmp_path, {"item": ([0, 1, 2], 2 * rows)}, pooling="sum")
    for work in [(user.publish_update, tmp_path, {}), (user.run, "compact", tmp_path)]:
        with pytest.raises(AssertionError, match="requires 'keyed'"):
            release.call(*work)
    request = {"features": {"item": [[1]]}}
    with ExitStack() as cleanup:
        old_shard = cleanup.enter_context(
            release.start("shard", tmp_path, "--index=0", "--shards=1")
        )
        new_shard = cleanup.enter_context(
            Today().start("shard", tmp_path, "--index=0", "--shards=1")
        )
        old_router = cleanup.enter_context(release.start("router", f"--shard={new_shard.address}"))
        routers = [
            cleanup.enter_context(Today().start("router", f"--shard={each.address}"))
            for each in (old_shard, new_shard)
        ]
        cleanup.callback(release.call, user.close_clients)
        before, keyed = (
            release.call(user.lookup, r.wait_ready().address, False, request) for r in routers
        )
        assert (before["version"], before["pooled"]["item"][0, 0]) == (1, 1)
        assert (keyed["version"], keyed["pooled"]["item"][0, 0]) == (2, 2)
        assert "requires 'keyed'" in old_shard.log()
        assert "keyed" in release.call(user.lookup, routers[1].address, True, request)["message"]
        wait_until(
            lambda: "requires keyed" in old_router.wait_ready("/healthz").log(), "it says why"
        )
        assert old_router.request("/v1/lookup", request)[0] == 503


def test_a_released_router_is_not_trusted_with_strings(fleet):
    name = next(table["name"] for table in TABLES if table.get("ids") == "modulo")
    for side, message in [("released", "too old for them"), ("today", "takes integers")]:
        address = fleet.routers[side, side, side].address
        assert message in user.lookup(address, False, {"features": {name: [["7"]]}})["message"]


def test_base_gives_an_error_wherever_a_released_server_would_ignore_it(fleet, model):
    request = model.request(["cut"]) | {"base": fleet.newest}
    for (router, *shards), process in fleet.routers.items():
        for direct in (False, True):
            answer = user.lookup(process.address, direct, request)
            if "today" in shards and (direct or router == "today"):
                model.check({"today": answer}, request, fleet.newest)
            else:
                assert answer["error"] == "NotFound" and "too old" in answer["message"], answer
        if router == "released":
            assert process.request("/v1/lookup", request)[0] == 400


def test_the_release_sees_only_the_default_model_of_a_root(release, tmp_path):
    for name, value in {"ads": 1, "feed": 2}.items():
        shardbag.publish(tmp_path / name, {"item": np.full((3, 4), value, "f")}, pooling="sum")
    request = {"features": {"item": [[1]]}}
    with ExitStack() as cleanup:
        root = "shard", f"--root={tmp_path}", "--default-model=feed", "--index=0", "--shards=1"
        flag = f"--shard={cleanup.enter_context(Today().start(*root)).address}"
        sides = release, Today()
        routers = [cleanup.enter_context(code.start("router", flag)) for code in sides]
        for code, router, direct in product(sides, routers, (False, True)):
            cleanup.callback(code.call, user.close_clients)
            answer = code.call(user.lookup, router.wait_ready().address, direct, request)
            assert answer["pooled"]["item"][0, 0] == 2, answer
        for direct in (False, True):
            answer = user.lookup(routers[0].address, direct, request | {"model": "ads"})
            assert answer["error"] == "NotFound"
