"""The rules by which a router chooses the version to serve."""

import pytest

from shardbag.cluster.choice import best_version, later
from shardbag.cluster.served_version import ServedVersion
from shardbag.model.model import Model
from shardbag.model.plan import Plan
from shardbag.model.schema import Schema
from shardbag.v1.model_pb2 import Activation


@pytest.mark.parametrize(
    ("complete", "current", "wanted", "is_pinned", "chosen"),
    [
        ([1, 2, 3], 1, 4, False, 3),
        ([1, 2], 2, 1, False, 2),  # A shard that lags is no reason to go back.
        ([1], 2, 2, False, 1),  # The current version cannot be served.
        ([], 2, 3, False, 2),
        ([1, 2, 3], 3, 1, True, 1),
        ([1, 3, 4], 3, 2, True, 3),  # The pinned one is still loading.
        ([1, 3], None, 2, True, 1),
    ],
)
def test_which_version_a_router_serves(complete, current, wanted, is_pinned, chosen):
    views = {
        n: ServedVersion(Model("id", "m", n, str(n), Schema(()), Plan(1, ()))) for n in range(1, 5)
    }
    activation = Activation(version=wanted, is_pinned=is_pinned)
    best = best_version([views[n] for n in complete], views.get(current), activation)
    assert best is views[chosen]


def test_a_stale_shard_does_not_undo_a_rollback():
    rollback = Activation(epoch=1, version=2, is_pinned=True)
    assert later(rollback, Activation(epoch=0, version=9)) == rollback
