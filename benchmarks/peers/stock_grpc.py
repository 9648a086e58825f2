"""A caller with only grpcio and the protos: one unary `Lookup` through the router for a request."""

import contextlib
from collections.abc import AsyncIterator

import numpy as np
from numpy.typing import NDArray

from benchmarks.peers import front
from benchmarks.processes import Server
from benchmarks.system import TIMEOUT, Lookup
from shardbag.loadgen.workload import Arrays
from shardbag.v1.embeddings_pb2 import ID_TYPE_INT32, LookupRequest, LookupResponse


@contextlib.asynccontextmanager
async def connect(server: Server) -> AsyncIterator[Lookup]:
    """For pooled tables. It has the channel options and the id type of the peers' caller."""
    async with front.channel_to(server) as channel:
        call = channel.unary_unary(
            "/shardbag.v1.Embeddings/Lookup",
            LookupRequest.SerializeToString,
            LookupResponse.FromString,
        )

        async def lookup(request: Arrays) -> NDArray[np.float32]:
            message = LookupRequest(batch_size=len(request.lengths) // len(request.keys))
            message.features.add(
                keys=request.keys,
                lengths=request.lengths.tobytes(),
                values=request.values.astype(np.int32).tobytes(),
                id_type=ID_TYPE_INT32,
            )
            reply = await call(message, timeout=TIMEOUT)
            return np.frombuffer(reply.values, np.float32).reshape(reply.batch_size, -1)

        yield lookup
