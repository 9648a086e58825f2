"""A shard has no replica for a long time, and then comes back."""

import asyncio
from argparse import Namespace
from time import monotonic

from benchmarks.harness import Row
from benchmarks.soak.fleet import Fleet, wait_until
from benchmarks.soak.traffic import TABLES, Case, Reference
from shardbag import AsyncClient, Unavailable

_RESUME_SECONDS, _GIVE_UP_SECONDS = 2, 10


async def outage(
    fleet: Fleet, reference: Reference, options: Namespace, broken: list[str]
) -> dict[str, list[Row]]:
    async with (
        AsyncClient(fleet.addresses) as routed,
        AsyncClient(fleet.addresses, direct=True) as direct,
    ):
        on_lost_shard = {p.table for p in (await routed.model()).pieces if p.shard == 0}
        needs_it = reference.case(8, 3)
        spared = reference.case(8, 3, [t for t in TABLES if t.name not in on_lost_shard])
        await reference.look_up(direct, needs_it)
        for replica in fleet.replicas[0]:
            replica.process.kill()
            await replica.exit_status()
        back = asyncio.create_task(_return_after(fleet, options.outage_seconds))

        async def watch(name: str, client: AsyncClient) -> Row:
            refusals, longest = 0, 0.0
            while not back.done() or monotonic() < back.result() + _GIVE_UP_SECONDS:
                await reference.look_up(client, spared)
                started = monotonic()
                if await _is_served(reference, client, needs_it):
                    break
                refusals, longest = refusals + 1, max(longest, monotonic() - started)
                await asyncio.sleep(0.02)
            resumed = max(monotonic() - await back, 0.0)
            if resumed > _RESUME_SECONDS:
                broken.append(f"the {name} client was not served {resumed:.1f} s after an outage")
            return {
                "client": name,
                "refusals": refusals,
                "slowest refusal ms": 1000 * longest,
                "served ms after ready": 1000 * resumed,
            }

        rows = await asyncio.gather(watch("routed", routed), watch("direct", direct))
    fleet.replicas[0][1].start()
    await fleet.wait_whole()
    return {f"A shard down for {options.outage_seconds:g} s": list(rows)}


async def _is_served(reference: Reference, client: AsyncClient, case: Case) -> bool:
    try:
        await reference.look_up(client, case)
    except Unavailable as error:
        if "shard 0 of 2" not in str(error):
            raise
        return False
    return True


async def _return_after(fleet: Fleet, seconds: float) -> float:
    """Starts one replica, and gives the time at which it was ready."""
    await asyncio.sleep(seconds)
    replica = fleet.replicas[0][0]
    replica.start()
    await wait_until(replica.is_ready, f"{replica.name} is ready")
    return monotonic()
