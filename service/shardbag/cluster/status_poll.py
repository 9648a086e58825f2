"""Asking one shard process what it holds."""

import asyncio
import time
from collections.abc import Mapping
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


class PolledStatus(NamedTuple):
    """A shard process's answer to one poll, with the versions that it has ready."""

    status: ShardStatus
    asked_at: float
    leased: frozenset[str]
    """The uids that the poll leased. Those of them that are ready will stay."""
    ready: dict[Key, ServedVersion]
    refusal: Error | None
    """Why a version that it holds cannot be used."""


async def poll_status(
    connection: Connection, request: shards_pb2.StatusRequest, known: Mapping[Key, ServedVersion]
) -> PolledStatus:
    asked_at = time.monotonic()
    reply = await _call(connection, stream_pb2.METHOD_STATUS, request.SerializeToString())
    status, refusal = parse(ShardStatus, reply), None
    ready: dict[Key, ServedVersion] = {}
    for held in status.versions:
        if held.state != VERSION_STATE_READY:
            continue
        key = held.version_uid, held.plan_id
        try:
            ready[key] = known.get(key) or await _served_version(
                connection, held, {**known, **ready}
            )
        except Unavailable:
            pass  # It has just let go of that version.
        except Error as error:
            refusal = error
    if connection.serves_rows and (new := [v for v in ready.values() if not v.content_ids]):
        await asyncio.gather(*(_learn_contents(connection, version) for version in new))
    leased = frozenset(lease.version_uid for lease in request.leases)
    return PolledStatus(status, asked_at, leased, ready, refusal)


async def _served_version(
    connection: Connection, held: HeldVersion, known: Mapping[Key, ServedVersion]
) -> ServedVersion:
    """Most versions are described by an earlier one, which saves a call and a check of the plan."""
    alike = [version for version in known.values() if version.description_id == held.description_id]
    if alike and held.description_id:
        model = replace(alike[0].model, version=held.version, version_uid=held.version_uid)
    else:
        model = await _describe(connection, held)
    version = ServedVersion(model, alike or known.values())
    version.description_id = held.description_id
    return version


async def _describe(connection: Connection, held: HeldVersion) -> Model:
    request = shards_pb2.DescribeRequest(version_uid=held.version_uid, plan_id=held.plan_id)
    response = await _call(connection, stream_pb2.METHOD_DESCRIBE, request.SerializeToString())
    return decode_model(parse(model_pb2.Model, response))


async def _learn_contents(connection: Connection, version: ServedVersion) -> None:
    request = shards_pb2.DescribeRequest(version_uid=version.key[0], plan_id=version.key[1])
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
    failures = [f"version {v.version}: {v.problem}" for v in status.versions if v.problem]
    return failures[-1] if failures else status.problem and f"new versions: {status.problem}"
