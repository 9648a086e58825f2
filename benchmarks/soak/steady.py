"""Checked lookups that go on while a part of the soak does something to the model."""

import asyncio
import itertools
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from benchmarks.soak.fleet import Fleet
from benchmarks.soak.traffic import Reference
from shardbag import AsyncClient, Error

# The writer shares this process, and must not be starved.
_PAUSE_SECONDS = 0.01


class SteadyLookups:
    """A routed and a direct caller, each with one lookup at a time."""

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._cases = itertools.cycle([reference.case(1 + n % 8, 3) for n in range(101)])
        self.answered = 0
        self.errors: Counter[str] = Counter()
        self.versions: dict[AsyncClient, int] = {}
        """The one that answered each caller last."""
        self.is_done = False

    def have_reached(self, version: int) -> bool:
        return set(self.versions.values()) == {version}

    async def call(self, client: AsyncClient) -> None:
        self.versions[client] = 0
        while not self.is_done:
            try:
                self.versions[client] = await self._reference.look_up(client, next(self._cases))
                self.answered += 1
            except Error as error:
                self.errors[f"{type(error).__name__}: {error}"] += 1
            await asyncio.sleep(_PAUSE_SECONDS)


@asynccontextmanager
async def steady_lookups(
    fleet: Fleet, own: Reference, total: Reference, broken: list[str]
) -> AsyncIterator[SteadyLookups]:
    """They are checked against `own`, and counted in `total`. Any failure breaks a promise."""
    lookups = SteadyLookups(own)
    async with (
        AsyncClient(fleet.addresses) as routed,
        AsyncClient(fleet.addresses, direct=True) as direct,
    ):
        loops = asyncio.gather(lookups.call(routed), lookups.call(direct))
        try:
            await asyncio.sleep(0)
            yield lookups
        finally:
            lookups.is_done = True
            await loops
    total.checked += own.checked
    total.wrong += own.wrong
    broken += [f"{count} lookups failed with {why}" for why, count in lookups.errors.most_common(3)]
