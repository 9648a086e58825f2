"""Thousands of row updates, with compaction and pruning. Every process's memory must level off."""

import asyncio
from argparse import Namespace
from statistics import median
from time import monotonic

from benchmarks.harness import Row
from benchmarks.processes import memory
from benchmarks.soak.fleet import Fleet, wait_until
from benchmarks.soak.steady import light_lookups
from benchmarks.soak.traffic import Reference
from shardbag.store.directory import ModelDirectory
from shardbag.store.prune import prune

_ROUNDS, _SAMPLES_PER_ROUND = 20, 5
# What the last quarter's median may have over the second's. The first quarter is the warm-up.
# Over 10,000 updates, this catches a leak of 2 KiB an update.
_MOST_GROWTH_MIB = 8


async def many_updates(
    fleet: Fleet, reference: Reference, options: Namespace, broken: list[str]
) -> dict[str, list[Row]]:
    own = Reference(reference.path.with_name("updates"), options.seed)
    directory = ModelDirectory(own.path)
    step = -(-options.updates // (_ROUNDS * _SAMPLES_PER_ROUND))
    samples: list[dict[str, float]] = []
    removed = 0

    def publish() -> None:
        for _ in range(step):
            own.update()

    with Fleet(own.path) as updated:
        await updated.wait_whole()
        members, started = updated.shards + updated.routers, monotonic()
        async with light_lookups(updated, own, reference, broken) as lookups:
            for _ in range(_ROUNDS):
                for _ in range(_SAMPLES_PER_ROUND):
                    await asyncio.to_thread(publish)
                    await wait_until(lambda: lookups.have_reached(own.newest), "all is served")
                    samples.append(
                        {m.name: memory(m.process.pid)["private"] / 2**20 for m in members}
                    )
                await asyncio.to_thread(own.compact)
                # At once, so that it takes the versions that are being served.
                removed += len(await asyncio.to_thread(prune, directory, 1, 0))
    for member in members:
        if (growth := growth_of([sample[member.name] for sample in samples])) > _MOST_GROWTH_MIB:
            broken.append(
                f"the memory of {member.name} did not level off: it grew {growth:.1f} MiB"
            )
    totals = {
        "updates": step * len(samples),
        "compactions": _ROUNDS,
        "versions pruned": removed,
        "seconds": monotonic() - started,
        "answered": lookups.answered,
        "failed": lookups.errors.total(),
    }
    over_time = [{"updates": step * n} | each for n, each in enumerate(samples, 1) if n % 10 == 0]
    return {"Row updates": [totals], "Private MiB during the updates": over_time}


def growth_of(samples: list[float]) -> float:
    """From the second quarter to the last. Medians, since each compaction makes a sawtooth."""
    quarter = len(samples) // 4
    return median(samples[-quarter:]) - median(samples[quarter : 2 * quarter])
