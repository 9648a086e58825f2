"""Random inserts, replacements, deletes, compactions and rollbacks, against Python dicts."""

from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest

import shardbag
from shardbag.messages.pools import (
    decode_bags,
    decode_blocks,
    decode_not_found,
    encode_pool_request,
)
from shardbag.request.features import make_request
from shardbag.request.request import Options
from shardbag.routing.merge import merge
from shardbag.routing.prepare import prepare
from shardbag.routing.route import Route
from shardbag.routing.split import split
from shardbag.store.activations import VersionId
from shardbag.store.compact import compact
from shardbag.store.directory import ModelDirectory
from shardbag.store.keyed.folding import key_counts
from shardbag.v1.shards_pb2 import PoolRequest
from shardbag_shards.kernels import spare_rows
from shardbag_shards.server.keys import find_keys
from shardbag_shards.server.validation import check_bags
from shardbag_shards.versions import loaded_version
from shardbag_shards.versions.loaded_version import Hardware, Planning
from shardbag_shards.versions.loader import Loader
from tests.shards.kernels.backends import Backend
from tests.support.cluster import Cluster, wait_until
from tests.support.copies import ROOMY, cache_of, ids_pooled_by, warm
from tests.support.keyed import DictModel, DictTable, every_kind, integers, strings
from tests.support.pooling import pool_as_a_shard


class Shards:
    """The shards' own code and the router's, in this process, so that many histories are quick."""

    def __init__(self, directory, count):
        self._directory, self.held = directory, {}
        self._loaders = [
            Loader(directory, slot, Planning(count), Hardware()) for slot in range(count)
        ]

    def load(self, number):
        if number in self.held:
            return
        version, loaded = VersionId(number, self._directory.manifest(number).uid), []
        for slot, loader in enumerate(self._loaders):
            outcome = loader.load(version, [each[slot] for each in self.held.values()], True)
            assert outcome.error is None, outcome.error
            loaded.append(outcome.loaded[-1])
        self.held[number] = loaded

    def lookup(self, number, features, weights):
        request, model = (
            make_request(features, weights, None, Options()),
            self.held[number][0].model,
        )
        route = Route(model.schema, model.plan, request.signature(), frozenset(range(99)))
        prepared, blocks, not_found = prepare(route, request), [], []
        for slot, loaded in enumerate(self.held[number]):
            if work := [each for each in split(route, prepared) if each.kernel_call.shard == slot]:
                sent = PoolRequest.FromString(encode_pool_request(model, slot, work)).bags
                checked = [check_bags(decode_bags(bags), loaded.locator) for bags in sent]
                found = find_keys(loaded.locator, checked)
                data = b"".join(pool_as_a_shard(loaded, found.work))
                blocks += decode_blocks(work, memoryview(data))
                not_found += decode_not_found(work, found.response) if found.response else []
        return merge(route, prepared, blocks, number, [], not_found)


def live_through(path, seed, model, steps, tolerance=1e-5):
    random, directory = np.random.default_rng(seed), ModelDirectory(path)
    versions = {model.publish(path, random, share=(0, 0.1, 0.6)[seed % 3]): model.copy()}
    shards, plans = Shards(directory, 1 + seed % 4), set()
    for _ in range(steps):
        step = random.choice(
            ["update", "compact", "roll back", "reshard"], p=[0.6, 0.1, 0.22, 0.08]
        )
        wanted = max(versions)
        if step == "update":
            for _ in range(random.integers(1, 4)):
                wanted = model.update(path, random)
                versions[wanted] = model.copy()
        elif step == "compact" and (folded := compact(directory)):
            wanted, versions[folded.version] = folded.version, model.copy()
        elif step == "roll back":
            wanted = random.choice(list(versions)).item()
        elif step == "reshard":
            shards, plans = Shards(directory, random.integers(1, 6).item()), set()
        shards.load(wanted)
        # Versions that are still held must answer as they did.
        for number in list(shards.held):
            request = versions[number].request(random, 6, longest=8)
            versions[number].check(shards.lookup(number, *request), *request, tolerance)
            plans.add(shards.held[number][0].model.plan.id)
            if number != wanted and random.random() < 0.5:
                del shards.held[number]
        counts = {name: len(table.rows) for name, table in versions[wanted].tables.items()}
        assert key_counts(directory, directory.manifest(wanted)) == counts
        assert sum(each.table_rows["cut"] for each in shards.held[wanted]) == counts["cut"]
        assert len(plans) == 1


def small_model():
    return DictModel(
        {
            "cut": DictTable(integers(40), "mean", "skip", "int8"),
            "whole": DictTable(strings(30), "sum", "default", "fp16", "table_wise", True),
            "copied": DictTable(integers(20), "none", "skip", "int4", "data_parallel", dim=5),
            "strict": DictTable(strings(25), "sum", "error"),
        }
    )


@pytest.mark.parametrize("seed", range(12))
def test_random_histories_equal_the_dicts(tmp_path, seed):
    live_through(tmp_path, seed, small_model(), steps=25)


@pytest.mark.parametrize("seed", range(3))
def test_a_table_outgrows_its_spare_rows(tmp_path, monkeypatch, caplog, seed):
    monkeypatch.setattr(spare_rows, "_LEAST_CPU_BYTES", 256)
    live_through(tmp_path, seed, small_model(), steps=15)
    assert "no spare rows left; loading version" in caplog.text


@pytest.mark.parametrize(
    "backend",
    [Backend("fbgemm", "gpu_code_on_cpu"), Backend("fbgemm", "cuda"), Backend("triton", "cuda")],
    ids=str,
)
def test_so_do_histories_on_the_gpus_pooler(tmp_path, monkeypatch, backend):
    backend.require()
    monkeypatch.setattr(
        loaded_version,
        "open_pooler",
        lambda buffer, pieces, spare_rows, **_: backend.open(buffer, pieces, spare_rows),
    )
    for seed in range(2):
        live_through(tmp_path / str(seed), seed, small_model(), 12, 5 * backend.tolerance)


def test_real_processes_follow_a_table_from_empty(tmp_path):
    random, model, directory = np.random.default_rng(0), every_kind(), ModelDirectory(tmp_path)
    versions = {model.publish(tmp_path, random, share=0): model.copy()}
    with ExitStack() as stack:
        options = "--poll-seconds=0.02", "--keep-previous-seconds=0"
        copying = [f"--local-bytes={ROOMY}"]
        cluster = stack.enter_context(Cluster(tmp_path, 3, *options, router_arguments=copying))
        clients = [
            stack.enter_context(
                shardbag.Client(cluster.address, 30, direct=direct, local_bytes=size)
            )
            for direct, size in [(False, 0), (True, 0), (True, ROOMY)]
        ]

        def is_served(client, number):
            """Whichever version answers, all of its answer is that version's."""
            features, weights = versions[number].request(random, 4)
            features = {name: bags for name, bags in features.items() if "error" not in name}
            del weights["error_weighted"]
            pooled = client.lookup(features, weights)
            versions[pooled.version].check(pooled, features, weights)
            return pooled.version == number

        for step in "uuubuucubu":
            wanted = directory.activate(None).version
            if step == "u":
                wanted = model.update(tmp_path, random, most=30)
            elif step == "c":
                wanted = compact(directory).version
            versions[max(wanted, *versions)] = model.copy()
            if step == "b":
                wanted = directory.activate(2).version
            for client in clients:
                wait_until(partial(is_served, client, wanted), f"version {wanted} is served")

        shardbag.publish(
            tmp_path,
            {"big": (np.arange(30_000), np.ones((30_000, 32)))},
            pooling="sum",
            unknown="zeros",
        )
        only_changed_keys_travel(tmp_path, cluster, clients[2])


def only_changed_keys_travel(path, cluster, client):
    wait_until(lambda: client.model().keys == ["big"], "the new table is served")
    wait_until(lambda: "big" in str(catch(client.lookup, {"big": [[1]]})), "the client has it")
    warm(client, ["big"], {"big": [[1]]})
    before = cache_of(client).fetched_bytes
    shardbag.publish_update(path, {"big": ([-5, 2], np.full((2, 32), 7.0))}, delete={"big": [3]})

    def is_local_and_new():
        ids = ids_pooled_by(cluster.shards)
        sums = client.lookup({"big": [[1], [2], [3], [-5]]}).values[:, 0].tolist()
        assert sums in ([1, 1, 1, 0], [1, 7, 0, 7])
        return sums[1] == 7 and ids_pooled_by(cluster.shards) == ids

    wait_until(is_local_and_new, "the copy has the update")
    assert cache_of(client).fetched_bytes - before == 2 * (8 + 128) + 8


def catch(work, *arguments):
    try:
        return work(*arguments).keys
    except shardbag.InvalidRequest:
        return []
