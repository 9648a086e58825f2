"""Both implementations against a plain loop over `unpack_rows`, and so against each other."""

import threading

import numpy as np
import pytest

from shardbag.native import TableLookup
from shardbag.store.packing import pack_rows, unpack_rows
from tests.native.arrays import awkward, integers

DTYPES = ["fp32", "fp16", "int8", "int4"]
DIMS = [1, 2, 3, 7, 8, 9, 12, 16, 27, 32, 64, 65, 126, 128, 200]


def random_table(rng):
    dtype, dim = str(rng.choice(DTYPES)), int(rng.choice(DIMS))
    rows = pack_rows(rng.uniform(-1, 1, (5, dim)) * rng.choice([1e-6, 1, 3e4]), dtype)
    used = {"fp32": 4 * dim, "fp16": 2 * dim, "int8": 4 + dim, "int4": 4 + (dim + 1) // 2}[dtype]
    # With no padding, the sanitizer sees a read past the last value.
    stored = rows[:, :used] if rng.integers(2) else rows
    return awkward(rng, stored), dtype, dim, unpack_rows(rows, dtype, dim)


def check_result(is_finite, out, expected):
    with np.errstate(over="ignore"):
        expected = expected.astype(out.dtype)
    np.testing.assert_array_equal(out, expected)
    assert is_finite is bool(out.dtype == np.float32 or np.isfinite(expected).all())


@pytest.mark.parametrize("seed", range(150))
def test_pool_sums_in_order(native, seed):
    rng = np.random.default_rng(seed)
    keys, batch = 3, rng.choice([0, 1, 2, 9, 70])
    lengths = rng.choice([0, 1, 3, 20, 150], keys * batch, p=[0.2, 0.4, 0.3, 0.08, 0.02])
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    ids, weights = rng.integers(5, size=offsets[-1]), rng.normal(size=offsets[-1]).astype("f4")
    lookups, expected = [], np.full((batch, 1), 7, "f4")
    for _ in range(rng.integers(5)):
        *table, values = random_table(rng)
        key, is_mean, is_weighted = rng.integers(keys), *(rng.random(2) < 0.5)
        sums = np.zeros((batch, values.shape[1]), "f4")
        for bag, total in enumerate(sums, key * batch):
            for i in range(offsets[bag], offsets[bag + 1]):
                total += values[ids[i]] * weights[i] if is_weighted else values[ids[i]]
            total /= np.float32(max(lengths[bag], 1) if is_mean else 1)
        lookups.insert(0, TableLookup(*table, key, expected.shape[1], is_mean, is_weighted))
        expected = np.hstack([expected, sums, np.full((batch, rng.integers(2)), 7, "f4")])
    out = np.full(expected.shape, 7, rng.choice(["f2", "f4"]))
    bags = integers(rng, ids), integers(rng, lengths), awkward(rng, weights)
    check_result(native.pool(lookups, *bags, out), out, expected)


@pytest.mark.parametrize("seed", range(150))
def test_gather_unpacks(native, seed):
    rng = np.random.default_rng(seed)
    *table, values = random_table(rng)
    ids = rng.integers(5, size=rng.choice([0, 1, 64, 150]))
    out = np.empty((len(ids), values.shape[1]), rng.choice(["f2", "f4"]))
    check_result(native.gather(*table, integers(rng, ids), out), out, values[ids])


@pytest.mark.parametrize("seed", range(60))
def test_place_unpacks_rows_that_lie_side_by_side(native, seed):
    rng = np.random.default_rng(seed)
    dtype, batch = str(rng.choice(DTYPES)), rng.choice([0, 1, 5])
    stored, spans, expected = [], [], np.full((batch, 1), 7, "f4")
    for dim in rng.choice(DIMS, rng.integers(1, 4)).tolist():
        rows = pack_rows(rng.uniform(-1, 1, (5, dim)) * rng.choice([1, 3e4]), dtype)
        spans.append([sum(each.shape[1] for each in stored), dim, expected.shape[1]])
        stored.append(rows[:batch])
        gap = np.full((batch, rng.integers(2)), 7, "f4")
        expected = np.hstack([expected, unpack_rows(rows, dtype, dim)[:batch], gap])
    out = np.full(expected.shape, 7, rng.choice(["f2", "f4"]))
    block, spans = awkward(rng, np.hstack(stored)), integers(rng, rng.permutation(spans))
    check_result(native.place(block, dtype, spans, out), out, expected)


@pytest.mark.parametrize(
    "span", [[-1, 8, 0], [1, 8, 0], [2**62, 8, 0], [0, 0, 0], [0, 9, 0], [0, 8, -1], [0, 8, 1]]
)
def test_place_refuses_a_span_outside_its_arrays(native, span):
    block, out = np.zeros((2, 32), "u1"), np.zeros((2, 8), "f4")
    assert native.place(block, "fp32", np.array([[0, 8, 0]]), out)
    with pytest.raises(ValueError):
        native.place(block, "fp32", np.array([span]), out)
    with pytest.raises(ValueError):
        native.place(block[:1], "fp32", np.array([[0, 8, 0]]), out)


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan, -np.nan])
def test_are_finite_finds_one_bad_value_anywhere(native, bad):
    rng, good = np.random.default_rng(0), np.resize(np.array([65504, -65504, 0], "f2"), (3, 23))
    assert native.are_finite(awkward(rng, good)) and native.are_finite(good[:0])
    for at in range(good.size):
        halves = good.copy()
        halves.flat[at] = bad
        assert not native.are_finite(awkward(rng, halves))


@pytest.mark.parametrize("dim", [4, 64])
def test_every_half_and_every_tie_converts(native, dim):
    halves = np.arange(2**16, dtype="u2").view("f2")
    ordered = np.append(halves[:0x7C00].astype("f4"), np.float32(65536))
    ties = (ordered[:-1] + ordered[1:]) / 2
    near = np.concatenate([ties, -ties, np.nextafter(ties, np.inf), np.nextafter(ties, 0)])
    for values, dtype in [(halves, "fp16"), (near, "fp32")]:
        values = values.reshape(-1, dim)
        for form in ("f2", "f4"):
            out = np.empty(values.shape, form)
            is_finite = native.gather(values.view("u1"), dtype, dim, np.arange(len(out)), out)
            check_result(is_finite, out, values)


ROWS = pack_rows(np.ones((5, 8)), "fp32")
GOOD = TableLookup(ROWS, "fp32", 8, 1, 0, False, False)
BAD_FOR_BOTH = [
    *({"ids": np.array([0, 1, 2, bad])} for bad in (-1, 5, 2**32, -(2**63))),
    {"ids": np.array([0, 1, 2, -1], "i4")},
    *({"ids": np.zeros(4, form)} for form in ("f4", "i2", "u8", ">i4")),
    {"ids": np.zeros(8, "i8")[::2]},
    {"ids": np.zeros((4, 1), "i8")},
    *({"dim": bad} for bad in (-1, 0, 9, 2**62, 2**70)),
    *({"rows": bad} for bad in (ROWS[:0], ROWS[0], ROWS[:, :16], ROWS.view("f4"))),
    *({"rows": np.zeros((5, size), "u1"), "dtype": "int4"} for size in (0, 3, 7)),
    {"dtype": "int2"},
    {"out": np.zeros((4, 7), "f4")},
    {"out": np.zeros((3, 8), "f4")},
    {"out": np.zeros((0, 8), "f4")},
    {"out": np.zeros((4, 8), "f8")},
    {"out": np.zeros((8, 4), "f4").T},
    {"out": np.frombuffer(bytes(128), "f4").reshape(4, 8)},
]
BAD_FOR_POOL = [
    *({"lengths": np.array([0] * 6 + bad)} for bad in ([-1, 2], [4, 1], [2**63 - 1] * 2, [1])),
    *({"key": bad} for bad in (-1, 2, 2**62, 2**70)),
    *({"column": bad} for bad in (-1, 1, 2**63 - 1)),
    {"is_weighted": True},
    {"weights": np.ones(3, "f4")},
    {"weights": np.ones(4, "f8")},
]


def pool_with(native, **changes):
    lookup = GOOD._replace(**{k: changes.pop(k) for k in GOOD._fields if k in changes})
    good = {"ids": np.arange(4), "lengths": np.repeat([0, 1], 4), "weights": None}
    return native.pool([lookup], **good | {"out": np.zeros((4, 8), "f4")} | changes)


def gather_with(native, **changes):
    good = {"rows": ROWS, "dtype": "fp32", "dim": 8, "ids": np.arange(4)}
    return native.gather(**good | {"out": np.zeros((4, 8), "f4")} | changes)


@pytest.mark.parametrize(
    ("call", "changes"),
    [(pool_with, bad) for bad in BAD_FOR_BOTH + BAD_FOR_POOL]
    + [(gather_with, bad) for bad in BAD_FOR_BOTH],
)
def test_bad_input_is_refused(native, call, changes):
    assert call(native)
    with pytest.raises(ValueError):
        call(native, **changes)


def test_empty_bags_need_no_weights(native):
    assert pool_with(native, key=0, is_weighted=True)


def test_another_thread_may_rewrite_the_arrays(native):
    ids, lengths, out = np.zeros(20_000, "i8"), np.full(10_000, 2), np.zeros((5000, 8), "f4")
    stop = threading.Event()

    def rewrite():
        while not stop.is_set():
            ids[-1], lengths[-1] = 2**40, 2**40
            stop.wait(1e-5)
            ids[-1], lengths[-1] = 0, 2
            stop.wait(1e-5)

    thread = threading.Thread(target=rewrite)
    thread.start()
    try:
        for _ in range(100):
            try:
                native.pool([GOOD], ids, lengths, None, out)
            except ValueError:
                continue
            assert (out == 2).all()
    finally:
        stop.set()
        thread.join()
