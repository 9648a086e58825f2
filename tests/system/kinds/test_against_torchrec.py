"""Every kind of lookup, mixed in one request, on real processes and through every front."""

import asyncio
from itertools import product

import numpy as np
import pytest

from shardbag import AsyncClient, Client
from shardbag.v1.embeddings_pb2 import LookupRequest
from tests.support.cluster import Cluster
from tests.support.raw import unary_lookup
from tests.system.kinds.reference import POLICIES, STYLES, Kinds

EVERY_KIND = list(product(POLICIES, STYLES))


def assert_same(expected, keys, values, sequences, tolerance=1e-5):
    pooled, expected_sequences = expected
    assert list(keys) == list(pooled)
    if pooled:
        wanted = np.hstack(list(pooled.values()))
        assert np.shape(values) == wanted.shape
        np.testing.assert_allclose(values, wanted, rtol=tolerance, atol=tolerance)
    assert list(sequences) == list(expected_sequences)
    for name, (rows, lengths) in expected_sequences.items():
        assert list(sequences[name][1]) == lengths
        served = np.reshape(sequences[name][0], rows.shape)
        np.testing.assert_allclose(served, rows, rtol=tolerance, atol=1e-6)


def check_client(client, lookup, expected):
    for pooled, tolerance in [
        (client.lookup(lookup.as_kjts()), 1e-5),
        (client.lookup(*lookup[:2], inverse_indices=lookup.inverse, dtype="fp16"), 1e-3),
    ]:
        assert_same(expected, pooled.keys, pooled.values, pooled.sequences, tolerance)


def check_http(router, lookup, expected):
    body = dict(zip(["features", "weights", "inverse_indices"], lookup, strict=True))
    answer = router.json("/v1/lookup", body)
    sequences = {k: (v["values"], v["lengths"]) for k, v in answer.get("sequences", {}).items()}
    assert_same(expected, answer["keys"], answer["values"], sequences)


def check_unary(address, lookup, expected, batch_size):
    """As a caller in another language would, who expands a variable batch itself."""
    request = LookupRequest(batch_size=batch_size)
    for kjt in lookup.as_kjts():
        request.features.add(
            keys=kjt.keys(),
            lengths=kjt.lengths().numpy().tobytes(),
            values=kjt.values().numpy().tobytes(),
            weights=kjt.weights().numpy().tobytes() if kjt.keys()[0] in lookup.weights else b"",
            batch_size_per_key=kjt.stride_per_key() if lookup.inverse else [],
        )
    response = unary_lookup(address, request)
    values = np.frombuffer(response.values, "<f4")
    if lookup.inverse:
        outputs = {}
        for group in response.groups:
            ends = np.cumsum([0, *(response.dims[output] for output in group.outputs)])
            matrix, values = np.split(values, [group.batch_size * ends[-1]])
            matrix = matrix.reshape(group.batch_size, ends[-1])
            for i, (output, feature) in enumerate(zip(group.outputs, group.features, strict=True)):
                outputs[output] = matrix[lookup.inverse[feature], ends[i] : ends[i + 1]]
        values = np.hstack([np.empty((batch_size, 0)), *(outputs[i] for i in sorted(outputs))])
    sequences = {
        each.name: (np.frombuffer(each.values, "<f4"), np.frombuffer(each.lengths, "<i4"))
        for each in response.sequences
    }
    assert_same(expected, response.keys, values.reshape(batch_size, sum(response.dims)), sequences)


def check_every_front(cluster, model, random, shapes):
    with (
        Client(cluster.address, timeout=120) as routed,
        Client(cluster.address, timeout=120, direct=True) as direct,
    ):
        for batch_size, is_variable, share in shapes:
            lookup = model.lookup(random, batch_size, is_variable, share)
            expected = model.expected(lookup)
            check_client(routed, lookup, expected)
            check_client(direct, lookup, expected)
            check_http(cluster.router, lookup, expected)
            check_unary(cluster.address, lookup, expected, batch_size)


@pytest.mark.parametrize("seed", range(8))
def test_every_kind_together(seed, tmp_path):
    random = np.random.default_rng(seed)
    model = Kinds(seed, [EVERY_KIND[i] for i in random.permutation(len(EVERY_KIND))])
    shapes = [*product([1, 4], [False, True], [1.0, 0.2]), (40, False, 0.5)]
    with Cluster(model.write(tmp_path / "m"), 1 + seed % 3) as cluster:
        check_every_front(cluster, model, random, shapes)

        # Concurrent lookups travel as one batch, and each must get its own rows back.
        first = model.lookup(random, 1, False)
        lookups = [model.lookup(random, size, False) for size in (2, 1, 3)]

        async def together():
            async with AsyncClient(cluster.address, 60, direct=bool(seed % 2)) as client:
                in_order = [{key: each.features[key] for key in first.features} for each in lookups]
                calls = map(client.lookup, in_order, [each.weights for each in lookups])
                return await asyncio.gather(*calls)

        for lookup, pooled in zip(lookups, asyncio.run(together()), strict=True):
            assert_same(model.expected(lookup), pooled.keys, pooled.values, pooled.sequences)


def test_every_kind_on_the_triton_kernel(tmp_path):
    model = Kinds(
        1, list(zip(POLICIES, ["none", "mean", "weighted", "positions", "sum"], strict=True))
    )
    with Cluster(model.write(tmp_path / "m"), 2, "--kernel=triton", "--device=cpu") as cluster:
        check_every_front(cluster, model, np.random.default_rng(0), [(2, True, 1.0)])
