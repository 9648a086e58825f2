"""Which version is served and which are leased, on a fake clock, as two shards report."""

import pytest

from shardbag.base.errors import NotFound, Unavailable
from shardbag.cluster import served_model
from shardbag.cluster.leases import LEASE_SECONDS
from shardbag.cluster.served_model import ServedModel
from shardbag.cluster.served_version import ServedVersion
from shardbag.cluster.status_poll import PolledStatus
from shardbag.model.model import Model
from shardbag.model.plan import Plan
from shardbag.model.schema import Schema
from shardbag.request.request import Options
from shardbag.v1.model_pb2 import ShardStatus
from tests.support.clock import FakeClock


class Replica:
    """As much of a connection as the model looks at."""

    address, ended, is_stalled, serves_rows = "replica", None, False, True


class Shards:
    def __init__(self):
        self.replicas, self.polled = [Replica(), Replica()], {}
        self.model = ServedModel(self.polled, list, lambda: None)

    def report(self, slot, *numbers, model_id="id", **activation):
        """A shard answers a poll that carried the model's present leases."""
        models = [
            Model(model_id, "m", n, f"{model_id}{n}", Schema(()), Plan(2, ())) for n in numbers
        ]
        ready = {version.key: version for version in map(ServedVersion, models)}
        status = ShardStatus(
            slot=slot, instance=str(slot), model_id=model_id, activation=activation
        )
        leased = frozenset(self.model.leases.versions)
        self.polled[self.replicas[slot]] = PolledStatus(status, leased, ready, None)
        self.model.update()

    def both_report(self, *numbers, **options):
        self.report(0, *numbers, **options)
        self.report(1, *numbers, **options)

    def lose(self, slot):
        del self.polled[self.replicas[slot]]
        self.model.update()

    def serves(self, number=None):
        return self.model.version_for(Options(version=number)).model.version

    def leased(self):
        return sorted(self.model.leases.versions.values())


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(served_model, "time", clock := FakeClock())
    return clock


@pytest.fixture
def shards(clock):
    return Shards()


def test_nothing_is_served_until_every_slot_holds_one_version(shards):
    shards.report(0, 1)
    with pytest.raises(Unavailable, match="waiting for shard 1 of 2"):
        shards.serves()
    shards.report(1, 2)
    with pytest.raises(Unavailable, match="the shards disagree"):
        shards.serves()
    shards.report(1, 1, 2)
    assert (shards.serves(), shards.leased()) == (1, [1])


def test_a_swap_waits_until_every_slot_has_accepted_the_new_lease(shards):
    shards.both_report(1)
    shards.both_report(1, 2)
    assert (shards.serves(), shards.leased()) == (1, [1, 2])
    shards.report(0, 1, 2)
    assert shards.serves() == 1
    shards.report(1, 1, 2)
    assert (shards.serves(), shards.leased()) == (2, [2])


def test_the_promise_of_a_stalled_replica_is_not_enough(shards):
    shards.both_report(1)
    shards.replicas[0].is_stalled = True
    shards.both_report(1, 2)
    shards.both_report(1, 2)
    assert shards.serves() == 1


def test_a_version_that_lookups_name_is_leased_until_they_stop(shards, clock):
    shards.both_report(1, 2)
    assert (shards.serves(1), shards.leased()) == (1, [1, 2])
    clock.now += LEASE_SECONDS - 1
    shards.both_report(1, 2)
    assert shards.leased() == [1, 2]
    clock.now += 2
    shards.both_report(1, 2)
    assert shards.leased() == [2]


def test_a_version_that_only_some_slots_hold_cannot_be_named(shards):
    shards.both_report(1)
    shards.report(0, 1, 2)
    with pytest.raises(NotFound, match=r"the shards hold 1$"):
        shards.serves(2)


def test_a_lost_slot_leaves_the_version_served_and_makes_its_lease_urgent(shards):
    shards.both_report(1)
    shards.lose(1)
    assert (shards.serves(), shards.model.leases.urgent_slots) == (1, {1})
    assert shards.model.problem() == "shard 1 of 2 has no live replica"


def test_a_stale_shard_cannot_undo_a_rollback(shards):
    shards.both_report(1, 2)
    shards.report(0, 1, 2, epoch=1, version=1, is_pinned=True)
    shards.both_report(1, 2)
    assert shards.serves() == 1


def test_a_pin_is_forgotten_once_the_shards_that_saw_it_have_gone_back_for_good(shards, clock):
    shards.both_report(1, 2, epoch=1, version=1, is_pinned=True)
    for seconds, version in [(0, 1), (1, 1), (3, 2)]:
        clock.now += seconds
        shards.both_report(1, 2, version=2)
        shards.both_report(1, 2, version=2)
        assert shards.serves() == version


def test_another_model_never_takes_the_place_of_the_one_that_is_served(shards):
    shards.both_report(1)
    shards.both_report(5, model_id="other")
    assert shards.serves() == 1
    assert "holds another model" in shards.model.problem()
