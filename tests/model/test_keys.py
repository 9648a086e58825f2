import re

import numpy as np
import pytest

from shardbag import InvalidRequest, hash_strings
from shardbag.model.keys import mix, unmix
from tests.support.cluster import ROOT


def test_the_mix_is_splitmix64s():
    # The generator's published first outputs for seed 0, which mix multiples of its increment.
    states = (np.arange(1, 4, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)).view(np.int64)
    assert mix(states).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]


def test_the_mix_can_be_undone():
    keys = np.random.default_rng(0).integers(-(2**63), 2**63, 10_000)
    assert np.array_equal(unmix(mix(keys)), keys)


def test_the_vectors_in_the_manual_hold():
    page = (ROOT / "docs/keyed/tables.md").read_text("utf-8")
    vectors = re.findall(r'^\| `("?)(.*?)"?` \| `(0x\w+)` \| `(0x\w+)` \|$', page, re.MULTILINE)
    assert ('"', "", "0x2d06800538d394c2") in [vector[:3] for vector in vectors]
    for is_string, given, key, mixed in vectors:
        keys = hash_strings([given]) if is_string else np.array([int(given)])
        assert (int(keys.view(np.uint64)[0]), int(mix(keys)[0])) == (int(key, 16), int(mixed, 16))


@pytest.mark.parametrize(
    ("strings", "message"),
    [("abc", "list of strings"), (["a", 1], "1 is not a string"), (["\ud800"], "not valid text")],
)
def test_only_lists_of_text_are_hashed(strings, message):
    with pytest.raises(InvalidRequest, match=message):
        hash_strings(strings)
