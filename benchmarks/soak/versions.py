"""Local tables while the model changes every second, and shards and routers restart."""

import asyncio
import itertools
import random
from argparse import Namespace
from collections import Counter
from time import monotonic

from benchmarks.harness import Row
from benchmarks.soak.fleet import Fleet, Member
from benchmarks.soak.traffic import SMALL_TABLES, Reference
from shardbag import AsyncClient, Error
from shardbag.store.directory import ModelDirectory

_CALLERS_PER_CLIENT = 8
_CHANGES = ["update"] * 12 + ["swap", "roll back", "restart"]
_PINNED_SECONDS = 3.0
# Between versions the shards pool the small tables, until the copies have caught up.
_LEAST_LOCAL_SHARE = 0.5


class _Callers:
    """Closed loops. A third of their lookups name the version that the last one got."""

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._cases = itertools.cycle([reference.case(1 + n % 8, 3) for n in range(101)])
        self.versions: set[int] = set()
        self.errors: Counter[str] = Counter()
        self.answered = self.small_ids = self.big_ids = 0
        self.is_done = False

    async def call(self, client: AsyncClient) -> None:
        named = None
        for turn in itertools.count():
            if self.is_done:
                return
            case = next(self._cases)
            try:
                version = await self._reference.look_up(client, case, named)
            except Error as error:
                self.errors[f"{type(error).__name__}: {error}"] += 1
                named = None
                await asyncio.sleep(0.01)
                continue
            named = version if turn % 3 == 0 else None
            self.versions.add(version)
            self.answered += 1
            small = int(case.batch.lengths[-len(SMALL_TABLES) * case.batch.batch_size :].sum())
            self.small_ids += small
            self.big_ids += len(case.batch.values) - small


async def changing_versions(
    fleet: Fleet, reference: Reference, options: Namespace, broken: list[str]
) -> dict[str, list[Row]]:
    callers, rng = _Callers(reference), random.Random(options.seed)
    changes: Counter[str] = Counter()
    restarts = _Restarts(fleet)
    async with (
        AsyncClient(fleet.addresses) as routed,
        AsyncClient(fleet.addresses, direct=True) as direct,
        AsyncClient(fleet.addresses, local_bytes=0) as through_the_routers_copies,
    ):
        clients = [routed, direct, through_the_routers_copies]
        pooled_before = restarts.ids_pooled()
        loops = asyncio.gather(*map(callers.call, clients * _CALLERS_PER_CLIENT))
        try:
            stop_at = monotonic() + options.version_seconds
            for change in itertools.cycle(rng.sample(_CHANGES, len(_CHANGES))):
                await asyncio.sleep(1)
                if monotonic() > stop_at:
                    break
                changes[change] += 1
                if change == "roll back":
                    await _roll_back(reference, rng)
                elif change == "restart":
                    await restarts.restart_one(rng)
                else:
                    await asyncio.to_thread(
                        reference.swap if change == "swap" else reference.update
                    )
        finally:
            callers.is_done = True
            await loops
    share = 1 - (restarts.ids_pooled() - pooled_before - callers.big_ids) / callers.small_ids
    if share < _LEAST_LOCAL_SHARE:
        broken.append(f"copies pooled only {share:.0%} of the small tables' ids")
    broken += [f"{count} lookups failed with {why}" for why, count in callers.errors.most_common(3)]
    totals = {
        "answered": callers.answered,
        "failed": callers.errors.total(),
        "versions that answered": len(callers.versions),
        "% of small tables' ids pooled from copies": 100 * share,
    }
    return {"Lookups while versions change": [totals], "Changes": [dict(changes)]}


async def _roll_back(reference: Reference, rng: random.Random) -> None:
    directory = ModelDirectory(reference.path)
    directory.activate(max(1, reference.newest - rng.randint(1, 5)))
    await asyncio.sleep(_PINNED_SECONDS)
    directory.activate(None)


class _Restarts:
    """Restarts processes, and keeps the count of pooled ids that a shard would take with it."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._lost_ids = fleet, 0.0
        self._victims = itertools.cycle([fleet.replicas, [fleet.routers]])

    def ids_pooled(self) -> float:
        return self._lost_ids + sum(map(_ids_pooled_by, self._fleet.shards))

    async def restart_one(self, rng: random.Random) -> None:
        victim = rng.choice(rng.choice(next(self._victims)))
        if victim.role == "shard":
            self._lost_ids += _ids_pooled_by(victim)
        victim.process.kill()
        await victim.exit_status()
        victim.start()
        await self._fleet.wait_whole()


def _ids_pooled_by(shard: Member) -> float:
    return shard.server.metric("shardbag_shard_ids_total")
