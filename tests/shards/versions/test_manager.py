"""The version manager on a fake clock, with stand-ins for the directory and the loader."""

import asyncio
import weakref
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import pytest

from shardbag.base.errors import Error, InvalidModel
from shardbag.store.activations import Activation, VersionId
from shardbag.v1.shards_pb2 import Lease, StatusRequest
from shardbag_shards.kernels.interface import DeviceFault, DoesNotFit
from shardbag_shards.versions import failures, leases, manager
from shardbag_shards.versions.loader import LoadOutcome
from shardbag_shards.versions.manager import RetentionSettings, VersionManager
from tests.support.clock import run_on_fake_clock

KEEP_SECONDS = 60


class Version:
    """What the manager reads of a LoadedVersion."""

    def __init__(self, version):
        self.id, self.is_behind = version, False
        self.line = SimpleNamespace(uid=version.uid)
        self.model = SimpleNamespace(version=version.number, version_uid=version.uid, name="m")
        self.pooler = SimpleNamespace(device="cpu", kernel="fbgemm", set_use=lambda use: None)
        self.copy = SimpleNamespace(number=version, overlay=SimpleNamespace(nbytes=0))


class Rig:
    """A manager, and both its directory and its loader. Version n has the uid `vn`."""

    model = SimpleNamespace(id="ours", name="m")
    memory = SimpleNamespace(times_freed=0)

    def __init__(self, clock):
        self._clock = clock
        self.load_seconds, self.give_up = 0, asyncio.Event()
        self.errors = {}
        self.directory_error = None
        self.file_states = frozenset()
        self.tries = []
        self.announced = []
        self.is_ready = asyncio.Event()
        self.want(1)

    def want(self, number, uid=None, is_pinned=False):
        self._wanted = Activation(0, number, is_pinned, uid or f"v{number}")

    def wanted(self):
        if self.directory_error:
            raise self.directory_error
        return self._wanted

    def numbers(self):
        return list(self.versions())

    def versions(self):
        return range(1, self._wanted.version + 1)

    def manifest(self, number):
        return SimpleNamespace(uid=f"v{number}", is_behind=False)

    def load(self, version, held, is_urgent):
        self.tries.append(SimpleNamespace(number=version.number, at=self._clock.now))
        if error := self.errors.get(version.number):
            return LoadOutcome([], error, [version.number])
        return LoadOutcome([Version(version)], None, [])

    def settle_memory(self, held):
        pass

    async def to_thread(self, function, *arguments):
        """A real thread would race with the fake clock."""
        await asyncio.sleep(self.load_seconds if function == self.load else 0)
        return function(*arguments)

    async def start(self):
        retention = RetentionSettings(poll_seconds=0.25, keep_previous_seconds=KEEP_SECONDS)
        self.manager = VersionManager(self, self, retention, self._announce)
        loops = self.manager.watch_directory(), self.manager.load_and_drop(self.is_ready.set)
        self.tasks = [asyncio.create_task(loop) for loop in loops]
        await asyncio.sleep(0.1)

    def ended_with(self):
        """The error that ended `load_and_drop`. Tests that do not ask need it to keep running."""
        return self.tasks.pop().exception()

    async def swap_to(self, number, **options):
        self.want(number, **options)
        await asyncio.sleep(0.5)

    def lease(self, *numbers, seconds=600, caller="router", model_id="ours", **flags):
        asked = [
            Lease(version=n, version_uid=f"v{n}", duration_ms=1000 * seconds, **flags)
            for n in numbers
        ]
        self.manager.record_leases(StatusRequest(caller=caller, model_id=model_id, leases=asked))

    @property
    def held(self):
        assert list(self.manager.by_uid.values()) == list(self.manager.held.values())
        return sorted(version.number for version in self.manager.held)

    @property
    def tried(self):
        return [each.number for each in self.tries]

    def _announce(self):
        self.announced.append(self.held)


def on_fake_clock(scenario):
    """Makes a test of a coroutine function that takes a Rig."""

    async def with_rig(clock):
        rig = Rig(clock)
        with (
            mock.patch.object(asyncio, "to_thread", rig.to_thread),
            mock.patch.object(manager, "file_states", lambda *_: rig.file_states),
            mock.patch.object(manager, "find_heads", lambda *_: {}),
        ):
            await scenario(rig)
        for task in rig.tasks:
            assert not task.done(), task.exception()

    return lambda: run_on_fake_clock(with_rig, manager, leases, failures)


@on_fake_clock
async def test_a_shard_starts_with_the_wanted_version_only(rig):
    rig.want(3)
    await rig.start()
    assert rig.held == rig.tried == [3]


@on_fake_clock
async def test_the_old_version_serves_while_the_new_one_loads(rig):
    await rig.start()
    rig.load_seconds = 10
    await rig.swap_to(2)
    assert (rig.held, rig.manager.loading) == ([1], VersionId(2, "v2"))
    await asyncio.sleep(10)
    assert (rig.held, rig.manager.loading) == ([1, 2], None)


@on_fake_clock
async def test_the_previous_version_is_kept_for_its_time_and_then_dropped(rig):
    await rig.start()
    await rig.swap_to(2)
    await asyncio.sleep(KEEP_SECONDS - 1)
    assert rig.held == [1, 2]
    await asyncio.sleep(2)
    assert rig.held == [2]


@on_fake_clock
async def test_a_lease_that_ends_during_a_load_counts_until_the_load_ends(rig):
    await rig.start()
    rig.lease(1, seconds=10)
    rig.load_seconds = 2 * KEEP_SECONDS
    await rig.swap_to(2)
    await asyncio.sleep(3 * KEEP_SECONDS - 2)
    assert rig.held == [1, 2]


@on_fake_clock
async def test_a_dropped_version_is_no_longer_referred_to(rig):
    await rig.start()
    first = weakref.ref(rig.manager.by_uid["v1"])
    await rig.swap_to(2)
    await asyncio.sleep(KEEP_SECONDS + 1)
    assert first() is None


@on_fake_clock
async def test_a_rollback_within_the_keep_time_loads_nothing(rig):
    await rig.start()
    await rig.swap_to(2)
    await rig.swap_to(1, is_pinned=True)
    await asyncio.sleep(KEEP_SECONDS + 1)
    assert (rig.held, rig.tried) == ([1], [1, 2])


@on_fake_clock
async def test_each_load_drop_and_new_wanted_version_is_announced_once(rig):
    await rig.start()
    await rig.swap_to(2)
    await asyncio.sleep(2 * KEEP_SECONDS)
    assert rig.announced == [[1], [1], [1, 2], [2]]


@on_fake_clock
async def test_a_lease_keeps_a_version_and_its_expiry_starts_the_keep_time(rig):
    await rig.start()
    rig.lease(1, seconds=200)
    await rig.swap_to(2)
    await asyncio.sleep(200 + KEEP_SECONDS - 2)
    assert rig.held == [1, 2]
    await asyncio.sleep(3)
    assert rig.held == [2]


@on_fake_clock
async def test_a_renewed_lease_does_not_expire(rig):
    await rig.start()
    await rig.swap_to(2)
    for _ in range(20):
        rig.lease(1, seconds=10)
        await asyncio.sleep(5)
    assert (rig.held, rig.tried) == ([1, 2], [1, 2])


@on_fake_clock
async def test_a_version_stays_until_its_last_caller_gives_it_up(rig):
    await rig.start()
    rig.lease(1, caller="first")
    rig.lease(1, caller="second")
    await rig.swap_to(2)
    for caller, held in (("first", [1, 2]), ("second", [2])):
        rig.lease(2, caller=caller)
        await asyncio.sleep(KEEP_SECONDS + 1)
        assert rig.held == held


@on_fake_clock
async def test_a_leased_version_is_loaded_at_once(rig):
    rig.want(3)
    await rig.start()
    rig.lease(1)
    await asyncio.sleep(0.01)
    assert rig.held == [1, 3]


@on_fake_clock
async def test_a_lease_for_another_model_is_ignored(rig):
    rig.want(3)
    await rig.start()
    rig.lease(1, model_id="theirs")
    await asyncio.sleep(1)
    assert rig.held == [3]


@on_fake_clock
async def test_the_old_version_stays_for_as_long_as_the_new_one_fails(rig):
    await rig.start()
    rig.errors[2] = InvalidModel("damaged")
    await rig.swap_to(2)
    await asyncio.sleep(2 * KEEP_SECONDS)
    assert rig.held == [1]
    assert str(rig.manager.failures.by_version[VersionId(2, "v2")].error) == "damaged"


@on_fake_clock
async def test_the_pause_between_tries_doubles_up_to_a_minute(rig):
    await rig.start()
    rig.errors[2] = InvalidModel("damaged")
    await rig.swap_to(2)
    await asyncio.sleep(200)
    pauses = [later.at - earlier.at for earlier, later in pairwise(rig.tries[1:])]
    assert pauses == pytest.approx([2, 4, 8, 16, 32, 60, 60], abs=0.51)


@on_fake_clock
async def test_a_try_that_succeeds_clears_the_failure(rig):
    await rig.start()
    rig.errors[2] = InvalidModel("damaged")
    await rig.swap_to(2)
    rig.errors.clear()
    await asyncio.sleep(3)
    assert (rig.held, rig.manager.failures.by_version) == ([1, 2], {})


@on_fake_clock
async def test_a_change_to_its_files_ends_a_versions_pause(rig):
    await rig.start()
    rig.errors[2] = InvalidModel("cut short")
    await rig.swap_to(2)
    await asyncio.sleep(40)  # The next try is over 20 seconds away.
    rig.errors.clear()
    rig.file_states = frozenset({("rows", 1, 1)})
    await asyncio.sleep(1)
    assert rig.held == [1, 2]


@on_fake_clock
async def test_a_version_that_does_not_fit_is_tried_again_once_an_unused_one_is_dropped(rig):
    await rig.start()
    await rig.swap_to(2)
    rig.lease(2)
    rig.errors[3] = DoesNotFit("too large")
    await rig.swap_to(3)
    assert (rig.held, rig.tried) == ([2], [1, 2, 3, 3])


@on_fake_clock
async def test_a_shard_whose_wanted_version_is_damaged_starts_with_the_newest_good_one(rig):
    rig.want(4)
    rig.errors = {4: InvalidModel("damaged"), 3: InvalidModel("damaged")}
    await rig.start()
    assert (rig.held, rig.tried) == ([2], [4, 3, 2])


@on_fake_clock
async def test_a_shard_that_can_load_nothing_ends_with_the_wanted_versions_error(rig):
    rig.want(2)
    rig.errors = {2: InvalidModel("second"), 1: InvalidModel("first")}
    await rig.start()
    assert rig.ended_with() is rig.errors[2]


@on_fake_clock
async def test_a_kernel_that_does_not_start_is_not_tried_on_older_versions(rig):
    rig.want(2)
    rig.errors[2] = Error("the kernel did not start")
    await rig.start()
    assert (rig.ended_with(), rig.tried) == (rig.errors[2], [2])


@on_fake_clock
async def test_a_fault_of_the_gpu_ends_a_shard_that_is_serving(rig):
    await rig.start()
    rig.errors[2] = DeviceFault("cuda:0 failed")
    await rig.swap_to(2)
    assert rig.ended_with() is rig.errors[2]


@on_fake_clock
async def test_an_unreadable_directory_is_reported_and_nothing_is_dropped(rig):
    await rig.start()
    rig.directory_error = Error("gone")
    await asyncio.sleep(KEEP_SECONDS + 1)
    assert (rig.held, rig.manager.directory_problem) == ([1], "gone")
    rig.directory_error = None
    await asyncio.sleep(1)
    assert rig.manager.directory_problem == ""


@on_fake_clock
async def test_a_deleted_version_is_withdrawn_but_one_that_is_pinned_past_is_not(rig):
    rig.want(2)
    await rig.start()
    await rig.swap_to(1, is_pinned=True)
    assert rig.manager.withdrawn == set()
    await rig.swap_to(1)
    assert rig.manager.withdrawn == {VersionId(2, "v2")}


@on_fake_clock
async def test_a_version_whose_number_is_used_again_is_withdrawn(rig):
    await rig.start()
    await rig.swap_to(1, uid="again")
    assert set(rig.manager.by_uid) == {"v1", "again"}
    assert rig.manager.withdrawn == {VersionId(1, "v1")}


@on_fake_clock
async def test_a_shard_with_only_one_version_to_have_is_ready_once_it_is_loaded(rig):
    rig.load_seconds = 1
    await rig.start()
    assert not rig.is_ready.is_set()
    await asyncio.sleep(1)
    assert rig.is_ready.is_set()


@on_fake_clock
async def test_a_shard_with_a_choice_waits_two_seconds_to_hear_from_routers(rig):
    rig.want(2)
    await rig.start()
    await asyncio.sleep(1.8)
    assert not rig.is_ready.is_set()
    await asyncio.sleep(0.7)
    assert rig.is_ready.is_set()


@on_fake_clock
async def test_a_shard_is_not_ready_until_it_holds_what_routers_lease(rig):
    rig.want(2)
    await rig.start()
    rig.load_seconds = 10
    rig.lease(1)
    await asyncio.sleep(9)
    assert not rig.is_ready.is_set()
    await asyncio.sleep(2)
    assert rig.is_ready.is_set()


@on_fake_clock
async def test_a_leased_version_that_fails_delays_readiness_only_if_a_router_serves_it(rig):
    rig.want(2)
    rig.errors[1] = InvalidModel("damaged")
    await rig.start()
    rig.lease(1, is_current=True)
    await asyncio.sleep(5)
    assert not rig.is_ready.is_set()
    assert rig.manager.why_unready() == "a router serves version 1, but: damaged"
    rig.lease(1)
    await asyncio.sleep(0.1)
    assert rig.is_ready.is_set()
