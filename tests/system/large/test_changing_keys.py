"""Requests to a wide model that each have other keys share one route, and get their own answers."""

import numpy as np
import pytest

from shardbag import InvalidRequest
from shardbag.model.schema import Table
from shardbag.routing.route import Route
from tests.support.cluster import Cluster
from tests.support.models import Reference

SHARDINGS = "table_wise", "row_wise", "data_parallel"
WIDE = Reference(
    [
        *(
            Table(f"t{n}", 9, 1 + n % 4, (f"f{n}",), "mean", sharding=SHARDINGS[n % 3])
            for n in range(44)
        ),
        *(Table(f"w{n}", 9, 2, (f"g{n}",), "sum", True) for n in range(3)),
        Table("shared", 9, 3, ("f0", "f7"), "sum"),
    ]
)
FEATURES = list(WIDE.schema.tables_of)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(WIDE.write(tmp_path_factory.mktemp("models") / "wide"), 2) as running:
        yield running


def requests(count, seed=0):
    random = np.random.default_rng(seed)
    for number in range(count):
        keys = random.permutation(FEATURES)[: random.integers(36, 47)].tolist()
        keys = sorted(keys, key=FEATURES.index) if number % 2 else keys
        yield WIDE.request(random, 1 + number % 3, [k for k in keys if number % 5 or k[0] == "f"])


def test_each_gets_its_own_outputs_and_few_get_a_route(client, monkeypatch):
    made, make = [], Route.__init__
    monkeypatch.setattr(Route, "__init__", lambda *a, **k: made.append(make(*a, **k)))
    for request in requests(80):
        WIDE.check(client.lookup(*request), *request)
    assert len(made) < 30 and bool(made) == client._client._is_direct


def test_padding_is_not_counted_as_bags(cluster):
    def counts():
        names = [f"shardbag_feature_{name}_total" for name in ("ids", "bags", "empty_bags")]
        return np.array([cluster.router.metric(name, feature="f3") for name in names])

    before, sent = counts(), []
    for features, weights in requests(40, seed=1):
        answer = cluster.router.json("/v1/lookup", {"features": features, "weights": weights})
        np.testing.assert_allclose(answer["values"], WIDE.values(features, weights), atol=1e-5)
        sent += features.get("f3", [])
    assert (counts() - before).tolist() == [sum(map(len, sent)), len(sent), sent.count([])]


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({"absent": [[1]]}, "unknown feature 'absent'"),
        ({"f1": [[9]]}, "feature 'f1': id 9"),
        ({"g1": [[1]]}, "feature 'g1' has no weights"),
    ],
)
def test_a_bad_one_gets_its_own_error(client, extra, cause):
    for request in requests(12, seed=2):
        client.lookup(*request)
    with pytest.raises(InvalidRequest, match=cause):
        client.lookup({f"f{n}": [[1]] for n in range(2, 40)} | extra)
