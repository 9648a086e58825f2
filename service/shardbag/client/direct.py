"""Lookups straight to the shards, whose addresses come from a router."""

import asyncio
import itertools
import weakref
from contextlib import suppress
from dataclasses import fields

from shardbag.base.context import CallContext
from shardbag.base.errors import Error, NotFound, Unavailable
from shardbag.client.routed import Routers
from shardbag.cluster.cluster import Cluster
from shardbag.cluster.served_model import ServedModel
from shardbag.fanout.fanout import Fanout
from shardbag.local.finish import finish
from shardbag.local.source import ShardRows
from shardbag.request.pooled import Pooled
from shardbag.request.request import Limits, Request
from shardbag.routing.padding import FEWEST_KEYS, RouteBudget
from shardbag.transport.addresses import Address
from shardbag.transport.dialler import ROUTERS, SHARDS
from shardbag.transport.peers import Target
from shardbag.transport.security import Security
from shardbag.transport.streams.interface import Transport
from shardbag.v1 import embeddings_pb2 as pb

_REFRESH_SECONDS = 0.5
# An idle client asks less often. If it is out of date, its next lookup asks before it fails.
_TICKS_AT_REST = 6
_ASK_SECONDS = 5.0
# How long the first lookup waits for connections to the shards that the router has.
_SETTLE_SECONDS = 3.0
# How long a lookup that has failed waits to hear whether the router has moved to other shards.
_SECOND_OPINION_SECONDS = 0.25
# And how long it then waits to reach the shards that the router says are well.
_RESYNC_SECONDS = 0.5


class Direct:
    """A router's fan-out inside the client. It follows a router's list of shards and limits."""

    def __init__(self, routers: Routers, security: Security, transport: Transport) -> None:
        self._routers = routers
        self._server_name = security.tls.server_name if security.tls else None
        self._cluster = Cluster(security, transport)
        # A shard's advertised name has one address, and a router tells us of new shards.
        self._cluster.peers.policy = SHARDS._replace(resolve_seconds=ROUTERS.resolve_seconds)
        self._fanout = Fanout(self._cluster, Limits())
        self._catalog = self._cluster.catalog
        self._catalog.follow_router(False, "")
        self.source = ShardRows(self._catalog)
        self._started: weakref.WeakSet[ServedModel] = weakref.WeakSet()
        self._starting: weakref.WeakValueDictionary[str, asyncio.Lock] = (
            weakref.WeakValueDictionary()
        )
        self._route_budget = RouteBudget()
        self._follower: asyncio.Task[None] | None = None
        self._was_used = False

    async def lookup(self, request: Request, context: CallContext, copies: bytes | None) -> Pooled:
        self._was_used = True
        options = request.options
        if self._catalog.find(options.model) not in self._started:
            await self._start(options.model)
            if self._catalog.find(options.model) not in self._started:
                # The router does not serve that model, and will say why itself.
                return await self._routers.lookup(request, context, copies)
        if options.version is not None or options.base is not None:
            await self._cluster.poll_for(options)
        try:
            is_rare = request.num_keys >= FEWEST_KEYS and not self._route_budget.allows(request)
            if is_rare and (pooled := await self._lookup_padded(request, context)):
                return pooled
            return await self._fanout.lookup(self._fanout.admit(request), context, copies)
        except Unavailable:
            if not await self._resync_with_router(options.model):
                raise
        return await self._fanout.lookup(self._fanout.admit(request), context, copies)

    async def _lookup_padded(self, request: Request, context: CallContext) -> Pooled | None:
        async def send(padded: Request) -> Pooled:
            pooled = await self._fanout.lookup(self._fanout.admit(padded), context)
            await finish(pooled, padded, context)
            return pooled

        answer = await self._fanout.padding_for(request).lookup(request, send)
        return answer and answer[0]

    async def close(self) -> None:
        if self._follower is not None:
            self._follower.cancel()
        await self._cluster.close()

    async def _start(self, name: str | None) -> None:
        async with self._starting.setdefault(name or "", asyncio.Lock()):
            if self._catalog.find(name) in self._started:
                return
            try:
                report = await self._refresh(name)
            except NotFound:
                return
            if not report.version_uid:
                return
            model = await self._routers.model((report.model_name, None, None), _ASK_SECONDS)
            served = self._catalog.follow(model.name)
            served.adopt(model)
            await self._settle(served, report)
            self._follower = self._follower or asyncio.create_task(self._follow())
            self._started.add(served)

    async def _settle(self, served: ServedModel, report: pb.Cluster) -> None:
        """Wait to reach the slots that the router reaches."""
        slots = {replica.status.slot for replica in report.replicas if replica.state == "serving"}

        def is_settled() -> bool:
            version = served.current
            is_same_plan = version is not None and version.model.plan.id == report.plan_id
            return (
                version is None or version.is_complete or (is_same_plan and slots <= version.live)
            )

        await self._cluster.wait_until(is_settled, _SETTLE_SECONDS)

    async def _resync_with_router(self, name: str | None) -> bool:
        """Whether a lookup is worth another try, now that we have what the router has.

        Old shards may stop as soon as routers know the new ones, which is before we do. And a
        client whose loop was at rest has missed every restart and swap meanwhile.
        """
        if (served := self._catalog.find(name)) is None:
            return False
        version = served.current
        try:
            async with asyncio.timeout(_SECOND_OPINION_SECONDS):
                report = await self._refresh(name)
        except (Error, TimeoutError):
            return False
        if self._catalog.find(name) is not served:
            await self._start(name)
            return True
        if version is None or report.problem:
            return version is not served.current
        if report.plan_id != version.model.plan.id:
            await self._settle(served, report)
            return True

        def agrees() -> bool:
            now = served.current or version
            return now.is_complete and now.model.version_uid == report.version_uid

        await self._cluster.wait_until(agrees, _RESYNC_SECONDS)
        return agrees() or version is not served.current

    async def _follow(self) -> None:
        for tick in itertools.count(1):
            await asyncio.sleep(_REFRESH_SECONDS)
            if self._was_used or tick % _TICKS_AT_REST == 0:
                self._was_used = False
                with suppress(Error):  # Without a router, the shards that are known still answer.
                    await self._refresh()

    async def _refresh(self, name: str | None = None) -> pb.Cluster:
        report = await self._routers.cluster(_ASK_SECONDS, name, is_brief=True)
        # A router that has just started knows neither yet.
        if report.version_uid or report.is_root:
            self._catalog.follow_router(report.is_root, report.default_model)
        self._fanout.limits = Limits(
            **{f.name: getattr(report.limits, f.name) for f in fields(Limits)}
        )
        reachable = [replica for replica in report.replicas if replica.HasField("status")]
        self._cluster.peers.set_targets(map(self._target, reachable))
        return report

    def _target(self, replica: pb.Replica) -> Target:
        if advertised := replica.status.advertised_address:
            address = Address.parse(advertised)
            return Target(address, self._server_name or address.host)
        address = Address.parse(replica.address)
        for router in self._routers.peers.usable()[:1]:
            # What is loopback to a router elsewhere lies on that router's machine.
            if address.is_loopback and not router.address.is_loopback:
                address = Address(router.address.host, address.port)
        return Target(address, replica.server_name)
