"""Where copies come from: the shards, or for a routed client, a router that asks the shards."""

from functools import partial
from typing import NamedTuple, Protocol

from shardbag.base.context import CallContext
from shardbag.base.errors import NotFound, Unavailable
from shardbag.cluster.catalog import Catalog
from shardbag.cluster.served_version import ServedVersion
from shardbag.fanout.hedged_call import call_any
from shardbag.model.model import Model
from shardbag.request.request import Selector
from shardbag.transport.connection import Outgoing, Received
from shardbag.v1.copies_pb2 import RowsRequest
from shardbag.v1.stream_pb2 import METHOD_ROWS

CALL_SECONDS = 10.0


class Contents(NamedTuple):
    """A version, and the content ids of its tables. With older shards there are none."""

    model: Model
    content_ids: bytes


class RowSource(Protocol):
    """Answers from exactly the version that it is asked about, or raises."""

    async def contents(self, selector: Selector) -> Contents:
        """Of the version that such lookups get."""

    async def rows(self, request: RowsRequest, context: CallContext) -> Received: ...


class ShardRows:
    """The RowSource of a process that calls the shards itself."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def find(self, selector: Selector) -> ServedVersion:
        """Without leasing it: only lookups keep a version."""
        name, number, base = selector
        model = self._catalog.find(name)
        version = model.find(number, base) if model else None
        if version is None:
            raise NotFound("that version is not held")
        return version

    async def contents(self, selector: Selector) -> Contents:
        found = self.find(selector)
        return Contents(found.model, found.content_ids)

    async def rows(self, request: RowsRequest, context: CallContext) -> Received:
        model = self._catalog.find(request.model)
        version = model.versions.get((request.version_uid, request.plan_id)) if model else None
        if version is None or request.slot >= len(version.slots):
            raise Unavailable("no shard holds that slot of that version")
        call = Outgoing(METHOD_ROWS, request.SerializeToString(), context)
        return await call_any(partial(version.replicas_with_rows, request.slot), call)
