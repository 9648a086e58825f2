"""The shard server: says which versions it holds, and pools the bags that it is sent.

One lookup goes through `Shard._pool`. `_check_and_reserve` finds the version that the call names,
checks the bags and reserves memory. `Workers` runs the kernel, and `_answer` replies.
"""

import logging
import os
import secrets
import threading
import time
from collections.abc import Coroutine
from contextlib import nullcontext
from typing import Any

from shardbag.base.errors import InvalidRequest, Unavailable
from shardbag.messages.models import encode_model
from shardbag.messages.pools import decode_pool_request
from shardbag.messages.rows import check_ranges
from shardbag.process.server import Server
from shardbag.process.settings import Settings
from shardbag.request.request import check_limit
from shardbag.transport.channels import MAX_MESSAGE_BYTES, SHARD_STREAM
from shardbag.transport.frames import parse
from shardbag.transport.outbox import ReplyBody, pays_in_place, reply_in_place
from shardbag.transport.responder import Incoming
from shardbag.v1 import copies_pb2, model_pb2, shards_pb2, stream_pb2
from shardbag_shards.kernels.gpu.watchdog import WATCHDOG
from shardbag_shards.kernels.interface import DeviceFault
from shardbag_shards.models.held_model import HeldModel
from shardbag_shards.models.interface import Models
from shardbag_shards.server.keys import FoundKeys, find_keys
from shardbag_shards.server.metrics import ShardMetrics
from shardbag_shards.server.stored_rows import read_ranges
from shardbag_shards.server.validation import CheckedJob, check_bags
from shardbag_shards.server.workers import Workers
from shardbag_shards.versions.loaded_version import LoadedVersion
from shardbag_shards.versions.locator import MAX_PIECES_PER_CALL

log = logging.getLogger(__name__)

# After a fault of the GPU, calls that do not need it get this long to end.
_EXIT_SECONDS = 10.0

_NamesVersion = shards_pb2.PoolRequest | shards_pb2.DescribeRequest | copies_pb2.RowsRequest


class Shard:
    """One shard process. It answers a call from exactly the version that the call names.

    It listens at once, so that probes get an answer, and turns ready when its rows are loaded.
    """

    def __init__(
        self,
        models: Models,
        slot: int,
        num_shards: int,
        threads: int | None,
        settings: Settings,
        advertised_address: str = "",
    ) -> None:
        self._models, self._slot = models, slot
        self._identity = model_pb2.ShardStatus(
            instance=secrets.token_hex(8),
            slot=slot,
            num_shards=num_shards,
            advertised_address=advertised_address,
        )
        self.server = Server(
            f"shard {slot}",
            settings,
            metric_prefix="shardbag_shard",
            stream_path=SHARD_STREAM,
            unary={},
            handler=self._handle,
            max_request_bytes=min(settings.max_queued_bytes, MAX_MESSAGE_BYTES // 2),
            why_unready=models.why_unready,
            model_names=lambda: [model.name for model in models.all],
        )
        self._metrics = ShardMetrics(self.server.registry, slot, num_shards, models)
        self._workers = Workers(threads, self._metrics.kernel.observe)
        self._has_gpu_failed = False

    async def run(self) -> None:
        # After a change, every caller asks for our status at once, and not at its next poll.
        server = self.server
        server.spawn(self._models.run(server.rpc.announce_change, server.is_ready.set))
        server.spawn(self._watch_gpu())
        await server.run()

    async def _watch_gpu(self) -> None:
        self._stop_for(await WATCHDOG.wait_for_fault())

    def _stop_for(self, fault: DeviceFault) -> None:
        """Turn unready, and exit in time even if a thread waits for the GPU for ever."""
        if not self._has_gpu_failed:
            self._has_gpu_failed = True
            log.error("stopping: %s", fault)
            self.server.stop(fault)
            last_resort = threading.Timer(_EXIT_SECONDS, os._exit, [1])
            last_resort.daemon = True
            last_resort.start()

    def _handle(self, call: Incoming) -> ReplyBody | Coroutine[Any, Any, ReplyBody]:
        if call.method == stream_pb2.METHOD_POOL:
            return self._pool(call)
        if call.method == stream_pb2.METHOD_STATUS:
            status = model_pb2.ShardStatus()
            status.CopyFrom(self._identity)
            self._models.answer_status(parse(shards_pb2.StatusRequest, call.request), status)
            return ReplyBody(status.SerializeToString())
        if call.method == stream_pb2.METHOD_DESCRIBE:
            wanted = parse(shards_pb2.DescribeRequest, call.request)
            model = self._find_version(wanted, self._slot)[1].model
            return ReplyBody(encode_model(model).SerializeToString())
        if call.method == stream_pb2.METHOD_CONTENTS:
            wanted = parse(shards_pb2.DescribeRequest, call.request)
            ids = self._find_version(wanted, self._slot)[1].content_ids
            return ReplyBody(copies_pb2.Contents(content_ids=ids).SerializeToString())
        if call.method == stream_pb2.METHOD_ROWS:
            return self._rows(call)
        raise InvalidRequest(f"a shard has no method {call.method}")

    def _pool(self, call: Incoming) -> ReplyBody | Coroutine[Any, Any, ReplyBody]:
        """A small call is answered at once. For a large one, this returns a coroutine."""
        context = call.context
        context.model = self._models.only_name
        try:
            model, loaded, work = self._check_and_reserve(call)
            if not self._workers.is_small(loaded, work, len(context.request_ids)):
                return self._pool_on_threads(call, model, loaded, work)
            found = find_keys(loaded.locator, work)
            reply = _reply_for_stored_rows(call, found)
            blocks = self._workers.pool_now(
                loaded, found.work, context.deadline, reply and reply.data[0]
            )
        except Exception as error:
            self._failed(call, error)
            raise
        return self._answer(call, found, reply or ReplyBody(found.response, blocks))

    async def _pool_on_threads(
        self, call: Incoming, model: HeldModel, loaded: LoadedVersion, work: list[CheckedJob]
    ) -> ReplyBody:
        size = sum([item.work_bytes for item in work])
        try:
            async with model.window.holding(size) if self._sharer(model) else nullcontext():
                found = FoundKeys(work)
                if any(item.job.bags.is_raw for item in work):
                    found = await self._workers.run(find_keys, loaded.locator, work)
                reply = await self._workers.pool(loaded, found, call.context, call.call_id or 0)
        except BaseException as error:
            self._failed(call, error)
            raise
        return self._answer(call, found, reply)

    async def _rows(self, call: Incoming) -> ReplyBody:
        request = parse(copies_pb2.RowsRequest, call.request)
        model, loaded = self._find_version(request, request.slot)
        size = check_ranges(request, loaded.model)
        call.reservation.take(self.server.admission, size, self._sharer(model))
        return await self._workers.run(read_ranges, loaded, request)

    def _check_and_reserve(
        self, call: Incoming
    ) -> tuple[HeldModel, LoadedVersion, list[CheckedJob]]:
        """The call's version and its checked work. Referring to the version keeps its rows."""
        admission = self.server.admission
        admission.check(len(call.request))
        request, count, decode = decode_pool_request(call.request)
        model, loaded = self._find_version(request, request.slot)
        call.context.model = model.name
        if not 0 < count <= MAX_PIECES_PER_CALL:
            raise InvalidRequest(f"a request has 1 to {MAX_PIECES_PER_CALL} sets of bags")
        is_for_gpu = loaded.pooler.uses_gpu
        work = [check_bags(bags, loaded.locator, is_for_gpu) for bags in decode(is_for_gpu)]
        size = len(call.request) + sum([item.result_bytes for item in work])
        check_limit(size, admission.max_bytes, f"bytes on shard {self._slot}", "--max-queued-bytes")
        call.reservation.take(admission, size, self._sharer(model))
        seconds = call.context.stage_seconds["validate"] = time.monotonic() - call.context.started
        self._metrics.validation.observe(seconds)
        return model, loaded, work

    def _sharer(self, model: HeldModel) -> str | None:
        """Its name, if it shares the queues with other models."""
        return model.name if self._models.are_several else None

    def _answer(self, call: Incoming, found: FoundKeys, reply: ReplyBody) -> ReplyBody:
        work, stages = found.work, call.context.stage_seconds
        stages["kernel"] = time.monotonic() - call.context.started - sum(stages.values())
        self._metrics.unknown_keys += found.not_found
        self._metrics.samples.observe(work[0].job.bags.batch_size)
        self._metrics.ids += sum([len(item.job.bags.ids) for item in work])
        self.server.recorder.succeeded(call.context)
        return reply

    def _failed(self, call: Incoming, error: BaseException) -> None:
        self.server.recorder.failed(call.context, error)
        if isinstance(error, DeviceFault):
            self._stop_for(error)
            raise Unavailable(f"shard {self._slot} is restarting: {error}") from None

    def _find_version(self, named: _NamesVersion, slot: int) -> tuple[HeldModel, LoadedVersion]:
        """Unavailable, not invalid: the caller may be out of date, or find it on a replica."""
        model, uid, plan_id = self._models.find(named.model), named.version_uid, named.plan_id
        loaded = model and model.versions and model.versions.by_uid.get(uid)
        if not (model and loaded) or loaded.model.plan.id != plan_id or slot != self._slot:
            raise Unavailable(
                f"this process does not hold shard {slot} of plan {plan_id[:64]!r} "
                f"of version {uid[:64]!r}"
            )
        return model, loaded


def _reply_for_stored_rows(call: Incoming, found: FoundKeys) -> ReplyBody | None:
    """The message to gather them into, if that saves copying them there."""
    work = found.work
    # The size of a sparse block is not known yet.
    if any(item.job.bags.stored for item in work) and not any(i.job.bags.sparse for i in work):
        size = sum([item.result_bytes for item in work])
        if pays_in_place(call.call_id, size):
            return reply_in_place(call.call_id, found.response, size)
    return None
