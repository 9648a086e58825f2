"""No service at all: the bare FBGEMM call in the caller, and one round trip of the same bytes.

It is the floor for a system that sends a message for each request. Batching can go below it.
"""

import contextlib
import functools
from collections.abc import AsyncIterator
from typing import Any

import grpc
import numpy as np
import uvloop
from numpy.typing import NDArray

from benchmarks.model import Model
from benchmarks.peers import front
from benchmarks.processes import Server
from benchmarks.system import Lookup
from shardbag.loadgen.workload import Arrays


@contextlib.asynccontextmanager
async def connect(server: Server, model: Model) -> AsyncIterator[Lookup]:
    # Imported here, so that the echo server starts without them.
    import torch

    from shardbag_shards.kernels.fbgemm import FbgemmKernel
    from shardbag_shards.kernels.interface import StoredPiece

    torch.set_num_threads(1)
    pieces = [
        StoredPiece(t.name, model.offsets[t.name], t.num_embeddings, t.embedding_dim, t.dtype)
        for t in model.schema.tables
    ]
    pool = FbgemmKernel(torch.from_numpy(model.data), pieces).prepare(tuple(range(len(pieces))))
    # A stream takes one writer at a time, so each concurrent caller borrows its own.
    idle: list[Any] = []

    async with front.channel_to(server) as channel:
        open_stream: Any = channel.stream_stream("/peer.Embeddings/Lookup")

        async def lookup(request: Arrays) -> NDArray[np.float32]:
            values = request.values.astype(np.int32)
            offsets = np.zeros(len(request.lengths) + 1, np.int32)
            np.cumsum(request.lengths, out=offsets[1:])
            sums = pool(torch.from_numpy(values), torch.from_numpy(offsets), None, False)
            stream = idle.pop() if idle else open_stream()
            reply_size = sums.nbytes.to_bytes(4, "little")
            await stream.write(b"".join([reply_size, values.data, request.lengths.data]))
            await stream.read()
            idle.append(stream)
            return sums.numpy()

        yield lookup


@functools.cache
def _filler(size: int) -> bytes:
    return b"\x01" * size


async def _echo(_requests: object, context: Any) -> None:
    while (request := await context.read()) is not grpc.aio.EOF:
        await context.write(_filler(int.from_bytes(request[:4], "little")))


if __name__ == "__main__":
    uvloop.run(front.listen(front.arguments().port, grpc.stream_stream_rpc_method_handler(_echo)))
