"""Callers that never hold back. Each encodes a batch only once, so that it can outpace a router."""

import asyncio
import json
from functools import cache
from typing import Self

import grpc
import numpy as np

from benchmarks.peers.front import channel_to
from benchmarks.processes import HOST, Server
from shardbag import DeadlineExceeded, Error, JaggedBatch, Overloaded, Pooled
from shardbag.v1.embeddings_pb2 import ID_TYPE_INT32, LookupRequest, LookupResponse

_GRPC_ERRORS = {
    grpc.StatusCode.RESOURCE_EXHAUSTED: Overloaded,
    grpc.StatusCode.DEADLINE_EXCEEDED: DeadlineExceeded,
}


class GrpcCaller:
    """Unary calls through grpcio, with a deadline."""

    def __init__(self, server: Server, timeout: float) -> None:
        self._channel, self._timeout = channel_to(server), timeout
        self._call = self._channel.unary_unary("/shardbag.v1.Embeddings/Lookup")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._channel.close()

    async def lookup(self, batch: JaggedBatch, version: None = None) -> Pooled:
        try:
            reply = LookupResponse.FromString(
                await self._call(_proto(batch), timeout=self._timeout)
            )
        except grpc.aio.AioRpcError as error:
            raise _GRPC_ERRORS.get(error.code(), Error)(error.details()) from None
        values = np.frombuffer(reply.values, "<f4").reshape(reply.batch_size, -1)
        return Pooled(reply.keys[:], reply.dims[:], values, reply.version, [], {})


class HttpCaller:
    """A connection for each call. It tells the router no deadline, and just hangs up."""

    def __init__(self, server: Server, timeout: float) -> None:
        self._port, self._timeout = server.http_port, timeout

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        pass

    async def lookup(self, batch: JaggedBatch, version: None = None) -> Pooled:
        try:
            reply = await asyncio.wait_for(self._post(_json(batch)), self._timeout)
        except TimeoutError:
            raise DeadlineExceeded("no answer came in time") from None
        except OSError as error:
            raise Error(str(error)) from None
        head, _, body = reply.partition(b"\r\n\r\n")
        if (status := head.split()[1:2]) != [b"200"]:
            raise (Overloaded if status == [b"429"] else Error)(body.decode())
        answer = json.loads(body)
        values = np.array(answer["values"], np.float32)
        return Pooled(answer["keys"], answer["dims"], values, answer["version"], [], {})

    async def _post(self, body: bytes) -> bytes:
        reader, writer = await asyncio.open_connection(HOST, self._port)
        try:
            # HTTP/1.0, so that the reply comes whole and not in chunks.
            writer.write(
                b"POST /v1/lookup HTTP/1.0\r\nContent-Length: %d\r\n\r\n" % len(body) + body
            )
            return await reader.read()
        finally:
            writer.close()


@cache
def _proto(batch: JaggedBatch) -> bytes:
    arrays = {"lengths": batch.lengths.tobytes(), "values": batch.values.tobytes()}
    features = [{"keys": batch.keys, "id_type": ID_TYPE_INT32, **arrays}]
    return LookupRequest(batch_size=batch.batch_size, features=features).SerializeToString()


@cache
def _json(batch: JaggedBatch) -> bytes:
    bags = iter(np.split(batch.values, batch.lengths.cumsum()[:-1]))
    features = {key: [next(bags).tolist() for _ in range(batch.batch_size)] for key in batch.keys}
    return json.dumps({"features": features}).encode()
