"""Checked lookups that go on in the background of a part."""

import asyncio
import itertools
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from time import monotonic
from typing import Self

from benchmarks.soak.fleet import Fleet
from benchmarks.soak.traffic import Reference
from shardbag import AsyncClient, Error

_PAUSE_SECONDS = 0.005


class SteadyLookups:
    """Closed loops on each client. At the end it closes them, and adds failures to `broken`."""

    def __init__(
        self,
        reference: Reference,
        clients: Sequence[AsyncClient],
        broken: list[str],
        during: str,
        callers: int = 8,
    ) -> None:
        self._reference, self._clients = reference, clients
        self._broken, self._during, self._callers = broken, during, callers
        self._versions = dict.fromkeys(clients, 0)
        self._cases = itertools.cycle([reference.case(1 + n % 4, 3) for n in range(101)])
        self.answered, self.longest_seconds, self._is_done = 0, 0.0, False
        self.errors: Counter[str] = Counter()

    def have_reached(self, version: int) -> bool:
        """Whether it was the last to answer each client."""
        return all(self._versions[client] == version for client in self._clients)

    async def look_up(self, client: AsyncClient) -> None:
        started = monotonic()
        try:
            self._versions[client] = await self._reference.look_up(client, next(self._cases))
            self.answered += 1
        except Error as error:
            self.errors[f"{type(error).__name__}: {error}"] += 1
        self.longest_seconds = max(self.longest_seconds, monotonic() - started)

    async def _loop(self, client: AsyncClient) -> None:
        while not self._is_done:
            await self.look_up(client)
            await asyncio.sleep(_PAUSE_SECONDS)

    async def __aenter__(self) -> Self:
        self._loops = asyncio.gather(*map(self._loop, [*self._clients] * self._callers))
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._is_done = True
        await self._loops
        for client in self._clients:
            await client.close()
        for why, count in self.errors.most_common(3):
            self._broken.append(f"{count} requests failed {self._during} with {why}")


@asynccontextmanager
async def light_lookups(
    fleet: Fleet, own: Reference, total: Reference, broken: list[str]
) -> AsyncIterator[SteadyLookups]:
    """So few that a writer can share this process. Checked against `own`, counted in `total`."""
    clients = [AsyncClient(fleet.addresses, direct=direct) for direct in (False, True)]
    async with SteadyLookups(own, clients, broken, "beside a writer", callers=1) as lookups:
        yield lookups
    total.checked += own.checked
    total.wrong += own.wrong
