"""Copies, stored rows and blocks against TorchRec: every kind of table, through every front."""

import asyncio
import os
from itertools import product

import numpy as np
import pytest

from shardbag import AsyncClient, Client
from tests.support.cluster import Cluster, environment, run, serve, wait_until
from tests.support.copies import ROOMY, held_by, warm
from tests.system.kinds.reference import POLICIES, STYLES, Kinds, Lookup
from tests.system.kinds.test_against_torchrec import (
    assert_same,
    check_client,
    check_http,
    check_unary,
)

EVERY_KIND = list(product(POLICIES, STYLES))
# With 300 samples a reply is large enough to travel in blocks, and as stored rows.
SHAPES = [(1, False, 1.0), (4, True, 1.0), (4, False, 0.2), (300, False, 1.0), (300, True, 1.0)]


@pytest.fixture(scope="module", params=[(0, ROOMY), (1, 4000), (2, ROOMY), (3, 0)], ids=str)
def served(request, tmp_path_factory):
    """With room for every table, for some, or for none."""
    seed, room = request.param
    order = np.random.default_rng(seed).permutation(len(EVERY_KIND))
    model = Kinds(seed, [EVERY_KIND[i] for i in order])
    path = model.write(tmp_path_factory.mktemp("kinds") / "m")
    with Cluster(path, 1 + seed % 3, router_arguments=[f"--local-bytes={room}"]) as cluster:
        yield model, cluster, room


def with_one_id(lookup):
    """No bag has more than one id."""
    cut = [{key: [bag[:1] for bag in bags] for key, bags in each.items()} for each in lookup[:2]]
    return Lookup(*cut, lookup.inverse)


def lookups(model, random):
    for batch_size, is_variable, share in SHAPES:
        lookup = model.lookup(random, batch_size, is_variable, share)
        yield batch_size, lookup
        if batch_size > 100:
            yield batch_size, with_one_id(lookup)


def warm_up(client, model, room):
    lookup = model.lookup(np.random.default_rng(0), 8, False)[:2]
    if room == ROOMY:
        warm(client, [table.name for table in model.schema.tables if table.ids != "zch"], *lookup)
    elif room:
        wait_until(lambda: client.lookup(*lookup) and held_by(client), "it has some copies")


def warm_router(router, model):
    features, weights, _ = model.lookup(np.random.default_rng(0), 8, False)

    def has_copies():
        router.json("/v1/lookup", {"features": features, "weights": weights})
        return "shardbag_local_table_bytes{" in router.request("/metrics")[1]

    wait_until(has_copies, "the router has some copies")


def test_every_front_answers_as_torchrec_does(served):
    model, cluster, room = served
    with (
        Client(cluster.address, 120, local_bytes=room) as routed,
        Client(cluster.address, 120, local_bytes=room, direct=True) as direct,
        Client(cluster.address, 120, local_bytes=0) as without,
    ):
        warm_up(routed, model, room)
        warm_up(direct, model, room)
        if room:
            warm_router(cluster.router, model)
        for batch_size, lookup in lookups(model, np.random.default_rng(1)):
            expected = model.expected(lookup)
            for client in (routed, direct, without):
                check_client(client, lookup, expected)
            check_http(cluster.router, lookup, expected)
            check_unary(cluster.address, lookup, expected, batch_size)
        assert bool(held_by(routed)) == bool(held_by(direct)) == bool(room)


def test_so_do_servers_that_have_no_compiled_module(tmp_path):
    hidden = "import sys; sys.modules['shardbag.native._compiled'] = None"
    (tmp_path / "sitecustomize.py").write_text(hidden)
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), environment()["PYTHONPATH"]])}
    model = Kinds(4, EVERY_KIND)
    with serve(model.write(tmp_path / "m"), "--shards=2", "--local-bytes=4000", env=env) as server:
        assert "row kernels: numpy" in server.log()
        assert "numpy on the router, numpy here" in run("status", server.address, env=env).stdout
        warm_router(server, model)
        for batch_size, lookup in lookups(model, np.random.default_rng(1)):
            check_unary(server.address, lookup, model.expected(lookup), batch_size)


@pytest.mark.parametrize("is_variable", [False, True])
def test_lookups_that_travel_together_each_get_their_own_rows(served, mode, is_variable):
    model, cluster, room = served
    random = np.random.default_rng(2)
    first = model.lookup(random, 3, is_variable)
    # Variable batches are joined if the same keys have equally many bags.
    others = [reordered(first, random) for _ in range(5)]

    async def together():
        async with AsyncClient(cluster.address, local_bytes=room, **mode) as client:
            await client.lookup(*first[:2], inverse_indices=first.inverse)
            while room and not held_by(client):
                await client.lookup(*first[:2], inverse_indices=first.inverse)
            calls = [client.lookup(*each[:2], inverse_indices=each.inverse) for each in others]
            return await asyncio.gather(*calls)

    answers = asyncio.run(asyncio.wait_for(together(), 60))
    for lookup, pooled in zip(others, answers, strict=True):
        assert_same(model.expected(lookup), pooled.keys, pooled.values, pooled.sequences)


def reordered(lookup, random):
    features, weights = {}, {}
    for key, bags in lookup.features.items():
        order = random.permutation(len(bags))
        features[key] = [bags[i] for i in order]
        if key in lookup.weights:
            weights[key] = [lookup.weights[key][i] for i in order]
    inverse = {key: random.permutation(each).tolist() for key, each in lookup.inverse.items()}
    return Lookup(features, weights, inverse)
