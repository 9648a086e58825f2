"""The router: admits each lookup, and hands it to the batcher and on to the shards."""

import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import replace

import numpy as np

from shardbag import native
from shardbag.base.context import CallContext
from shardbag.base.errors import InvalidRequest, NotFound, Overloaded
from shardbag.base.timings import timings_of
from shardbag.cluster.cluster import Cluster
from shardbag.cluster.report import describe_cluster
from shardbag.fanout.admitted import combine_admitted
from shardbag.fanout.batcher import Batcher, may_concern_only_some
from shardbag.fanout.fanout import Fanout
from shardbag.local.source import ShardRows
from shardbag.local.tables import LocalTables
from shardbag.messages.answers import LookupReply
from shardbag.messages.lookups import decode_request
from shardbag.messages.models import encode_model
from shardbag.messages.rows import MAX_ROW_BYTES
from shardbag.model.model import Model
from shardbag.process.server import Server
from shardbag.process.settings import Settings
from shardbag.request.features import make_options
from shardbag.request.pooled import Pooled
from shardbag.request.request import Limits, Options, Request
from shardbag.request.request_ids import new_request_id
from shardbag.request.variable import expand
from shardbag.router.backlog import Backlog
from shardbag.router.metrics import LocalTableMetrics, RouterMetrics
from shardbag.routing.padding import FEWEST_KEYS, RouteBudget
from shardbag.transport.admission import Reservation
from shardbag.transport.channels import ROUTER_STREAM
from shardbag.transport.frames import parse
from shardbag.transport.outbox import ReplyBody
from shardbag.transport.responder import Incoming
from shardbag.transport.streams.interface import Transport
from shardbag.v1 import embeddings_pb2, stream_pb2
from shardbag.v1.copies_pb2 import Contents, GetContentsRequest, RowsRequest

log = logging.getLogger(__name__)

_UNARY = {
    "Lookup": stream_pb2.METHOD_LOOKUP,
    "GetModel": stream_pb2.METHOD_GET_MODEL,
    "GetCluster": stream_pb2.METHOD_GET_CLUSTER,
}


class Router:
    """The one implementation behind the gRPC and HTTP fronts. It counts each lookup once."""

    def __init__(
        self, settings: Settings, limits: Limits, transport: Transport, local_bytes: int | None
    ) -> None:
        self.limits = limits
        self.cluster = Cluster(settings.security, transport, self._cluster_changed)
        self._catalog = self.cluster.catalog
        self.server = Server(
            "the router",
            settings,
            metric_prefix="shardbag",
            stream_path=ROUTER_STREAM,
            unary=_UNARY,
            handler=self._handle,
            max_request_bytes=limits.max_request_bytes,
            why_unready=self._catalog.problem,
            model_names=self._catalog.by_name,
        )
        self._metrics = RouterMetrics(self.server.registry, self._catalog)
        self._fanout = Fanout(self.cluster, limits, self._metrics)
        self._rows = ShardRows(self._catalog)
        self._local = LocalTables(self._fanout.lookup, self._rows, local_bytes)
        self.server.registry.register(LocalTableMetrics(self._local.cache))
        self._batcher = Batcher(self._local.lookup, combine_admitted)
        self._backlogs: dict[str, Backlog] = defaultdict(Backlog)
        self._route_budget = RouteBudget()
        self.server.rpc.screen = self._screen

    async def run(self) -> None:
        log.info("row kernels: %s", native.IMPLEMENTATION)
        try:
            await self.server.run()
        finally:
            self._local.close()
            await self.cluster.close()

    async def model(self, options: Options) -> Model:
        """The version that a lookup with these options would get."""
        await self.cluster.poll_for(options)
        version = self._catalog.model_for(options.model).version_for(options)
        return replace(version.model, line_uid=version.line_uid)

    def describe(self, wanted: embeddings_pb2.GetClusterRequest) -> embeddings_pb2.Cluster:
        return describe_cluster(self.cluster, self.limits, wanted)

    async def lookup(
        self,
        decode: Callable[[], Request],
        size: int,
        context: CallContext,
        place: Reservation,
        check: Callable[[Pooled], object] | None = None,
    ) -> Pooled:
        """Run one request of `size` bytes, whichever front it came through.

        `decode` and `check` may refuse the request and its answer, and that is then counted.
        """
        started, admission, recorder = time.monotonic(), self.server.admission, self.server.recorder
        count, catalog = len(context.request_ids), self._catalog
        context.stage = "decode"
        recorder.started(context)
        try:
            context.model = "" if catalog.is_root else catalog.label_for(None)
            admission.check(size)  # Before any work, so that refusing stays cheap.
            request = decode()
            if request.wants_timings:
                # They go in the response, which is encoded too early if it is written in place.
                context.wants_timings, context.allocate_answer = True, None
            if self.cluster.lacks(request.options):
                context.enter("queue")
                # It waits here, and no queue is without a bound.
                sharer = "" if catalog.are_several else None
                admission.enter(size, sharer)
                try:
                    await self.cluster.poll_for(request.options)
                finally:
                    admission.leave(size, sharer)
            if catalog.is_root:
                context.model = catalog.label_for(request.options.model)
            if request.parts or catalog.has_served:
                backlog = self._backlogs[context.model]
                backlog.enter(context.seconds)
                try:
                    pooled = None
                    if request.num_keys >= FEWEST_KEYS and not self._route_budget.allows(request):
                        pooled = await self._run_padded(request, size, context, place, started)
                    pooled = pooled or await self._run(request, size, context, place, started)
                except BaseException:
                    # A caller's clock runs a little ahead of ours, so it may cancel first.
                    backlog.failed(time.monotonic() > context.deadline - 0.1 * context.seconds)
                    raise
                backlog.answered(time.monotonic() - started)
            else:
                pooled = self._dense_before_any_model(request)
            if request.inverse is not None:
                expand(pooled, request.inverse, request.batch_size)
            if check is not None:
                check(pooled)
        except BaseException as error:
            # A client sends such a batch again in parts, and its lookups are counted then.
            if count == 1 or not may_concern_only_some(error):
                recorder.failed(context, error, count)
            else:
                recorder.end_span(context, error)
            raise
        if pooled.missing and count == 1:  # A client sends a joined batch again, in parts.
            self._metrics.count_partial(context.model)
        if request.wants_timings:
            pooled.timings = timings_of(context)
        recorder.succeeded(context, count)
        return pooled

    def _screen(self, method: int, context: CallContext) -> None:
        """Reading a call is much of what refusing it costs, but a root must, to learn its model."""
        if method == stream_pb2.METHOD_LOOKUP and not self._catalog.is_root:
            context.model = self._catalog.label_for(None)
            try:
                self._backlogs[context.model].check(context.seconds)
            except Overloaded as error:
                self.server.recorder.failed(context, error)
                raise

    def _run(
        self, request: Request, size: int, context: CallContext, place: Reservation, started: float
    ) -> Awaitable[Pooled]:
        admitted = self._fanout.admit(request)
        # A request is held by gRPC, as it came, and again as arrays.
        held = 3 * size + admitted.split_bytes + admitted.reply_bytes
        place.take(
            self.server.admission, held, context.model if self._catalog.are_several else None
        )
        context.enter("queue")
        context.batch = None  # It may have been in one before, as a padded request.
        self._metrics.decoded(context.stage_started - started)
        return self._batcher.lookup(admitted, context)

    async def _run_padded(
        self, request: Request, size: int, context: CallContext, place: Reservation, started: float
    ) -> Pooled | None:
        context.allocate_answer = None  # The padded answer is not the one to send.
        answer = await self._fanout.padding_for(request).lookup(
            request, lambda padded: self._run(padded, size, context, place, started)
        )
        if answer is None:
            place.give_back()
            return None
        self._metrics.count_padded(context.model, answer[1])
        return answer[0]

    def _dense_before_any_model(self, request: Request) -> Pooled:
        self.limits.check_sizes(request.batch_size, 0, 0)
        for number in request.options.version, request.options.base:
            if number is not None:
                raise NotFound(f"version {number} is not held; no version is yet")
        dtype = np.float16 if request.options.dtype == "fp16" else np.float32
        return Pooled([], [], np.empty((request.batch_size, 0), dtype), 0, [], {})

    async def _handle(self, call: Incoming) -> ReplyBody:
        if call.method == stream_pb2.METHOD_LOOKUP:
            return await self._answer_lookup(call)
        if call.method == stream_pb2.METHOD_GET_MODEL:
            options = _options_of(parse(embeddings_pb2.GetModelRequest, call.request))
            return ReplyBody(encode_model(await self.model(options)).SerializeToString())
        if call.method == stream_pb2.METHOD_GET_CLUSTER:
            wanted = parse(embeddings_pb2.GetClusterRequest, call.request)
            return ReplyBody(self.describe(wanted).SerializeToString())
        if call.method == stream_pb2.METHOD_CONTENTS:
            return ReplyBody(self._contents(parse(GetContentsRequest, call.request)))
        if call.method == stream_pb2.METHOD_ROWS:
            call.reservation.take(self.server.admission, len(call.request) + MAX_ROW_BYTES)
            response, data = await self._rows.rows(parse(RowsRequest, call.request), call.context)
            return ReplyBody(response, [data])
        raise InvalidRequest(f"a router has no method {call.method}")

    async def _answer_lookup(self, call: Incoming) -> ReplyBody:
        context, reply = call.context, LookupReply(call.call_id)
        context.request_ids = tuple(context.request_ids) or (new_request_id(),)
        context.allocate_answer = reply.allocate

        def decode() -> Request:
            reply.request = decode_request(call.request, self.limits)
            return reply.request

        return reply.encode(await self.lookup(decode, len(call.request), context, call.reservation))

    def _contents(self, wanted: GetContentsRequest) -> bytes:
        version = self._rows.find(_options_of(wanted)[:3])
        is_known = wanted.description_id and wanted.description_id == version.description_id
        return Contents(
            content_ids=version.content_ids,
            version=version.model.version,
            version_uid=version.model.version_uid,
            description_id=version.description_id,
            model=None if is_known else encode_model(version.model),
        ).SerializeToString()

    def _cluster_changed(self) -> None:
        if not self.server.is_ready.is_set() and self._catalog.is_ready():
            self.server.is_ready.set()


def _options_of(wanted: embeddings_pb2.GetModelRequest | GetContentsRequest) -> Options:
    version = wanted.version if wanted.HasField("version") else None
    return make_options(wanted.model, version, wanted.base if wanted.HasField("base") else None)
