"""What each id policy does with an id, and what it allows."""

from typing import get_args

import numpy as np
import pytest

from shardbag.model.id_policy import ID_POLICIES, SKIPPED, IdPolicyName


def test_every_name_has_the_policy_of_that_name():
    names = [policy.name for policy in ID_POLICIES.values()]
    assert names == list(ID_POLICIES) == list(get_args(IdPolicyName))


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("exact", [3, 12, -1]),
        ("skip", [3, SKIPPED, SKIPPED]),
        ("modulo", [3, 2, 9]),
        ("modulo_unsigned", [3, 2, (2**64 - 1) % 10]),
        ("zch", [3, 12, -1]),
    ],
)
def test_the_router_changes_only_the_ids_that_it_maps(name, rows):
    policy, ids = ID_POLICIES[name], [3, 12, -1]
    assert policy.rows_of(np.array(ids, np.int32), 10).tolist() == rows
    assert (policy.mapped_by == "router") == (rows != ids)
