"""Lookups straight to the shards, whose addresses come from a router."""

import asyncio
import time
from contextlib import suppress
from dataclasses import fields

from shardbag.client.routed import Routers
from shardbag.core.errors import Error
from shardbag.core.pooled import Pooled
from shardbag.core.request import Limits, Request
from shardbag.fanout.cluster import Cluster
from shardbag.fanout.fanout import Fanout
from shardbag.fanout.peers import Target
from shardbag.v1 import embeddings_pb2 as pb
from shardbag.wire.addresses import Address
from shardbag.wire.security import Security

_REFRESH_SECONDS = 0.5
_ASK_SECONDS = 5.0
# How long the first lookup waits for connections to the shards that the router has.
_SETTLE_SECONDS = 3.0


class Direct:
    def __init__(self, routers: Routers, security: Security) -> None:
        self._routers = routers
        self._server_name = security.tls.server_name if security.tls else None
        self._changed = asyncio.Event()
        self._cluster = Cluster(security, self._changed.set)
        self._fanout = Fanout(self._cluster, Limits())
        self._has_started = False
        self._starting = asyncio.Lock()
        self._follower: asyncio.Task[None] | None = None

    async def lookup(self, request: Request, deadline: float) -> Pooled:
        if not self._has_started:
            await self._start()
            if not self._has_started:  # The router has no model yet, and will say so itself.
                return await self._routers.lookup(request, deadline)
        return await self._fanout.lookup(request, deadline)

    async def close(self) -> None:
        if self._follower is not None:
            self._follower.cancel()
        await self._cluster.peers.close()

    async def _start(self) -> None:
        async with self._starting:
            if self._has_started or not (report := await self._refresh()).version_uid:
                return
            self._cluster.adopt(await self._routers.model(None, None, _ASK_SECONDS))
            await self._settle({r.status.slot for r in report.replicas if r.state == "serving"})
            self._follower = asyncio.create_task(self._follow())
            self._has_started = True

    async def _settle(self, slots: set[int]) -> None:
        give_up_at = time.monotonic() + _SETTLE_SECONDS
        with suppress(TimeoutError):
            while self._cluster.current is not None and not slots <= self._cluster.current.live:
                self._changed.clear()
                await asyncio.wait_for(self._changed.wait(), give_up_at - time.monotonic())

    async def _follow(self) -> None:
        while True:
            await asyncio.sleep(_REFRESH_SECONDS)
            with suppress(Error):  # Without a router, the shards that are known still answer.
                await self._refresh()

    async def _refresh(self) -> pb.Cluster:
        report = await self._routers.cluster(_ASK_SECONDS)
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
