"""The plain grpc.aio unary service that `single` and `rpc` share, and its client.

Both ends take the gRPC options of shardbag's servers, so tuning those helps the peers as well.
"""

import argparse
import contextlib
import gc
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

import grpc
import numpy as np
from google.protobuf import descriptor_pb2, message_factory
from numpy.typing import NDArray

from benchmarks.model import Answer, Model
from benchmarks.processes import HOST, Server
from benchmarks.system import TIMEOUT, Lookup
from shardbag.loadgen.workload import Arrays
from shardbag.process.settings import Settings
from shardbag.transport.channels import BULK_TRANSFER, MAX_MESSAGE_BYTES, server_options


def _message(name: str, *fields: str) -> Any:
    """The class that protoc would generate for a message of bytes fields."""
    file = descriptor_pb2.FileDescriptorProto(name=name, package="peer", syntax="proto3")
    message = file.message_type.add(name=name)
    for number, field in enumerate(fields, 1):
        message.field.add(name=field, number=number, type="TYPE_BYTES", label="LABEL_OPTIONAL")
    return message_factory.GetMessages([file])[f"peer.{name}"]


# The order of the keys is agreed beforehand, so they are neither sent nor checked.
Request = _message("Request", "values", "lengths")
Reply = _message("Reply", "values")

Pool = Callable[[NDArray[np.int32], NDArray[np.int32]], Awaitable[NDArray[Any]]]


def arguments() -> argparse.Namespace:
    flags = argparse.ArgumentParser()
    flags.add_argument("model", type=Path)
    flags.add_argument("--port", type=int, required=True)
    return flags.parse_args()


async def listen(port: int, handler: "grpc.RpcMethodHandler[Any, Any]") -> None:
    server = grpc.aio.server(options=server_options(MAX_MESSAGE_BYTES, Settings.max_connections))
    service = grpc.method_handlers_generic_handler("peer.Embeddings", {"Lookup": handler})
    server.add_generic_rpc_handlers([service])
    server.add_insecure_port(f"{HOST}:{port}")
    gc.freeze()
    await server.start()
    await server.wait_for_termination()


async def serve(port: int, pool: Pool) -> None:
    async def lookup(request: Any, _context: object) -> Any:
        values = np.frombuffer(request.values, np.int32)
        lengths = np.frombuffer(request.lengths, np.int32)
        return Reply(values=(await pool(values, lengths)).tobytes())

    codec = (Request.FromString, Reply.SerializeToString)
    await listen(port, grpc.unary_unary_rpc_method_handler(lookup, *codec))


def channel_to(server: Server) -> grpc.aio.Channel:
    options = [
        *BULK_TRANSFER,
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
        ("grpc.enable_retries", 0),  # With retries on, gRPC keeps what it has sent.
        ("grpc.enable_http_proxy", 0),
    ]
    return grpc.aio.insecure_channel(f"ipv4:{server.address}", options)


@contextlib.asynccontextmanager
async def connect(server: Server, model: Model) -> AsyncIterator[Lookup]:
    first = model.schema.tables[0]
    dtype = np.float16 if (first.pooling, first.dtype) == ("none", "fp16") else np.float32
    async with channel_to(server) as channel:
        call = channel.unary_unary(
            "/peer.Embeddings/Lookup", Request.SerializeToString, Reply.FromString
        )

        async def lookup(request: Arrays) -> Answer:
            values = request.values.astype(np.int32)  # As shardbag does: half the bytes.
            message = Request(values=values.tobytes(), lengths=request.lengths.tobytes())
            reply = await call(message, timeout=TIMEOUT)
            return model.as_answer(request, np.frombuffer(reply.values, dtype))

        yield lookup
