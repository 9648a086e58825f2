"""Many short sequences are looked up side by side, and must come back as if they were not."""

import numpy as np
import pytest

from shardbag import Client, InvalidRequest
from shardbag.model.schema import Table
from shardbag.planner.planner import make_plan
from shardbag.request.features import make_request
from shardbag.request.request import Options
from shardbag.routing.route import Route
from tests.support.cluster import Cluster
from tests.support.models import Reference

ROWS = 50
MODEL = Reference(
    [
        Table("a", ROWS, 4, ("a", "shared"), "none", sharding="row_wise"),
        Table("b", ROWS, 7, ("b",), "none", dtype="int8", sharding="table_wise"),
        Table("c", ROWS, 16, ("c", "shared"), "none", dtype="fp16", sharding="table_wise"),
        Table("d", ROWS, 4, ("d",), "none", dtype="int4", sharding="data_parallel"),
        Table("skip", ROWS, 3, ("skip",), "none", ids="skip", sharding="row_wise"),
        Table("pooled", ROWS, 4, ("b",), "mean"),
    ]
)
MODEL.source["a"][ROWS - 1] = 1e6  # Too large for fp16.


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(MODEL.write(tmp_path_factory.mktemp("stacked") / "m"), 2) as running:
        yield running


def random_features(random, batch_size):
    def bags(key):
        lengths = random.integers(random.integers(1, 5), size=batch_size)
        return [random.integers(2 * ROWS if key == "skip" else ROWS - 1, size=n) for n in lengths]

    return {key: bags(key) for key in MODEL.schema.tables_of}


def is_stacked(features):
    request = make_request(features, None, None, Options())
    route = Route(MODEL.schema, make_plan(MODEL.schema, 2), request.signature(), frozenset({0, 1}))
    return route.has_many_short_sequences(request)


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_each_sequence_gets_its_own_rows(client, dtype):
    random, ways = np.random.default_rng(0), set()
    for batch_size in [1, 1, 2, 5, 30, 200, 3000]:
        features = random_features(random, batch_size)
        ways.add(is_stacked(features))
        pooled = client.lookup(features, dtype=dtype)
        means = [MODEL.rows["pooled"][bag].sum(0) / max(len(bag), 1) for bag in features["b"]]
        np.testing.assert_allclose(pooled.values, means, rtol=1e-3, atol=1e-3)
        for output in (each for each in MODEL.schema.outputs if each.table.pooling == "none"):
            kept = [bag[bag < ROWS] for bag in features[output.feature]]
            values, lengths = pooled.sequences[output.name]
            assert lengths.tolist() == list(map(len, kept))
            expected = MODEL.rows[output.table.name][np.concatenate(kept)]
            np.testing.assert_allclose(values, expected, 1e-3 if dtype == "fp16" else 1e-6, 1e-6)
    assert ways == {True, False}


def test_an_overflow_names_its_own_output(cluster):
    features = {key: [[0]] for key in MODEL.schema.tables_of} | {"shared": [[ROWS - 1]]}
    assert is_stacked(features)
    with (
        Client(cluster.address, 30, direct=True, local_bytes=0) as client,
        pytest.raises(InvalidRequest, match="'shared@a' does not fit in fp16"),
    ):
        client.lookup(features, dtype="fp16")
