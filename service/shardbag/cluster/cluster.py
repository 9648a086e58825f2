"""Follows what the shard processes hold, and leases and serves the right version."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from contextlib import suppress

from shardbag.base.errors import Error, NotFound, Unavailable
from shardbag.cluster.choice import best_version, later
from shardbag.cluster.leases import LEASE_SECONDS, Leases, leases_for
from shardbag.cluster.served_version import Key, ServedVersion
from shardbag.cluster.status_poll import Answer, failure_of, give_up_leases, inquire
from shardbag.model.model import Model
from shardbag.request.request import Options
from shardbag.transport.channels import SHARD_STREAM
from shardbag.transport.connection import Connection
from shardbag.transport.peers import Peers
from shardbag.transport.security import Security
from shardbag.v1.model_pb2 import Activation, ShardStatus

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_CATCH_UP_SECONDS = 2.0
_FAREWELL_SECONDS = 0.25


class Cluster:
    def __init__(self, security: Security, on_change: Callable[[], None] = lambda: None) -> None:
        self.peers = Peers(SHARD_STREAM, security, self._attend)
        self.current: ServedVersion | None = None
        """What lookups get. It stays when a shard is lost, since other requests still work."""
        self.refusals: dict[Connection, str] = {}
        """Why what a connected shard holds cannot be used."""
        self._answers: dict[Connection, Answer] = {}
        self._views: dict[Key, ServedVersion] = {}
        self._activations: dict[str, Activation] = {}
        """By model id: the latest that any shard has seen, so that a stale one cannot undo it."""
        self._caller = secrets.token_hex(8)
        self._leases = Leases({})
        self._updated = asyncio.Event()
        self._on_change = on_change

    @property
    def statuses(self) -> dict[Connection, ShardStatus]:
        return {connection: answer.status for connection, answer in self._answers.items()}

    def adopt(self, model: Model) -> None:
        """Start from the model that a router serves, even if some of its shards are lost."""
        if self.current is None:
            view = ServedVersion(model)
            self.current = self._views.setdefault(view.key, view)
            self._update()

    def version_for(self, options: Options) -> ServedVersion:
        view = self.current
        if view is None:
            raise Unavailable(self.problem())
        model = view.model
        if options.model is not None and options.model != model.name:
            raise NotFound(f"model {options.model[:200]!r} is not served here; {model.name!r} is")
        if options.version is None:
            return view
        if (named := self._named(options.version)) is None:
            versions = sorted({model.version, *(view.model.version for view in self._complete())})
            raise NotFound(
                f"version {options.version} of model {model.name!r} is not held; "
                f"the shards hold {_in_short(versions)}"
            )
        named.pinned_until = time.monotonic() + LEASE_SECONDS
        if named.model.version_uid not in self._leases.versions:
            self._update()
        return named

    async def catch_up(self, version: int) -> None:
        """Ask the shards before a version is refused: another router may have heard of it first."""
        since = time.monotonic()

        def is_settled() -> bool:
            return self._named(version) is not None or all(
                each.is_stalled or (each in self._answers and self._answers[each].asked_at >= since)
                for each in self.peers.usable()
            )

        if not is_settled():
            self._ask_again()
            await self.wait_until(is_settled, _CATCH_UP_SECONDS)

    def slots_catching_up(self, view: ServedVersion) -> set[int]:
        """Slots with a working replica of this plan, which loads this version once it is leased."""
        model, slots = view.model, set()
        for connection, answer in self._answers.items():
            status = answer.status
            is_working = connection.ended is None and not connection.is_stalled
            has_plan = any(plan_id == model.plan.id for _, plan_id in answer.ready)
            has_failed = any(
                # Older shards give no uid for a version that failed.
                v.problem and v.version == model.version and v.version_uid in ("", view.key[0])
                for v in status.versions
            )
            if is_working and has_plan and status.model_id == model.id and not has_failed:
                slots.add(status.slot)
        return slots

    async def wait_for_slots(self, view: ServedVersion, slots: set[int]) -> None:
        """Until they hold this version, or another version is served in its place."""
        current = self.current

        def is_settled() -> bool:
            held = all(any(each.ended is None for each in view.slots[slot]) for slot in slots)
            return held or self.current is not current or not slots <= self.slots_catching_up(view)

        await self.wait_until(is_settled, _CATCH_UP_SECONDS)

    async def wait_until(self, condition: Callable[[], bool], seconds: float) -> None:
        """For news from the shards to make something true, but no longer than this."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    await self._updated.wait()

    async def close(self) -> None:
        """The shards need not then keep versions until the leases run out."""
        farewells = [give_up_leases(each, self._caller) for each in self.peers.usable()]
        with suppress(TimeoutError):
            async with asyncio.timeout(_FAREWELL_SECONDS):
                await asyncio.gather(*farewells, return_exceptions=True)
        await self.peers.close()

    def problem(self) -> str:
        """Why some or all lookups fail, or nothing if none do."""
        if self.current is not None:
            lost = sorted(set(range(len(self.current.slots))) - self.current.live)
            return "; ".join(self.describe_loss(self.current, slot) for slot in lost)
        reasons = [str(problem.error) for problem in self.peers.problems.values()]
        reasons += self.refusals.values()
        reasons += filter(None, map(failure_of, self.statuses.values()))
        if view := max(self._views.values(), key=lambda view: len(view.live), default=None):
            lacking = sorted(set(range(len(view.slots))) - view.live)
            reasons.insert(
                0, f"waiting for shard {', '.join(map(str, lacking))} of {len(view.slots)}"
            )
        if len({frozenset(a.ready) for a in self._answers.values() if a.ready}) > 1:
            reasons.insert(1, "the shards disagree on the model, the version or the plan")
        return f"no complete model yet: {'; '.join(reasons) or 'no shard has loaded its rows'}"

    def describe_loss(self, view: ServedVersion, slot: int) -> str:
        loss = f"shard {slot} of {len(view.slots)} has no live replica"
        for connection, status in self.statuses.items():
            if status.model_id != view.model.id and status.slot == slot:
                return (
                    f"{loss}; {connection.address} holds another model, {status.model_name!r} "
                    f"with id {status.model_id} (restart the router to serve that one)"
                )
            if status.slot == slot and (failure := failure_of(status)):
                return f"{loss}; {connection.address} failed to load {failure}"
        return loss

    def _named(self, version: int) -> ServedVersion | None:
        """A version that is in use stays known when a shard is lost, as the current one does."""
        if self.current is None or version == self.current.model.version:
            return self.current
        views = [view for view in self._ours() if view.model.version == version]
        usable = [view for view in views if view.is_complete or _is_pinned(view)]
        return max(usable, key=lambda view: (view.is_complete, not view.is_withdrawn), default=None)

    async def _attend(self, connection: Connection) -> None:
        # Apart from the polls, so that another plan takes over before any lookup is tried again.
        polling = asyncio.create_task(self._poll(connection))
        try:
            await connection.has_ended.wait()
        finally:
            polling.cancel()
            self._answers.pop(connection, None)
            self.refusals.pop(connection, None)
        log.warning("lost a shard: %s", connection.ended)
        self._update()

    async def _poll(self, connection: Connection) -> None:
        while connection.ended is None:
            connection.news.clear()
            last = self._answers.get(connection)
            request = self._leases.request(self._caller, last.status.slot if last else None)
            try:
                answer = await inquire(connection, request, self._views)
            except Error as error:
                self._refuse(connection, error)
            else:
                self._record(connection, answer)
            self._update()
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await connection.news.wait()

    def _record(self, connection: Connection, answer: Answer) -> None:
        status = answer.status
        if connection not in self._answers:
            log.info(
                "found shard %d of %d at %s", status.slot, status.num_shards, connection.address
            )
            connection.news.set()  # Its leases depend on its slot, which is known only now.
        self._answers[connection] = answer
        for key, view in answer.ready.items():
            self._views.setdefault(key, view)
        seen = self._activations.get(status.model_id, status.activation)
        self._activations[status.model_id] = later(seen, status.activation)
        if answer.refusal is None:
            self.refusals.pop(connection, None)
        else:
            self._refuse(connection, answer.refusal)

    def _refuse(self, connection: Connection, error: Error) -> None:
        refusal = f"{connection.address}: {error}"
        if connection.ended is None and self.refusals.get(connection) != refusal:
            log.warning("cannot use the shard at %s", refusal)
            self.refusals[connection] = refusal

    def _update(self) -> None:
        self._seat_replicas()
        complete = self._complete()
        model_id = (self.current or complete[0]).model.id if complete else ""
        best = best_version(complete, self.current, self._activations.get(model_id, Activation()))
        if best is not None and best is not self.current and self._may_move_to(best):
            self.current, model = best, best.model
            log.info(
                "serving version %d of model %r from %d shards (plan %s)",
                *(model.version, model.name, model.plan.num_shards, model.plan.id),
            )
        used = [v for v in self._views.values() if v in (self.current, best) or _is_pinned(v)]
        if (leases := leases_for(self.current, used, self.statuses.values())) != self._leases:
            self._leases = leases
            self._ask_again()
        self._updated.set()
        self._updated = asyncio.Event()
        self._on_change()

    def _seat_replicas(self) -> None:
        processes = {
            answer.status.instance: (connection, answer)
            for connection, answer in self._answers.items()
            if connection.ended is None
        }
        holders: dict[Key, list[tuple[int, Connection]]] = {}
        for connection, answer in processes.values():
            seat = answer.status.slot, connection
            for key in answer.ready:
                holders.setdefault(key, []).append(seat)
        statuses = [answer.status for _, answer in processes.values()]
        withdrawn = {v.version_uid for each in statuses for v in each.versions if v.is_withdrawn}
        for key, view in list(self._views.items()):
            view.is_withdrawn = view.model.version_uid in withdrawn
            view.seat(holders.get(key, []))
            is_known = any(key in answer.ready for answer in self._answers.values())
            if not is_known and view is not self.current and not _is_pinned(view):
                del self._views[key]

    def _may_move_to(self, view: ServedVersion) -> bool:
        """Not before every slot has promised to keep it, unless there is nothing to lose."""
        if self.current is None or not self.current.is_complete:
            return True
        uid = view.model.version_uid
        return all(
            any(uid in self._answers[each].leased and not each.is_stalled for each in replicas)
            for replicas in view.slots
        )

    def _ask_again(self) -> None:
        for connection in self.peers.usable():
            connection.news.set()

    def _ours(self) -> list[ServedVersion]:
        """Once a model is being served, no other one takes its place."""
        views, current = self._views.values(), self.current
        return [view for view in views if current is None or view.model.id == current.model.id]

    def _complete(self) -> list[ServedVersion]:
        return [view for view in self._ours() if view.is_complete]


def _is_pinned(view: ServedVersion) -> bool:
    return view.pinned_until > time.monotonic()


def _in_short(versions: list[int]) -> str:
    if len(versions) > 8:
        return f"{len(versions)} versions from {versions[0]} to {versions[-1]}"
    return ", ".join(map(str, versions))
