"""Calls to whichever of some routers can answer."""

from dataclasses import replace

from shardbag.base.context import CallContext
from shardbag.base.errors import NotFound, Unavailable
from shardbag.fanout.hedged_call import RetryBudget, call_any
from shardbag.local.source import CALL_SECONDS, Contents
from shardbag.messages.answers import TOO_OLD_FOR_BASE, decode_response
from shardbag.messages.lookups import encode_request
from shardbag.messages.models import decode_model
from shardbag.model.model import Model
from shardbag.request.pooled import Pooled
from shardbag.request.request import Request, Selector
from shardbag.transport.channels import ROUTER_STREAM
from shardbag.transport.connection import Connection, ConnectionLost, Outgoing, Received
from shardbag.transport.peers import Peers, Target
from shardbag.transport.security import Security
from shardbag.transport.streams.interface import Transport
from shardbag.v1 import copies_pb2, embeddings_pb2, model_pb2, stream_pb2

# Behind a load balancer, a new connection to the same address reaches another router.
_RECONNECTS = 3


class Routers:
    """A client's connections to routers. A call that loses its connection is sent again.

    It is also a routed client's `RowSource`.
    """

    def __init__(self, targets: list[Target], security: Security, transport: Transport) -> None:
        self.peers = Peers(ROUTER_STREAM, security, transport=transport)
        self.peers.set_targets(targets)
        self._budget = RetryBudget()
        self._described: dict[str | None, tuple[str, Model]] = {}

    async def lookup(
        self, request: Request, context: CallContext, copies: bytes | None = None
    ) -> Pooled:
        """The answer may need assembling. It leaves out the `copies` that its version has."""
        call = Outgoing(stream_pb2.METHOD_LOOKUP, encode_request(request, copies), context)
        context.enter("router")
        received = await self._call(call)
        context.enter("finish")
        return decode_response(received, request)

    async def contents(self, selector: Selector) -> Contents:
        name, version, base = selector
        description_id, model = self._described.get(name, ("", None))
        request = copies_pb2.GetContentsRequest(
            model=name, version=version, base=base, description_id=description_id
        )
        context = CallContext(CALL_SECONDS)
        call = Outgoing(stream_pb2.METHOD_CONTENTS, request.SerializeToString(), context)
        reply = copies_pb2.Contents.FromString((await call_any(self._with_rows, call)).response)
        if model is None or reply.HasField("model"):
            model = decode_model(reply.model)
            self._described[name] = reply.description_id, model
        model = replace(model, version=reply.version, version_uid=reply.version_uid)
        return Contents(model, reply.content_ids)

    async def rows(self, request: copies_pb2.RowsRequest, context: CallContext) -> Received:
        call = Outgoing(stream_pb2.METHOD_ROWS, request.SerializeToString(), context)
        return await call_any(self._with_rows, call)

    def _with_rows(self) -> list[Connection]:
        return [connection for connection in self.peers.usable() if connection.serves_rows]

    async def model(self, selector: Selector, seconds: float) -> Model:
        name, version, base = selector
        request = embeddings_pb2.GetModelRequest(model=name, version=version, base=base)
        call = Outgoing(
            stream_pb2.METHOD_GET_MODEL, request.SerializeToString(), CallContext(seconds)
        )
        model = decode_model(model_pb2.Model.FromString((await self._call(call)).response))
        if base is not None and not model.line_uid:
            raise NotFound(TOO_OLD_FOR_BASE)
        return model

    async def cluster(
        self, seconds: float, name: str | None = None, is_brief: bool = False
    ) -> embeddings_pb2.Cluster:
        request = embeddings_pb2.GetClusterRequest(model=name, is_brief=is_brief)
        call = Outgoing(
            stream_pb2.METHOD_GET_CLUSTER, request.SerializeToString(), CallContext(seconds)
        )
        return embeddings_pb2.Cluster.FromString((await self._call(call)).response)

    async def _call(self, call: Outgoing) -> Received:
        reconnects = 0
        while True:
            try:
                return await call_any(self.peers.usable, call, self._budget)
            except ConnectionLost:
                if (reconnects := reconnects + 1) > _RECONNECTS:
                    raise
            try:
                await self.peers.wait_for_any()
            except ConnectionLost:
                if reconnects > 1:
                    raise
            except Unavailable as error:  # A name does not resolve, which concerns every lookup.
                raise ConnectionLost(*error.args) from None

    async def close(self) -> None:
        await self.peers.close()
