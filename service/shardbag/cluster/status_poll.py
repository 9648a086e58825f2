"""Asking one shard process what it holds."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from shardbag.base.context import CallContext
from shardbag.base.errors import Error, Unavailable
from shardbag.cluster.served_version import Key, ServedVersion
from shardbag.messages.models import decode_model
from shardbag.model.model import Model
from shardbag.transport.connection import Connection, ConnectionLost, Outgoing, Received
from shardbag.transport.frames import parse
from shardbag.v1 import copies_pb2, model_pb2, shards_pb2, stream_pb2
from shardbag.v1.model_pb2 import VERSION_STATE_READY, HeldVersion, ShardStatus

_CONTROL_SECONDS = 10.0
# Stands for the name of the one model of a shard that serves no root.
SINGLE = ""


class PolledStatus(NamedTuple):
    """What a shard process said of one model in one poll, with the versions that it has ready."""

    status: ShardStatus
    leased: frozenset[str]
    """The uids that the poll leased. Those of them that are ready will stay."""
    ready: dict[Key, ServedVersion]
    refusal: Error | None
    """Why a version that it holds cannot be used."""


class PolledShard(NamedTuple):
    """A shard process's answer to one poll."""

    status: ShardStatus
    request: shards_pb2.StatusRequest
    asked_at: float
    models: dict[str, PolledStatus]
    reply: bytes
    """As it came. Empty if some version could not be learned, so that the next poll tries again."""

    def would_list(self, name: str) -> bool:
        """Whether a root's model that it does not list is not there."""
        was_asked = not self.request.is_filtered or name in self.request.only_models
        return was_asked and self.status.root.has_looked


async def poll_shard(
    connection: Connection,
    request: shards_pb2.StatusRequest,
    known: Callable[[str], Mapping[Key, ServedVersion]],
    last: PolledShard | None = None,
) -> PolledShard:
    """`known` gives a model's versions that need not be described again."""
    asked_at = time.monotonic()
    reply = await _call(connection, stream_pb2.METHOD_STATUS, request.SerializeToString())
    if last is not None and (last.reply, last.request) == (reply, request):
        return last._replace(asked_at=asked_at)
    status, models = parse(ShardStatus, reply), {}
    if not status.HasField("root"):
        models[SINGLE] = await _read_model(connection, status, request.leases, known(SINGLE))
    leases = {each.name: each.leases for each in request.models}
    for own in status.models:
        own.instance, own.slot, own.num_shards = status.instance, status.slot, status.num_shards
        own.advertised_address, name = status.advertised_address, own.model_name
        models[name] = await _read_model(connection, own, leases.get(name, ()), known(name))
    is_learned = all(_is_learned(each, connection.serves_rows) for each in models.values())
    return PolledShard(status, request, asked_at, models, reply if is_learned else b"")


def _is_learned(polled: PolledStatus, has_contents: bool) -> bool:
    held = sum(each.state == VERSION_STATE_READY for each in polled.status.versions)
    return held == sum(bool(each.content_ids or not has_contents) for each in polled.ready.values())


async def _read_model(
    connection: Connection,
    status: ShardStatus,
    leases: Iterable[shards_pb2.Lease],
    known: Mapping[Key, ServedVersion],
) -> PolledStatus:
    refusal = None
    ready: dict[Key, ServedVersion] = {}
    for held in status.versions:
        if held.state != VERSION_STATE_READY:
            continue
        key = held.version_uid, held.plan_id
        try:
            ready[key] = known.get(key) or await _served_version(
                connection, status.model_name, held, {**known, **ready}
            )
            if held.line_uid:
                ready[key].line_uid, ready[key].is_behind = held.line_uid, held.is_behind
        except Unavailable:
            pass  # It has just let go of that version.
        except Error as error:
            refusal = error
    if connection.serves_rows and (new := [v for v in ready.values() if not v.content_ids]):
        await asyncio.gather(*(_learn_contents(connection, version) for version in new))
    return PolledStatus(status, frozenset(lease.version_uid for lease in leases), ready, refusal)


async def _served_version(
    connection: Connection, name: str, held: HeldVersion, known: Mapping[Key, ServedVersion]
) -> ServedVersion:
    """Most versions are described by an earlier one, which saves a call and a check of the plan."""
    alike = [version for version in known.values() if version.description_id == held.description_id]
    if alike and held.description_id:
        model = replace(alike[0].model, version=held.version, version_uid=held.version_uid)
    else:
        model = await _describe(connection, name, held)
    version = ServedVersion(model, alike or known.values())
    version.description_id = held.description_id
    return version


async def _describe(connection: Connection, name: str, held: HeldVersion) -> Model:
    request = shards_pb2.DescribeRequest(
        model=name, version_uid=held.version_uid, plan_id=held.plan_id
    )
    response = await _call(connection, stream_pb2.METHOD_DESCRIBE, request.SerializeToString())
    return decode_model(parse(model_pb2.Model, response))


async def _learn_contents(connection: Connection, version: ServedVersion) -> None:
    name, (uid, plan_id) = version.model.name, version.key
    request = shards_pb2.DescribeRequest(model=name, version_uid=uid, plan_id=plan_id)
    with suppress(Error):  # Lookups work without, and the next poll asks again.
        reply = await _call(connection, stream_pb2.METHOD_CONTENTS, request.SerializeToString())
        version.content_ids = parse(copies_pb2.Contents, reply).content_ids


class _Reply(asyncio.Future[bytes]):
    def answered(self, connection: Connection, received: Received) -> None:
        if not self.done():
            self.set_result(received.response)

    def failed(self, connection: Connection, error: Error) -> None:
        if not self.done():
            self.set_exception(type(error)(*error.args))

    def stalled(self) -> None: ...


async def _call(connection: Connection, method: stream_pb2.Method, request: bytes) -> bytes:
    if connection.ended is not None:
        raise ConnectionLost("no connection is open")
    reply = _Reply()
    call_id = connection.send(Outgoing(method, request, CallContext(_CONTROL_SECONDS)), reply)
    try:
        return await reply
    finally:
        connection.cancel(call_id)


async def give_up_leases(connection: Connection, caller: str) -> None:
    request = shards_pb2.StatusRequest(caller=caller).SerializeToString()
    await _call(connection, stream_pb2.METHOD_STATUS, request)


def failure_of(status: ShardStatus) -> str:
    if status.model_problem:
        return f"model {status.model_name!r}: {status.model_problem}"
    failures = [f"version {v.version}: {v.problem}" for v in status.versions if v.problem]
    return failures[-1] if failures else status.problem and f"new versions: {status.problem}"
