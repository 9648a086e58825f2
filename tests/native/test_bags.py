"""Both implementations against plain loops over lists of bags, and so against each other."""

from itertools import accumulate, chain

import numpy as np
import pytest

from shardbag.base.jagged import NO_LIMIT
from shardbag.native import ALL_ROWS
from tests.native.arrays import awkward, integers

SEEDS = range(80)


def random_bags(rng, keys, batch):
    """For each key and sample, a list of (id, weight)."""
    lengths = rng.choice([0, 1, 3, 40], (keys, batch), p=[0.3, 0.4, 0.25, 0.05])
    return [
        [[(int(rng.integers(10)), float(rng.integers(99))) for _ in range(n)] for n in key]
        for key in lengths
    ]


def flat(bags):
    """Ids, lengths and weights, as lists."""
    pairs = [pair for key in bags for bag in key for pair in bag]
    return [i for i, _ in pairs], [len(bag) for key in bags for bag in key], [w for _, w in pairs]


def outputs(ids, lengths, is_weighted, id_dtype="i8"):
    weights = np.empty(ids, "f4") if is_weighted else None
    return np.empty(ids, id_dtype), np.empty(lengths, "i4"), weights


@pytest.mark.parametrize("seed", SEEDS)
def test_check_bags_holds_each_key_to_its_limit(native, seed):
    rng = np.random.default_rng(seed)
    bags = random_bags(rng, 3, rng.choice([0, 1, 9]))
    ids, lengths, _ = flat(bags)
    limits = np.array(
        [[0, 9, 10, 2**31, 2**63, NO_LIMIT][i] for i in rng.integers(6, size=3)], "u8"
    )
    ids = np.array(ids, rng.choice(["i4", "i8"]))
    if len(ids) and rng.integers(2):
        extremes = np.iinfo(ids.dtype)
        ids[rng.integers(len(ids))] = rng.choice([-1, 10, extremes.min, extremes.max])
    limit_of_id = limits.repeat([sum(map(len, key)) for key in bags]).tolist()
    pairs = zip(ids.tolist(), limit_of_id, strict=True)
    expected = all(limit == NO_LIMIT or 0 <= id_ < limit for id_, limit in pairs)
    offsets = np.empty(len(lengths) + 1, "i4")
    assert native.check_bags(awkward(rng, ids), integers(rng, lengths), limits, offsets) is expected
    assert not expected or offsets.tolist() == list(accumulate(lengths, initial=0))


@pytest.mark.parametrize(
    "lengths", [[1, 1], [2, 2], [-1, 4], [4, -1], [], [2**63 - 1, 2**63 - 1, 5], [2**32 + 3]]
)
def test_check_bags_finds_lengths_that_do_not_cut_up_the_ids(native, lengths):
    assert native.check_bags(np.zeros(3, "i8"), np.array([1, 2]))
    assert not native.check_bags(np.zeros(3, "i8"), np.array(lengths, "i8"))


@pytest.mark.parametrize("seed", SEEDS)
def test_take_bags_keeps_the_ids_in_each_range(native, seed):
    rng = np.random.default_rng(seed)
    bags = random_bags(rng, 3, batch := rng.choice([0, 1, 9]))
    ids, lengths, weights = flat(bags)
    picks, kept, room = [], [], 0
    for key in rng.integers(3, size=rng.integers(1, 5)):
        first, rows = (0, ALL_ROWS) if rng.integers(2) else rng.integers(8, size=2)
        inside = range(10) if rows == ALL_ROWS else range(first, first + rows)
        picks.append([key, first, rows])
        kept.append([[(i - first, w) for i, w in bag if i in inside] for bag in bags[key]])
        room += sum(map(len, bags[key]))
    out = outputs(room, len(picks) * batch, rng.integers(2), rng.choice(["i4", "i8"]))
    offsets = integers(rng, list(accumulate(lengths, initial=0)))
    given = integers(rng, ids), offsets, awkward(rng, np.array(weights, "f4"))
    count = native.take_bags(*given, integers(rng, picks), out)
    ids, lengths, weights = flat(kept)
    assert (out[0][:count].tolist(), out[1].tolist()) == (ids, lengths)
    assert out[2] is None or out[2][:count].tolist() == weights


@pytest.mark.parametrize(
    "changes",
    [
        *({"picks": np.array([[key, 0, ALL_ROWS]])} for key in (-1, 2, 2**62)),
        *({"offsets": np.array([0, 1, *bad])} for bad in ([2, 3, 5], [2, 1, 4], [-1, 3, 4], [2])),
        {"picks": np.zeros((0, 3), "i8")},
        {"out": outputs(1, 2, False)},
        {"out": outputs(1, 2, False), "picks": np.array([[1, 0, 9]])},
        {"out": outputs(2, 2, True)},
        {"out": outputs(4, 3, False), "picks": np.array([[1, 0, 9]] * 2)},
    ],
)
def test_take_bags_refuses_what_does_not_fit(native, changes):
    good = {"ids": np.arange(4), "offsets": np.arange(5), "weights": None}
    good |= {"picks": np.array([[1, 0, ALL_ROWS]]), "out": outputs(2, 2, False)}
    assert native.take_bags(**good) == 2
    with pytest.raises(ValueError):
        native.take_bags(**good | changes)


@pytest.mark.parametrize("seed", SEEDS)
def test_join_bags_is_key_major(native, seed):
    rng = np.random.default_rng(seed)
    keys = int(rng.integers(1, 4))
    members = [random_bags(rng, keys, rng.choice([0, 1, 5])) for _ in range(rng.integers(1, 5))]
    given = [
        (integers(rng, i), integers(rng, n), awkward(rng, np.array(w, "f4")) if w else None)
        for i, n, w in map(flat, members)
    ]
    ids, lengths, weights = flat([list(chain(*key)) for key in zip(*members, strict=True)])
    out = outputs(len(ids), len(lengths), rng.integers(2))
    native.join_bags(given, keys, out)
    assert (out[0].tolist(), out[1].tolist()) == (ids, lengths)
    assert out[2] is None or out[2].tolist() == weights


@pytest.mark.parametrize(
    "changes",
    [
        *({"members": [(np.arange(3), np.array(n), None)]} for n in ([1, 1], [2, 2], [-1, 4])),
        *({"out": outputs(*bad)} for bad in [(2, 2, False), (4, 2, False), (3, 4, False)]),
        {"out": outputs(3, 2, True)},
        {"out": outputs(3, 2, False, "i4")},
        {"keys": 0},
        {"keys": 3},
    ],
)
def test_join_bags_refuses_what_does_not_fit(native, changes):
    good = {"members": [(np.arange(3), np.array([1, 2]), None)], "keys": 2}
    good["out"] = outputs(3, 2, False)
    native.join_bags(**good)
    with pytest.raises(ValueError):
        native.join_bags(**good | changes)


@pytest.mark.parametrize("seed", SEEDS)
def test_scatter_puts_or_adds_the_rows_of_bags_that_have_ids(native, seed):
    rng = np.random.default_rng(seed)
    keys, batch, dim = rng.integers(1, 4), rng.choice([0, 1, 9]), rng.choice([1, 5, 32])
    adds = bool(rng.integers(2))
    dtype = "f4" if adds else rng.choice(["f4", "u1"])
    lengths, columns = rng.integers(3, size=(keys, batch)), rng.permutation(keys) * (dim + 1) + 1
    block = rng.integers(99, size=(np.count_nonzero(lengths), dim)).astype(dtype)
    out = np.full((batch, keys * (dim + 1)), 7, dtype)
    expected = out.copy()
    for row, (sample, key) in zip(block, np.argwhere(lengths.T), strict=True):
        expected[sample, columns[key] : columns[key] + dim] = row + 7 * adds
    given = awkward(rng, block), integers(rng, lengths.ravel()), integers(rng, columns)
    native.scatter(*given, out, adds)
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize(
    "changes",
    [
        *({"block": np.ones(shape, "f4")} for shape in [(1, 2), (3, 2), (2, 4), (2, 5)]),
        *({"columns": np.array(bad, "i8")} for bad in ([-1], [3], [2**63 - 1], [], [0, 2])),
        {"block": np.ones((2, 2), "u1")},
        {"block": np.ones((2, 2), "u1"), "out": np.zeros((3, 4), "u1")},
        {"lengths": np.array([1, 1])},
    ],
)
def test_scatter_refuses_what_does_not_fit(native, changes):
    good = {"block": np.ones((2, 2), "f4"), "lengths": np.array([1, 0, 2]), "adds": True}
    good |= {"columns": np.array([1]), "out": np.zeros((3, 4), "f4")}
    native.scatter(**good)
    with pytest.raises(ValueError):
        native.scatter(**good | changes)


@pytest.mark.parametrize("size", [0, 1, 2, 300])
def test_a_byte_buffer_becomes_the_bytes_that_were_written(native, size):
    written = [bytes([value]) * size for value in (1, 2)]
    buffers = [native.ByteBuffer(size) for _ in written]
    for buffer, data in zip(buffers, written, strict=True):
        memoryview(buffer)[:] = data
    assert list(map(bytes, buffers)) == written
    with pytest.raises(ValueError):
        native.ByteBuffer(-1)
