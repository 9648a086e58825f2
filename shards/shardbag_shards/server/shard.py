"""The shard server: says which versions it holds, and pools the bags that it is sent.

One lookup goes through `Shard._pool`. `_check_and_reserve` finds the version that the call names,
checks the bags and reserves memory. `Workers` runs the kernel, and `_answer` replies.
"""

import secrets
import time
from collections.abc import Coroutine
from typing import Any

from shardbag.base.errors import Error, InvalidRequest, Unavailable
from shardbag.messages.models import encode_model
from shardbag.messages.pools import decode_bags
from shardbag.messages.rows import check_ranges
from shardbag.process.server import Server
from shardbag.process.settings import Settings
from shardbag.request.request import check_limit
from shardbag.store.directory import ModelDirectory
from shardbag.transport.channels import MAX_MESSAGE_BYTES, SHARD_STREAM
from shardbag.transport.frames import parse
from shardbag.transport.outbox import ReplyBody, pays_in_place, reply_in_place
from shardbag.transport.responder import Incoming
from shardbag.v1 import copies_pb2, model_pb2, shards_pb2, stream_pb2
from shardbag_shards.kernels.interface import DeviceFault
from shardbag_shards.kernels.open import check_installed
from shardbag_shards.server.keys import FoundKeys, find_keys
from shardbag_shards.server.metrics import ShardMetrics
from shardbag_shards.server.report import describe_versions
from shardbag_shards.server.stored_rows import read_ranges
from shardbag_shards.server.validation import CheckedJob, check_bags
from shardbag_shards.server.workers import Workers
from shardbag_shards.versions.loaded_version import Hardware, LoadedVersion, Planning
from shardbag_shards.versions.loader import Loader
from shardbag_shards.versions.locator import MAX_PIECES_PER_CALL
from shardbag_shards.versions.manager import RetentionSettings, VersionManager


class Shard:
    """One shard process. It answers a call from exactly the version that the call names.

    It listens at once, so that probes get an answer, and turns ready when its rows are loaded.
    """

    def __init__(
        self,
        directory: ModelDirectory,
        slot: int,
        planning: Planning,
        hardware: Hardware,
        retention: RetentionSettings,
        settings: Settings,
        advertised_address: str = "",
    ) -> None:
        if not 0 <= slot < planning.num_shards:
            raise Error(
                f"--index is {slot}, but {planning.num_shards} shards "
                f"are numbered 0 to {planning.num_shards - 1}"
            )
        check_installed(hardware.device, hardware.kernel)
        self._slot = slot
        loader = Loader(directory, slot, planning, hardware)
        self._versions = VersionManager(directory, loader, retention, self._announce_change)
        self._identity = model_pb2.ShardStatus(
            instance=secrets.token_hex(8),
            model_id=loader.model.id,
            model_name=loader.model.name,
            slot=slot,
            num_shards=planning.num_shards,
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
            why_unready=self._versions.why_unready,
        )
        self._metrics = ShardMetrics(self.server.registry, slot, self._versions)
        self._workers = Workers(hardware.threads, self._metrics.kernel.observe)

    async def run(self) -> None:
        self.server.spawn(self._versions.watch_directory())
        self.server.spawn(self._versions.load_and_drop(self.server.is_ready))
        await self.server.run()

    def _announce_change(self) -> None:
        """Has every caller ask for our status now, without waiting for its next poll."""
        self.server.rpc.announce_change()

    def _handle(self, call: Incoming) -> ReplyBody | Coroutine[Any, Any, ReplyBody]:
        if call.method == stream_pb2.METHOD_POOL:
            return self._pool(call)
        if call.method == stream_pb2.METHOD_STATUS:
            self._versions.record_leases(parse(shards_pb2.StatusRequest, call.request))
            return ReplyBody(self._status().SerializeToString())
        if call.method == stream_pb2.METHOD_DESCRIBE:
            wanted = parse(shards_pb2.DescribeRequest, call.request)
            model = self._find_version(wanted.version_uid, wanted.plan_id, self._slot).model
            return ReplyBody(encode_model(model).SerializeToString())
        if call.method == stream_pb2.METHOD_CONTENTS:
            wanted = parse(shards_pb2.DescribeRequest, call.request)
            ids = self._find_version(wanted.version_uid, wanted.plan_id, self._slot).content_ids
            return ReplyBody(copies_pb2.Contents(content_ids=ids).SerializeToString())
        if call.method == stream_pb2.METHOD_ROWS:
            return self._rows(call)
        raise InvalidRequest(f"a shard has no method {call.method}")

    def _pool(self, call: Incoming) -> ReplyBody | Coroutine[Any, Any, ReplyBody]:
        """A small call is answered at once. For a large one, this returns a coroutine."""
        context = call.context
        try:
            loaded, work = self._check_and_reserve(call)
            if not self._workers.is_small(loaded, work, len(context.request_ids)):
                return self._pool_on_threads(call, loaded, work)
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
        self, call: Incoming, loaded: LoadedVersion, work: list[CheckedJob]
    ) -> ReplyBody:
        try:
            found = FoundKeys(work)
            if any(item.job.bags.is_raw for item in work):
                found = await self._workers.run(find_keys, loaded.locator, work)
            blocks = await self._workers.pool(loaded, found.work, call.context.deadline)
        except BaseException as error:
            self._failed(call, error)
            raise
        return self._answer(call, found, ReplyBody(found.response, blocks))

    async def _rows(self, call: Incoming) -> ReplyBody:
        request = parse(copies_pb2.RowsRequest, call.request)
        loaded = self._find_version(request.version_uid, request.plan_id, request.slot)
        call.reservation.take(self.server.admission, check_ranges(request, loaded.model))
        return await self._workers.run(read_ranges, loaded, request)

    def _check_and_reserve(self, call: Incoming) -> tuple[LoadedVersion, list[CheckedJob]]:
        """The call's version and its checked work. Referring to the version keeps its rows."""
        admission = self.server.admission
        admission.check(len(call.request))
        request = parse(shards_pb2.PoolRequest, call.request)
        loaded = self._find_version(request.version_uid, request.plan_id, request.slot)
        if not 0 < len(request.bags) <= MAX_PIECES_PER_CALL:
            raise InvalidRequest(f"a request has 1 to {MAX_PIECES_PER_CALL} sets of bags")
        work = [check_bags(decode_bags(bags), loaded.locator) for bags in request.bags]
        size = len(call.request) + sum([item.result_bytes for item in work])
        check_limit(size, admission.max_bytes, f"bytes on shard {self._slot}", "--max-queued-bytes")
        call.reservation.take(admission, size)
        self._metrics.validation.observe(time.monotonic() - call.context.started)
        return loaded, work

    def _answer(self, call: Incoming, found: FoundKeys, reply: ReplyBody) -> ReplyBody:
        work = found.work
        self._metrics.unknown_keys += found.not_found
        self._metrics.samples.observe(work[0].job.bags.batch_size)
        self._metrics.ids += sum([len(item.job.bags.ids) for item in work])
        self.server.recorder.succeeded(call.context)
        return reply

    def _failed(self, call: Incoming, error: BaseException) -> None:
        self.server.recorder.failed(call.context, error)
        if isinstance(error, DeviceFault):
            self.server.stop(error)
            raise Unavailable(f"shard {self._slot} is restarting: {error}") from None

    def _find_version(self, version_uid: str, plan_id: str, slot: int) -> LoadedVersion:
        """Unavailable, not invalid: the caller may be out of date, or find it on a replica."""
        loaded = self._versions.by_uid.get(version_uid)
        if loaded is None or loaded.model.plan.id != plan_id or slot != self._slot:
            raise Unavailable(
                f"this process does not hold shard {slot} of plan {plan_id[:64]!r} "
                f"of version {version_uid[:64]!r}"
            )
        return loaded

    def _status(self) -> model_pb2.ShardStatus:
        status = model_pb2.ShardStatus()
        status.CopyFrom(self._identity)
        describe_versions(self._versions, status)
        return status


def _reply_for_stored_rows(call: Incoming, found: FoundKeys) -> ReplyBody | None:
    """The message to gather them into, if that saves copying them there."""
    work = found.work
    # The size of a sparse block is not known yet.
    if any(item.job.bags.stored for item in work) and not any(i.job.bags.sparse for i in work):
        size = sum([item.result_bytes for item in work])
        if pays_in_place(call.call_id, size):
            return reply_in_place(call.call_id, found.response, size)
    return None
