import enum

import numpy as np
import pytest
import torch
from torchrec import KeyedJaggedTensor

from shardbag import InvalidRequest, JaggedBatch
from shardbag.base.jagged import first_outside, offsets_of
from shardbag.messages.lookups import decode_request
from shardbag.request.combine import combine
from shardbag.request.features import make_options, make_request
from shardbag.request.request import Limits, Options
from shardbag.v1.embeddings_pb2 import LookupRequest


def request_of(features, weights=None, batch_size=None):
    return make_request(features, weights, batch_size, Options())


@pytest.mark.parametrize("seed", range(60))
def test_split_agrees_with_torchrec_and_copies_nothing(seed):
    random = np.random.default_rng(seed)
    segments = random.integers(4, size=random.integers(1, 5)).tolist()
    segments[0] += not sum(segments)
    keys, size = [f"f{i}" for i in range(sum(segments))], int(random.integers(5))
    lengths = random.integers(4, size=len(keys) * size).astype(random.choice(["i4", "i8"]))
    values = random.integers(100, size=lengths.sum()).astype(random.choice(["i4", "i8"]))
    weights = random.random(len(values), np.float32) if seed % 2 else None
    kjt = KeyedJaggedTensor(
        keys,
        torch.from_numpy(values),
        lengths=torch.from_numpy(lengths),
        weights=None if weights is None else torch.from_numpy(weights),
    )

    parts = JaggedBatch(keys, values, lengths, weights=weights).split(segments)

    for ours, theirs in zip(parts, kjt.split(segments), strict=True):
        assert (list(ours.keys), ours.batch_size) == (theirs.keys(), theirs.stride())
        assert ours.lengths.tolist() == theirs.lengths().tolist()
        np.testing.assert_array_equal(ours.values, theirs.values().numpy(), strict=True)
        assert (ours.weights is None) == (theirs.weights_or_none() is None)
        assert not len(ours.lengths) or np.shares_memory(ours.lengths, lengths)
        assert not len(ours.values) or np.shares_memory(ours.values, values)
        if weights is not None and len(ours.values):
            assert ours.weights.tolist() == theirs.weights().tolist()
            assert np.shares_memory(ours.weights, weights)


@pytest.mark.parametrize("segments", [[1], [2, 1], [3, -1], [1.5, 0.5]])
def test_segments_must_cover_the_keys_exactly(segments):
    with pytest.raises(InvalidRequest, match="segment"):
        JaggedBatch(["a", "b"], [1, 2], [1, 1]).split(segments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lengths": [1, 1, 0, 0, 0]}, r"\['a', 'b'\]: 5 lengths do not fit 2 keys"),
        ({"lengths": [2, 1]}, "sum to 3, but there are 2 ids"),
        ({"lengths": [3, -1]}, r"feature 'b': length -1 \(sample 0\) is negative"),
        ({"lengths": [2**63 - 1, 2**63 - 1, 2, 2]}, "sum to 18446744073709551618"),
        ({"lengths": np.array([2**32 + 1, 1])}, "sum to 4294967298"),
        ({"lengths": np.ones((2, 1), int)}, r"flat array, but its shape is \[2, 1\]"),
        ({"lengths": None}, "needs lengths or offsets"),
        ({"lengths": None, "offsets": [1, 2, 3]}, "must start at 0, not at 1"),
        ({"lengths": None, "offsets": [0, 3, 2]}, "length -1"),
        ({"offsets": [0, 2, 2]}, "they disagree"),
        ({"keys": ["a", "a"]}, "'a' is given twice"),
        ({"keys": "ab"}, "list of feature names"),
        ({"keys": ["a", 2]}, "list of feature names"),
        ({"values": [1, 1.0]}, "1.0 is not a 64-bit integer"),
        ({"values": [1, True]}, "True is not"),
        ({"values": [1, "7"]}, "'7' is not"),
        ({"values": [1, 2**64]}, "18446744073709551616 is not"),
        ({"values": [1, 10**5000]}, "a huge number is not"),
        ({"values": [1, -(2**63) - 1]}, "-9223372036854775809 is not"),
        ({"batch_size_per_key": [2]}, "a count for each of 2 keys"),
        ({"batch_size_per_key": [3, -1]}, "a count for each of 2 keys"),
        ({"batch_size_per_key": [1, 2]}, "batch_size_per_key needs 3"),
        ({"inverse_indices": [[0, 0]]}, "or have 2 rows"),
        ({"inverse_indices": [[0, 0], [0]]}, "'b' has 1 inverse indices, but another has 2"),
        ({"inverse_indices": {"b": [0, 1]}}, r"'b': inverse index 1 \(sample 1\) is outside its 1"),
        ({"inverse_indices": {"b": [-1]}}, "inverse index -1"),
        ({"inverse_indices": {"c": [0]}}, "for feature 'c', but no ids"),
        ({"values": np.array([1.0, 2.0])}, "integers, not float64"),
        ({"values": torch.tensor([True, False])}, "integers, not bool"),
        ({"weights": [1.0]}, "2 ids but 1 weights"),
        ({"weights": [1.0, "2"]}, "'2' is not a number"),
        ({"weights": [1.0, None]}, "None is not a number"),
        ({"batch_size": 2}, "a batch of 2 needs 4"),
        ({"batch_size": -1}, "batch_size must be a whole number"),
    ],
)
def test_a_malformed_batch_is_refused_with_its_numbers(arguments, message):
    with pytest.raises(InvalidRequest, match=message):
        JaggedBatch(**{"keys": ["a", "b"], "values": [1, 2], "lengths": [1, 1]} | arguments)


@pytest.mark.parametrize(
    "values",
    [
        np.array([3, 4], np.uint8),
        np.array([3, 4], ">i8"),
        np.array([3, 0, 4, 0])[::2],
        np.array([3, 4], object),
        [np.int16(3), torch.tensor(4)],
        torch.tensor([3, 4], dtype=torch.int32),
    ],
)
def test_any_integers_are_read_exactly(values):
    batch = JaggedBatch(["a"], values, [2])
    assert batch.values.tolist() == [3, 4]
    assert batch.values.flags.c_contiguous and batch.values.dtype.isnative


@pytest.mark.parametrize(
    ("features", "weights", "message"),
    [
        ({"a": [1, 2]}, None, "one list for each sample.*sample 0 is 1"),
        ({"a": ["12"]}, None, "sample 0 is '12'"),
        ({"a": [{}]}, None, "sample 0 is {}"),
        ({"a": 7}, None, "not 7"),
        ({"a": [[[1]]]}, None, r"feature 'a': \[1\] is not"),
        ({"a": [[1]], "b": [[1], [2]]}, None, "'b' has 2 samples, but feature 'a' has 1"),
        ({"a": [[1]], "b": [[1], [2]]}, {"b": [[1], [1]]}, "'b' has 2 samples"),
        ({"a": [[1, 2], []]}, {"a": [[1], [1]]}, "sample 0 has 2 ids, but 1 weights"),
        ({"a": [[1]]}, {"a": [[1], []]}, "1 bags of ids, but 2 of weights"),
        ({"a": [[1]]}, {"b": [[1]]}, "weights for feature 'b', but no ids"),
        (JaggedBatch(["a"], [1], [1]), {"a": [[1]]}, "carries its own"),
        ("a", None, "not str"),
    ],
)
def test_malformed_bags_are_refused(features, weights, message):
    with pytest.raises(InvalidRequest, match=message):
        request_of(features, weights)


def test_an_array_of_samples_is_one_bag_for_each_row():
    (batch,) = request_of({"a": np.array([[1, 2], [3, 4]]), "b": [np.array([5]), ()]}).parts
    assert (batch.values.tolist(), batch.lengths.tolist()) == ([1, 2, 3, 4, 5], [2, 2, 1, 0])


@pytest.mark.parametrize("seed", range(20))
def test_combined_requests_keep_every_bag(seed):
    random = np.random.default_rng(seed)
    longest = [3, 200][seed % 2]
    each = [
        {
            key: [random.integers(99, size=random.integers(longest)).tolist() for _ in range(size)]
            for key in "abc"
        }
        for size in random.integers(1, 4, size=5)
    ]
    joined = {key: [bag for features in each for bag in features[key]] for key in "abc"}

    combined = combine([request_of(features, {"c": features["c"]}) for features in each])

    for ours, expected in zip(
        combined.parts, request_of(joined, {"c": joined["c"]}).parts, strict=True
    ):
        for name in ("values", "lengths", "weights"):
            np.testing.assert_array_equal(getattr(ours, name), getattr(expected, name))


def test_lengths_rewritten_after_the_check_cannot_take_a_neighbours_ids():
    first, second = JaggedBatch(["a"], [1, 2], [2]), JaggedBatch(["a"], [3, 4], [2])
    first.lengths[0], second.lengths[0] = 3, 1
    with pytest.raises(InvalidRequest, match="no longer match"):
        combine([request_of(first), request_of(second)])


@pytest.mark.parametrize("dtype", ["i4", "i8"])
def test_the_first_id_outside_its_limit_is_found(dtype):
    random = np.random.default_rng(0)
    for _ in range(500):
        counts = random.integers(3, size=4)
        limits = random.choice([2, 9, 2**40], size=4).astype(np.uint64)
        ids = random.choice([-(2**31), -1, 0, 0, 0, 1, 1, 1, 2, 8], size=counts.sum()).astype(dtype)
        pairs = zip(ids.tolist(), limits.repeat(counts).tolist(), strict=True)
        outside = [at for at, (value, limit) in enumerate(pairs) if not 0 <= value < limit]
        assert first_outside(ids, offsets_of(counts), limits) == next(iter(outside), None)


def test_an_enum_member_is_its_value_and_leaves_the_plain_name_alone():
    feature = enum.Enum("Feature", {"USER": "enum_user"}, type=str)
    for key in (feature.USER, "enum_user"):
        (name,) = JaggedBatch([key], [1], [1]).keys
        assert (name, type(name)) == ("enum_user", str)


def test_masked_padding_is_never_looked_up():
    padded = np.ma.masked_equal([[3, 0]], 0)
    with pytest.raises(InvalidRequest, match="feature 'a' must not have masked items"):
        request_of({"a": padded})
    with pytest.raises(InvalidRequest, match="weights must not have masked items"):
        JaggedBatch(["a"], [1, 2], [2], weights=padded[0])
    assert request_of({"a": np.ma.array([[3, 0]])}).parts[0].values.tolist() == [3, 0]


def test_a_matrix_that_is_not_dense_is_refused():
    sparse = torch.tensor([[1, 0]]).to_sparse()
    with pytest.raises(InvalidRequest, match="feature 'a' must be lists or a dense array"):
        request_of({"a": sparse})
    with pytest.raises(InvalidRequest, match="inverse_indices must be lists or a dense array"):
        JaggedBatch(["a"], [1, 2], [1, 1], inverse_indices=sparse)


def test_a_repeated_table_name_is_kept_once():
    names = ["b", "a"] * 1000
    data = LookupRequest(tables={"names": names}).SerializeToString()
    assert decode_request(data, Limits()).options.tables == ("b", "a")
    assert make_options(None, tables=names).tables == ("b", "a")


def test_surplus_batch_sizes_are_counted_before_they_are_read():
    tensor = {"keys": ["a"], "batch_size_per_key": [0] * 1000}
    with pytest.raises(InvalidRequest, match="a count for each of 1 keys, not 1000"):
        decode_request(LookupRequest(features=[tensor]).SerializeToString(), Limits())


def test_weights_replaced_after_the_check_cannot_shift_a_neighbours():
    first, second = (JaggedBatch(["a"], [1], [1], weights=[1.0]) for _ in range(2))
    first.weights = np.ones(2, np.float32)
    with pytest.raises(InvalidRequest, match="weights of a batch no longer match"):
        combine([request_of(first), request_of(second)])
