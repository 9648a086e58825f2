"""Both implementations of a shard's passes over ids, against plain loops."""

import numpy as np
import pytest

from tests.native.arrays import awkward, integers


@pytest.mark.parametrize("seed", range(60))
def test_copy_runs_copies_and_holds_each_run_to_its_limit(native, seed):
    rng = np.random.default_rng(seed)
    values = rng.integers(10, size=rng.choice([1, 50, 700])).astype("i4")
    if seed % 2:
        values[rng.integers(len(values))] = rng.choice([-1, -(2**31), 2**31 - 1])
    starts, stops = np.sort(rng.integers(len(values) + 1, size=(2, 4)), axis=0)
    limits = rng.choice(np.array([0, 9, 10, 10, 10, 2**31 - 1], "u8"), 4)
    runs = [values[start:stop].tolist() for start, stop in zip(starts, stops, strict=True)]
    is_inside = all(
        0 <= id_ < n for run, n in zip(runs, limits.tolist(), strict=True) for id_ in run
    )
    given = awkward(rng, values), integers(rng, starts), integers(rng, stops)
    for checked, expected in ((limits, is_inside), (None, True)):
        out = np.empty(sum(map(len, runs)), "i4")
        assert native.copy_runs(*given, checked, out) == expected
        assert out.tolist() == [id_ for run in runs for id_ in run]


@pytest.mark.parametrize(
    ("starts", "stops", "room"),
    [([-1], [1], 2), ([2], [1], 0), ([0], [5], 5), ([0], [3], 2), ([0], [3], 4), ([0, 1], [1], 1)],
)
def test_copy_runs_refuses_runs_that_do_not_fit(native, starts, stops, room):
    with pytest.raises(ValueError):
        native.copy_runs(
            np.zeros(4, "i4"), np.array(starts), np.array(stops), None, np.empty(room, "i4")
        )


@pytest.mark.parametrize("seed", range(40))
def test_find_places_moves_just_the_rows_whose_bit_is_set(native, seed):
    rng = np.random.default_rng(seed)
    moved_by = rng.integers(-(2**31), 2**31, 61).astype("i4")
    flags = rng.random(61) < rng.choice([0, 0.1, 1])
    first_rows, counts = [3, 31, 3], rng.choice([0, 1, 256, 700], 3)
    runs = [rng.integers(-3, 30, count) for count in counts]  # Inserted keys have negative rows.
    expected = [
        id_ + int(moved_by[first + id_]) * int(flags[first + id_])
        for first, run in zip(first_rows, runs, strict=True)
        for id_ in run.tolist()
    ]
    ids, bounds = awkward(rng, np.concatenate(runs).astype("i4")), np.cumsum([0, *counts])
    out, bits = np.empty(len(ids), "i4"), np.packbits(flags, bitorder="little")
    native.find_places(ids, integers(rng, bounds), np.array(first_rows), bits, moved_by, out)
    assert out.tolist() == np.array(expected, "i8").astype("i4").tolist()


@pytest.mark.parametrize(
    ("ids", "bounds", "bytes_of_bits"),
    [([9], [0, 1], 2), ([-1], [0, 1], 2), ([0], [0, 2], 2), ([0], [1, 1], 2), ([0], [0, 1], 1)],
)
def test_find_places_refuses_rows_outside_the_map(native, ids, bounds, bytes_of_bits):
    arrays = np.array(ids, "i4"), np.array(bounds), np.array([0]), np.zeros(bytes_of_bits, "u1")
    with pytest.raises(ValueError):
        native.find_places(*arrays, np.zeros(9, "i4"), np.empty(1, "i4"))
