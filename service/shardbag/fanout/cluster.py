"""Asks each shard process what it holds, and works out which version can be served."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

from shardbag.core.errors import Error, NotFound, Unavailable
from shardbag.core.model import Model
from shardbag.core.request import Options
from shardbag.fanout.exchange import exchange
from shardbag.fanout.peers import Peers
from shardbag.fanout.view import View
from shardbag.v1 import model_pb2, shards_pb2, stream_pb2
from shardbag.v1.model_pb2 import VERSION_STATE_READY, HeldVersion, ShardStatus
from shardbag.wire.channels import SHARD_STREAM
from shardbag.wire.connection import Connection, Outgoing
from shardbag.wire.frames import parse
from shardbag.wire.models import decode_model
from shardbag.wire.security import Security

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_CONTROL_SECONDS = 10.0
_LEASE_MS = 10_000


class Cluster:
    def __init__(self, security: Security, on_change: Callable[[], None] = lambda: None) -> None:
        self.peers = Peers(SHARD_STREAM, security, self._attend)
        self.current: View | None = None
        """What lookups get. It stays when a shard is lost, since other requests still work."""
        self.statuses: dict[Connection, ShardStatus] = {}
        self.refusals: dict[Connection, str] = {}
        """Why what a connected shard holds cannot be used."""
        self._views: dict[tuple[str, str], View] = {}
        self._on_change = on_change

    def adopt(self, model: Model) -> None:
        """Start from the model that a router serves, even if some of its shards are lost."""
        if self.current is None:
            view = View(model)
            self.current = self._views.setdefault(view.key, view)
            self._update()

    def view_for(self, options: Options) -> View:
        view = self.current
        if view is None:
            raise Unavailable(self.problem())
        model = view.model
        if options.model is not None and options.model != model.name:
            raise NotFound(f"model {options.model[:200]!r} is not served here; {model.name!r} is")
        if options.version is None or options.version == model.version:
            return view
        held = self._complete()
        for view in held:
            if view.model.version == options.version:
                return view
        versions = sorted({model.version, *(view.model.version for view in held)})
        raise NotFound(
            f"version {options.version} of model {model.name!r} is not held; "
            f"the shards hold {', '.join(map(str, versions))}"
        )

    def problem(self) -> str:
        """Why some or all lookups fail, or nothing if none do."""
        if self.current is not None:
            lost = sorted(set(range(len(self.current.slots))) - self.current.live)
            return "; ".join(self.describe_loss(self.current, slot) for slot in lost)
        reasons = [str(problem.error) for problem in self.peers.problems.values()]
        reasons += self.refusals.values()
        if view := max(self._views.values(), key=lambda view: len(view.live), default=None):
            lacking = sorted(set(range(len(view.slots))) - view.live)
            reasons.insert(
                0, f"waiting for shard {', '.join(map(str, lacking))} of {len(view.slots)}"
            )
        if len(self._views) > 1:
            reasons.insert(1, "the shards disagree on the model, the version or the plan")
        return f"no complete model yet: {'; '.join(reasons) or 'no shard has loaded its rows'}"

    def describe_loss(self, view: View, slot: int) -> str:
        loss = f"shard {slot} of {len(view.slots)} has no live replica"
        for connection, status in self.statuses.items():
            if status.model_id != view.model.id and status.slot == slot:
                return (
                    f"{loss}; {connection.address} holds another model, {status.model_name!r} "
                    f"with id {status.model_id} (restart the router to serve that one)"
                )
        return loss

    async def _attend(self, connection: Connection) -> None:
        try:
            while connection.ended is None:
                connection.news.clear()
                try:
                    await self._ask(connection)
                except Error as error:
                    self._refuse(connection, error)
                self._update()
                with suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_SECONDS):
                        await connection.news.wait()
        finally:
            self.statuses.pop(connection, None)
            self.refusals.pop(connection, None)
        log.warning("lost a shard: %s", connection.ended)
        self._update()

    async def _ask(self, connection: Connection) -> None:
        request = shards_pb2.StatusRequest(leases=self._leases()).SerializeToString()
        status = parse(ShardStatus, await _control(connection, stream_pb2.METHOD_STATUS, request))
        if connection not in self.statuses:
            log.info(
                "found shard %d of %d at %s", status.slot, status.num_shards, connection.address
            )
        self.statuses[connection] = status
        for held in status.versions:
            if held.state == VERSION_STATE_READY and _key(held) not in self._views:
                view = View(await _describe(connection, held))
                self._views.setdefault(view.key, view)
        self.refusals.pop(connection, None)

    def _refuse(self, connection: Connection, error: Error) -> None:
        refusal = f"{connection.address}: {error}"
        if connection.ended is None and self.refusals.get(connection) != refusal:
            log.warning("cannot use the shard at %s", refusal)
            self.refusals[connection] = refusal

    def _leases(self) -> list[shards_pb2.Lease]:
        models = [self.current.model] if self.current else []
        return [
            shards_pb2.Lease(version=m.version, version_uid=m.version_uid, duration_ms=_LEASE_MS)
            for m in models
        ]

    def _update(self) -> None:
        holders = self._holders()
        for key, view in list(self._views.items()):
            view.seat(holders.get(key, []))
            if not view.live and view is not self.current:
                del self._views[key]
        # Ties go to the current plan, so that it is left only for a newer version or when broken.
        best = max(self._complete(), key=self._rank, default=self.current)
        if best is not self.current and best is not None:
            self.current, model = best, best.model
            log.info(
                "serving version %d of model %r from %d shards (plan %s)",
                *(model.version, model.name, model.plan.num_shards, model.plan.id),
            )
        self._on_change()

    def _rank(self, view: View) -> tuple[int, bool]:
        return view.model.version, view is self.current

    def _complete(self) -> list[View]:
        """Once a model is being served, no other one takes its place."""
        return [
            view
            for view in self._views.values()
            if view.is_complete and (self.current is None or view.model.id == self.current.model.id)
        ]

    def _holders(self) -> dict[tuple[str, str], list[tuple[int, Connection]]]:
        processes = {
            status.instance: (connection, status)
            for connection, status in self.statuses.items()
            if connection.ended is None
        }
        holders: dict[tuple[str, str], list[tuple[int, Connection]]] = {}
        for connection, status in processes.values():
            for held in status.versions:
                if held.state == VERSION_STATE_READY:
                    holders.setdefault(_key(held), []).append((status.slot, connection))
        return holders


def _key(held: HeldVersion) -> tuple[str, str]:
    return held.version_uid, held.plan_id


async def _describe(connection: Connection, held: HeldVersion) -> Model:
    request = shards_pb2.DescribeRequest(version_uid=held.version_uid, plan_id=held.plan_id)
    response = await _control(connection, stream_pb2.METHOD_DESCRIBE, request.SerializeToString())
    return decode_model(parse(model_pb2.Model, response))


async def _control(connection: Connection, method: stream_pb2.Method, request: bytes) -> bytes:
    call = Outgoing(method, request, time.monotonic() + _CONTROL_SECONDS)
    return (await exchange(lambda: [connection], call)).response
