"""Many requests while processes are killed, frozen and restarted at random."""

import asyncio
import itertools
import os
import random
import signal
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Iterator
from time import monotonic

from benchmarks.harness import Row
from benchmarks.processes import memory
from benchmarks.soak.fleet import Fleet, Member
from benchmarks.soak.traffic import Case, Reference
from shardbag import AsyncClient, Error

_CALLERS_PER_CLIENT = 128
_FREEZE_SECONDS = 1.5
# Long enough for a held-up lookup to end, and for a direct client to find a new replica.
_SETTLE_SECONDS = 1.0
_MEMORY_ROWS = 10


class _Callers:
    """Closed loops on a routed and a direct client."""

    def __init__(self, reference: Reference, cases: list[Case]) -> None:
        self._reference, self._cases = reference, itertools.cycle(cases)
        self.answered, self.longest_seconds, self.is_done = 0, 0.0, False
        self.errors: Counter[str] = Counter()

    async def call(self, client: AsyncClient) -> None:
        while not self.is_done:
            started = monotonic()
            try:
                await self._reference.look_up(client, next(self._cases))
                self.answered += 1
            except Error as error:
                self.errors[f"{type(error).__name__}: {error}"] += 1
                await asyncio.sleep(0.01)
            self.longest_seconds = max(self.longest_seconds, monotonic() - started)


async def random_faults(
    fleet: Fleet, reference: Reference, options: Namespace, broken: list[str]
) -> dict[str, list[Row]]:
    callers = _Callers(reference, [reference.case(1 + n % 2, 3) for n in range(1009)])
    stalls: dict[str, list[float]] = defaultdict(list)
    sizes: list[Row] = []
    async with (
        AsyncClient(fleet.addresses) as routed,
        AsyncClient(fleet.addresses, direct=True) as direct,
    ):
        loops = asyncio.gather(*map(callers.call, [routed, direct] * _CALLERS_PER_CLIENT))
        started = monotonic()
        try:
            await asyncio.sleep(_SETTLE_SECONDS)
            for fault, victim in _faults(fleet, random.Random(options.seed)):
                sizes.append(_memory(fleet, monotonic() - started, callers.answered))
                is_late = monotonic() - started > options.fault_seconds
                if is_late or callers.answered >= options.requests:
                    break
                callers.longest_seconds = 0
                await _inflict(fault, victim, broken)
                await asyncio.sleep(_SETTLE_SECONDS)
                name = fault if fault == "none" else f"{fault} a {victim.role}"
                stalls[name].append(callers.longest_seconds)
                if victim.process.poll() is not None:
                    victim.start()
                    await fleet.wait_whole()
                    await asyncio.sleep(_SETTLE_SECONDS)
        finally:
            callers.is_done = True
            await loops
    broken += [
        f"{count} requests failed with {why}" for why, count in callers.errors.most_common(3)
    ]
    totals = {
        "asked for": options.requests,
        "answered": callers.answered,
        "failed": callers.errors.total(),
        "seconds": monotonic() - started,
    }
    step = -(-len(sizes) // _MEMORY_ROWS)
    return {
        "Requests under random faults": [totals],
        "Longest lookup during each fault": [
            {"fault": name, "times": len(seconds), "longest ms": 1000 * max(seconds)}
            for name, seconds in sorted(stalls.items())
        ],
        "Private MiB of the processes that are never restarted": sizes[:-1:step] + sizes[-1:],
    }


def _faults(fleet: Fleet, rng: random.Random) -> Iterator[tuple[str, Member]]:
    """Every kind once in each round. Each pair's first is never ended, so its memory adds up."""
    while True:
        faults = [("none", fleet.routers[0])]
        for fault in ("kill", "freeze", "terminate"):
            for pair in (fleet.routers, rng.choice(fleet.replicas)):
                faults.append((fault, rng.choice(pair) if fault == "freeze" else pair[1]))
        yield from rng.sample(faults, len(faults))


async def _inflict(fault: str, victim: Member, broken: list[str]) -> None:
    if fault == "freeze":
        victim.process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(_FREEZE_SECONDS)
        victim.process.send_signal(signal.SIGCONT)
    elif fault == "kill":
        victim.process.kill()
        await victim.exit_status()
    elif fault == "terminate":
        victim.process.terminate()
        if status := await victim.exit_status():
            broken.append(f"{victim.name} exited with status {status} on SIGTERM")


def _memory(fleet: Fleet, seconds: float, answered: int) -> Row:
    pids = {"caller": os.getpid()}
    pids |= {pair[0].name: pair[0].process.pid for pair in (fleet.routers, *fleet.replicas)}
    sizes = {name: memory(pid)["private"] / 2**20 for name, pid in pids.items()}
    return {"seconds": round(seconds), "requests": answered, **sizes}
