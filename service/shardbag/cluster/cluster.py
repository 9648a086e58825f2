"""The connections to the shard processes, and what each last said that it holds."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from contextlib import suppress

from shardbag.base.errors import Error
from shardbag.cluster.catalog import Catalog
from shardbag.cluster.served_model import ServedModel
from shardbag.cluster.served_version import Key, ServedVersion
from shardbag.cluster.status_poll import PolledShard, give_up_leases, poll_shard
from shardbag.request.request import Options
from shardbag.transport.addresses import Address
from shardbag.transport.channels import SHARD_STREAM
from shardbag.transport.connection import Connection
from shardbag.transport.peers import Peers
from shardbag.transport.security import Security
from shardbag.transport.streams.interface import Transport
from shardbag.v1.embeddings_pb2 import LastSeen
from shardbag.v1.model_pb2 import ShardStatus

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
# Shards announce their changes, so at rest a poll only renews the leases.
_REST_SECONDS = 3.0
_WAIT_SECONDS = 2.0
_GIVE_UP_LEASES_SECONDS = 0.25
# Pods come and go, each with a new address.
_MOST_LOST = 4096


class Cluster:
    """Polls every shard process for its status, and tells `catalog` whenever one changes.

    Each poll carries the models' leases, and so renews them. Routers and direct clients have one.
    """

    def __init__(
        self, security: Security, transport: Transport, on_change: Callable[[], None] = lambda: None
    ) -> None:
        self.peers = Peers(SHARD_STREAM, security, self._poll_until_lost, transport)
        self.polled: dict[Connection, PolledShard] = {}
        self.refusals: dict[Connection, str] = {}
        """Why what a connected shard holds cannot be used."""
        self.last_seen: dict[Address, LastSeen] = {}
        """What the shards that were lost held."""
        self.catalog = Catalog(self.polled, self._connection_problems, self._catalog_updated)
        self._leases = [self.catalog.single.leases]
        self._caller = secrets.token_hex(8)
        self._updated = asyncio.Event()
        self._on_change = on_change

    def lacks(self, options: Options) -> bool:
        """Whether the model, version or line that a lookup names is not known to be held."""
        if (model := self.catalog.find(options.model)) is None:
            return options.model is not None
        if options.version is None and options.base is None:
            return False
        return model.find(options.version, options.base) is None

    async def poll_for(self, options: Options) -> None:
        """Ask the shards before a lookup is refused: another router may have heard first."""
        since = time.monotonic()

        def is_settled() -> bool:
            if not self.lacks(options):
                return True
            model = self.catalog.find(options.model)
            if model and options.base is not None and model.lines.is_loading(options.base):
                return False
            return all(
                each.is_stalled or (each in self.polled and self.polled[each].asked_at >= since)
                for each in self.peers.usable()
            )

        if not is_settled():
            self._poll_all_now()
            await self.wait_until(is_settled, _WAIT_SECONDS)

    async def wait_for_slots(
        self, model: ServedModel, options: Options, version: ServedVersion, slots: set[int]
    ) -> None:
        """Until they hold this version, or another version is served in its place."""

        def is_settled() -> bool:
            held = all(any(each.ended is None for each in version.slots[slot]) for slot in slots)
            may_yet_load = slots <= model.slots_that_may_load(version)
            is_replaced = model.find(options.version, options.base) is not version
            return held or is_replaced or not may_yet_load

        await self.wait_until(is_settled, _WAIT_SECONDS)

    async def wait_until(self, condition: Callable[[], bool], seconds: float) -> None:
        """For news from the shards to make something true, but no longer than this."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    await self._updated.wait()

    async def close(self) -> None:
        """Gives up the leases, so that the shards need not keep versions until those run out."""
        calls = [give_up_leases(each, self._caller) for each in self.peers.usable()]
        with suppress(TimeoutError):
            async with asyncio.timeout(_GIVE_UP_LEASES_SECONDS):
                await asyncio.gather(*calls, return_exceptions=True)
        await self.peers.close()

    async def _poll_until_lost(self, connection: Connection) -> None:
        # The loss is handled here and not after a failed poll. That is soon enough for another
        # plan to take over before the lookups that failed with the connection are tried again.
        polling = asyncio.create_task(self._poll(connection))
        try:
            await connection.has_ended.wait()
        finally:
            polling.cancel()
            if (last := self.polled.pop(connection, None)) is not None:
                self._remember_lost(connection.address, last.status)
            self.refusals.pop(connection, None)
        log.warning("lost a shard: %s", connection.ended)
        self.catalog.update()

    def _remember_lost(self, address: Address, status: ShardStatus) -> None:
        self.last_seen.pop(address, None)
        self.last_seen[address] = LastSeen(slot=status.slot, num_shards=status.num_shards)
        if len(self.last_seen) > _MOST_LOST:
            del self.last_seen[next(iter(self.last_seen))]

    async def _poll(self, connection: Connection) -> None:
        while connection.ended is None:
            connection.news.clear()
            last = self.polled.get(connection)
            request = self.catalog.status_request(self._caller, last.status.slot if last else None)
            try:
                polled = await poll_shard(connection, request, self._known_versions, last)
            except Error as error:
                self._refuse(connection, error)
            else:
                self._record(connection, polled)
            self.catalog.update()
            is_same = last is not None and self.polled.get(connection, last).status is last.status
            is_at_rest = is_same and self.catalog.is_at_rest and connection not in self.refusals
            with suppress(TimeoutError):
                async with asyncio.timeout(_REST_SECONDS if is_at_rest else _POLL_SECONDS):
                    await connection.news.wait()

    def _known_versions(self, name: str) -> dict[Key, ServedVersion]:
        return model.versions if (model := self.catalog.known_to(name)) else {}

    def _record(self, connection: Connection, polled: PolledShard) -> None:
        if connection not in self.polled:
            slot, num_shards = polled.status.slot, polled.status.num_shards
            log.info("found shard %d of %d at %s", slot, num_shards, connection.address)
            connection.news.set()  # Its leases depend on its slot, which is known only now.
        self.polled[connection] = polled
        if refusals := [each.refusal for each in polled.models.values() if each.refusal]:
            self._refuse(connection, refusals[0])
        else:
            self.refusals.pop(connection, None)

    def _refuse(self, connection: Connection, error: Error) -> None:
        refusal = f"{connection.address}: {error}"
        if connection.ended is None and self.refusals.get(connection) != refusal:
            log.warning("cannot use the shard at %s", refusal)
            self.refusals[connection] = refusal

    def _connection_problems(self) -> list[str]:
        return [
            *(str(each.error) for each in self.peers.problems.values()),
            *self.refusals.values(),
        ]

    def _catalog_updated(self) -> None:
        models = self.catalog.single, *self.catalog.of_root.values()
        if (leases := [model.leases for model in models]) != self._leases:
            self._leases = leases
            self._poll_all_now()
        self._updated.set()
        self._updated = asyncio.Event()
        self._on_change()

    def _poll_all_now(self) -> None:
        for connection in self.peers.usable():
            connection.news.set()
