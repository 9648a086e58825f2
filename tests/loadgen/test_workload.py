import numpy as np
import pytest

from shardbag.base.errors import InvalidRequest
from shardbag.loadgen.shapes import CRITEO, DLRM
from shardbag.loadgen.workload import Feature, features_of, synthesize
from shardbag.model.schema import Schema, Table

MIXED = Schema(
    (
        Table("tags", 50, 4, ("tags",), "sum", is_weighted=True, ids_per_bag=2.6),
        Table("item", 900, 4, ("item", "history"), "mean", ids_per_bag=0.2),
        Table("popular", 30, 4, ("history",), "sum", ids_per_bag=5),
    )
)


def ids_of(feature, batch_size, alpha):
    return np.stack([arrays.values for (arrays,) in synthesize([feature], batch_size, alpha)])


def test_named_shapes_have_their_published_sizes():
    assert (len(DLRM.rows), sum(DLRM.rows), sum(DLRM.ids_per_bag)) == (26, 204_184_588, 214)
    assert (len(CRITEO.rows), sum(CRITEO.rows), CRITEO.dim) == (26, 33_762_577, 16)
    assert DLRM.capped(20_000).rows[:4] == (20_000, 20_000, 17_295, 7_424)


def test_a_feature_of_two_tables_stays_inside_the_smaller():
    assert features_of(MIXED) == [
        Feature("tags", 50, 3, True),
        Feature("item", 900, 1, False),
        Feature("history", 30, 5, False),
    ]


def test_pooling_factors_are_one_for_all_or_one_each():
    assert [f.ids_per_bag for f in features_of(MIXED, [7])] == [7, 7, 7]
    assert [f.ids_per_bag for f in features_of(MIXED, [4, 0, 2])] == [4, 0, 2]
    with pytest.raises(InvalidRequest, match="for 2 features, but the model has 3"):
        features_of(MIXED, [1, 2])


def test_a_position_weighted_bag_is_no_longer_than_its_weights():
    placed = Table("t", 9, 4, ("a", "b", "c"), "sum", position_weights=((1.0,) * 3, (), (1.0,) * 8))
    assert [f.ids_per_bag for f in features_of(Schema((placed,)), [5])] == [3, 5, 5]


def test_weighted_features_travel_apart_with_standard_normal_weights():
    requests = synthesize(features_of(MIXED), batch_size=2)
    plain, scored = requests[0]
    assert (plain.keys, scored.keys) == (("item", "history"), ("tags",))
    assert plain.lengths.tolist() == [1, 1, 5, 5]
    assert plain.weights is None
    assert scored.values.shape == scored.weights.shape == (6,)
    weights = np.concatenate([scored.weights for _, scored in requests])
    assert (weights.mean(), weights.std()) == pytest.approx((0, 1), abs=0.02)
    ids = np.stack([plain.values for plain, _ in requests])
    assert (ids[:, :2].max(), ids[:, 2:].max()) == (899, 29)


@pytest.mark.parametrize(
    ("alpha", "rows", "expected"),
    [
        (0, 100, [0, 1, 2, 0, 1, 2]),
        (0, 2, [0, 1, 0, 0, 1, 0]),
        (0.1, 100, [0, 1, 2, 3, 4, 5]),
        (0.5, 4, [0, 1, 2, 3, 0, 1]),
    ],
)
def test_low_alphas_count_through_the_bag_or_the_table(alpha, rows, expected):
    assert (ids_of(Feature("f", rows, 3, False), 2, alpha) == expected).all()


@pytest.mark.parametrize("alpha", [0.51, 1])
def test_alpha_up_to_one_is_uniform(alpha):
    ids = ids_of(Feature("f", 10, 3, False), 4, alpha).ravel()
    assert np.bincount(ids) / len(ids) == pytest.approx([0.1] * 10, abs=0.005)


def test_alpha_above_one_is_zipf_modulo_the_rows():
    ids = ids_of(Feature("f", 1000, 3, False), 4, 2.0).ravel()
    law = [6 / np.pi**2 / rank**2 for rank in (1, 2, 3)]
    assert np.bincount(ids)[1:4] / len(ids) == pytest.approx(law, abs=0.005)
    assert 0 <= ids.min() <= ids.max() < 1000


@pytest.mark.parametrize("alpha", [0, 0.5, 1, 1.01])
def test_ids_are_contiguous_int64_even_beside_empty_bags(alpha):
    [arrays] = synthesize([Feature("a", 9, 0, False), Feature("b", 9, 2, False)], 3, alpha)[1]
    assert arrays.lengths.tolist() == [0, 0, 0, 2, 2, 2]
    assert (arrays.values.dtype, arrays.values.shape) == (np.int64, (6,))
    assert arrays.values.flags.c_contiguous


def test_the_seed_decides_the_ids():
    def first(seed):
        return synthesize(features_of(MIXED), 4, seed=seed)[0][0].values.tolist()

    assert first(1) == first(1) != first(2)


@pytest.mark.parametrize(
    ("features", "alpha", "message"),
    [
        ([], 1, "no tables"),
        (features_of(MIXED), -1, "alpha must be 0 or more"),
        (features_of(MIXED), float("nan"), "alpha must be 0 or more"),
        (features_of(MIXED, [10**8]), 1, "smaller batch"),
    ],
)
def test_an_impossible_workload_is_refused(features, alpha, message):
    with pytest.raises(InvalidRequest, match=message):
        synthesize(features, 8, alpha)
