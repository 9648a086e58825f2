"""The rules by which a shard loads and drops versions."""

import pytest

from shardbag_shards.kernels.interface import Use
from shardbag_shards.versions.policy import (
    MAX_UNUSED_VERSIONS,
    Drop,
    HeldVersion,
    Load,
    PolicyInput,
    next_action,
    uses_of_copies,
)


def action(wanted, held, **known):
    """`held` maps versions to their idle seconds. Each has a copy of its own."""
    held = {version: HeldVersion(version, idle) for version, idle in held.items()}
    return next_action(PolicyInput(wanted, held, keep_seconds=60, **known))


def test_a_version_that_lookups_lack_comes_before_the_wanted_one():
    assert action(3, {}, leased={1, 2}) == Load(3)
    assert action(3, {}, leased={1, 2}, urgent={1}) == Load(1)
    assert action(3, {3: 0}, leased={1, 2}) == Load(2)


def test_the_previous_version_stays_for_its_time_or_its_lease():
    assert action(2, {1: 59, 2: 0}) is None
    assert action(2, {1: 61, 2: 0}) == Drop([1])
    assert action(2, {1: 61, 2: 0}, leased={1}) is None


def test_one_unused_full_version_is_kept_but_many_updates_are():
    assert action(3, {1: 1, 2: 5, 3: 0}) == Drop([2])
    chain = {version: HeldVersion(0, 0) for version in range(1, MAX_UNUSED_VERSIONS + 4)}
    assert next_action(PolicyInput(max(chain), chain, 60)) == Drop([1, 2])


def test_the_last_good_version_stays_while_the_wanted_one_fails():
    assert action(3, {1: 500, 2: 400}, failed={3}) == Drop([1])
    assert action(3, {}, failed={3, 2}, fallbacks=[2, 1]) == Load(1)


def test_only_unused_versions_are_dropped_to_free_memory():
    full = {"failed": {3}, "too_large": {3}}
    assert action(3, {1: 1, 2: 0}, leased={2}, **full) == Drop([1])
    assert action(3, {2: 0}, leased={2}, **full) is None
    assert action(3, {2: 0}, **full) is None


def test_the_wanted_version_is_dropped_only_for_an_urgent_one():
    full = {"failed": {1}, "too_large": {1}}
    assert action(2, {2: 0}, leased={1}, **full) is None
    assert action(2, {2: 0}, leased={1}, urgent={1}, **full) == Drop([2])
    assert action(2, {2: 0}, leased={1, 2}, urgent={1}, **full) is None


@pytest.mark.parametrize(
    ("wanted", "current", "leased", "uses"),
    [
        (3, set(), set(), "IDLE SERVING"),
        (3, {2}, {2}, "SERVING NEEDED"),
        (3, {2, 3}, {2, 3}, "NEEDED SERVING"),
        (3, {3}, {1, 3}, "NEEDED SERVING"),
        (1, {3}, {3}, "NEEDED SERVING"),
        (1, {1}, {1}, "SERVING IDLE"),
        (4, set(), set(), "IDLE SERVING"),
    ],
)
def test_the_copy_that_routers_read_gets_the_gpu(wanted, current, leased, uses):
    copies = {1: 0, 2: 0, 3: 1}  # Version 2 is a row update of version 1.
    expected = {copy: Use[name] for copy, name in enumerate(uses.split())}
    assert uses_of_copies(copies, wanted, current, leased) == expected
