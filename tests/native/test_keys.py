import numpy as np
import pytest

from shardbag.model.keys import KeyIndex, mix

EDGES = np.array([0, 1, 2**63 - 1, 2**63, 2**64 - 1], np.uint64)


def find(native, indexes, runs, rows=None):
    keys = np.concatenate(runs).astype(np.uint64).view(np.int64)
    rows = np.full(len(keys), -1, np.int32) if rows is None else rows
    missing = native.find_keys(indexes, keys, np.cumsum([0, *map(len, runs)]), rows)
    assert missing == (rows == -1).sum()
    return rows.tolist()


@pytest.mark.parametrize("dtype", ["i4", "i8"])
def test_mixing_sign_extends_and_may_be_in_place(native, dtype):
    keys = np.array([0, 1, -1, 2**31 - 1, -(2**31)], dtype)
    out = keys.astype(np.int64)
    native.mix_keys(out if dtype == "i8" else keys, out)
    assert out.view(np.uint64).tolist() == mix(keys.astype(np.int64)).tolist()


@pytest.mark.parametrize("count", [0, 1, 7, 8, 15, 16, 17, 1000, 20_000])
@pytest.mark.parametrize("bits", [64, 20], ids=["spread", "all in one bucket"])
def test_keys_are_found_as_in_a_dict(native, count, bits):
    random = np.random.default_rng(count)
    drawn = random.integers(2**bits, size=2 * count + 5, dtype=np.uint64)
    keys = np.unique(np.concatenate([drawn[:count], EDGES[: count // 4]]))
    wanted = random.permutation(np.concatenate([drawn, EDGES, keys + np.uint64(1)]))
    rows = {key: row for row, key in enumerate(keys.tolist())}
    assert find(native, [KeyIndex.of(keys)], [wanted]) == [rows.get(k, -1) for k in wanted.tolist()]


def test_a_range_of_a_table_finds_only_its_own_keys(native):
    whole = KeyIndex.of(np.sort(mix(np.arange(500))))
    part = KeyIndex(whole.keys[123:321], whole.directory, 123)
    assert find(native, [part], [whole.keys]) == [-1] * 123 + list(range(198)) + [-1] * 179


def test_each_run_has_its_index_and_earlier_finds_are_kept(native):
    first = KeyIndex.of(np.array([5, 9], np.uint64))
    second = KeyIndex.of(np.array([5, 7], np.uint64), np.array([-2, -3], np.int32))
    rows = np.array([-1, -1, 40, -1, -1], np.int32)
    assert find(native, [first, first, second], [[9, 7], [], [5, 7, 9]], rows) == [
        1,
        -1,
        40,
        -3,
        -1,
    ]


def test_a_wrong_directory_never_gives_a_wrong_row(native):
    random, keys = np.random.default_rng(0), np.sort(mix(np.arange(300)))
    for spread in (400, 2**62):
        index = KeyIndex(keys, random.integers(-spread, spread, 65), 7)
        assert all(row in (-1, at) for at, row in enumerate(find(native, [index], [keys])))


@pytest.mark.parametrize("bounds", [[0, 2], [0, 4], [1, 3], [0, -1], [0, 3, 3], [0]])
def test_bounds_that_do_not_fit_are_refused(native, bounds):
    with pytest.raises(ValueError):
        native.find_keys(
            [KeyIndex.of(EDGES)], np.zeros(3, np.int64), np.array(bounds), np.zeros(3, np.int32)
        )
