"""The caller's CPU for one call, on grpcio's client and on our own, against the same router.

A call is a lookup that is already encoded, and whose reply is not decoded. So these are the costs
of the transports alone, and a client's ratio for a whole lookup is nearer to 1.
"""

import argparse
import asyncio
import contextlib
import statistics
import time
from collections.abc import AsyncIterator
from typing import NamedTuple, get_args

from benchmarks import harness
from benchmarks.harness import Row, say
from benchmarks.model import CACHE, Model
from benchmarks.processes import BenchmarkError, Server
from benchmarks.system import TIMEOUT, serve
from shardbag.base.context import CallContext
from shardbag.fanout.hedged_call import RetryBudget, call_any
from shardbag.loadgen.shapes import Shape
from shardbag.transport.channels import ROUTER_STREAM
from shardbag.transport.connection import Outgoing, Received
from shardbag.transport.peers import Peers, targets_of
from shardbag.transport.security import Security
from shardbag.transport.streams.interface import Transport
from shardbag.v1.embeddings_pb2 import ID_TYPE_INT64, LookupRequest
from shardbag.v1.stream_pb2 import METHOD_LOOKUP

# One small table and one id a bag, so that the server's share of the machine is small.
SHAPE = Shape((1000,), (1,), 128)
# Batch size and callers. A sample's reply has 512 bytes.
LOADS = [(1, 1), (1, 16), (2048, 1), (2048, 4)]


class Turn(NamedTuple):
    """What one transport did in one round."""

    cpu_us: float
    """For one call, over all the caller's threads."""
    calls_per_second: float


@contextlib.asynccontextmanager
async def connect(server: Server, transport: Transport) -> AsyncIterator[Peers]:
    peers = Peers(ROUTER_STREAM, Security(), transport=transport)
    peers.set_targets(targets_of([server.address], Security()))
    try:
        await peers.wait_for_any()
        yield peers
    finally:
        await peers.close()


def encode(model: Model, batch_size: int) -> bytes:
    keys, ids, lengths, _ = model.requests(batch_size)[0]
    request = LookupRequest(batch_size=batch_size)
    request.features.add(
        keys=keys,
        values=ids.astype("<i8").tobytes(),
        lengths=lengths.astype("<i4").tobytes(),
        id_type=ID_TYPE_INT64,
    )
    return request.SerializeToString()


async def call(peers: Peers, request: bytes, budget: RetryBudget) -> Received:
    outgoing = Outgoing(METHOD_LOOKUP, request, CallContext(TIMEOUT))
    return await call_any(peers.usable, outgoing, budget)


async def take_turn(peers: Peers, request: bytes, callers: int, seconds: float) -> Turn:
    budget, started, cpu_before = RetryBudget(), time.monotonic(), time.process_time()

    async def keep_calling() -> int:
        calls = 0
        while not calls or time.monotonic() < started + seconds:
            await call(peers, request, budget)
            calls += 1
        return calls

    calls = sum(await asyncio.gather(*(keep_calling() for _ in range(callers))))
    cpu = time.process_time() - cpu_before
    return Turn(1e6 * cpu / calls, calls / (time.monotonic() - started))


async def compare(
    both: dict[Transport, Peers], request: bytes, callers: int, options: argparse.Namespace
) -> Row:
    one, other = [(await call(peers, request, RetryBudget())).data for peers in both.values()]
    if not one or one != other:
        raise BenchmarkError("the two transports gave different answers")
    turns: dict[Transport, list[Turn]] = {transport: [] for transport in both}
    for _ in range(options.rounds):
        for transport, peers in both.items():
            await take_turn(peers, request, callers, options.seconds / 10)  # Warm up.
            turns[transport].append(await take_turn(peers, request, callers, options.seconds))
    # Ratios are taken within a round, where the machine's drift mostly cancels.
    pairs = list(zip(turns["grpcio"], turns["builtin"], strict=True))
    ratios = [theirs.cpu_us / ours.cpu_us for theirs, ours in pairs]
    return {
        "reply bytes": len(one),
        "callers": callers,
        **{f"{name} CPU µs": statistics.median(t.cpu_us for t in turns[name]) for name in both},
        "CPU, grpcio / builtin": statistics.median(ratios),
        "lowest": min(ratios),
        "highest": max(ratios),
        "calls/s, grpcio / builtin": statistics.median(
            theirs.calls_per_second / ours.calls_per_second for theirs, ours in pairs
        ),
    }


async def measure(options: argparse.Namespace) -> None:
    model = Model.of(SHAPE.capped(options.max_rows), CACHE / "transports")
    rows = []
    async with contextlib.AsyncExitStack() as stack:
        server = stack.enter_context(serve(model, 1))
        server.wait_until_ready()
        both = {t: await stack.enter_async_context(connect(server, t)) for t in get_args(Transport)}
        for batch_size, callers in LOADS:
            say(f"Measuring: batch {batch_size}, {callers} at once")
            rows.append(await compare(both, encode(model, batch_size), callers, options))
    harness.publish("transports", options.out, {"The caller's cost of one call": rows})


def main() -> None:
    options = harness.parser(__doc__).parse_args()
    harness.run(lambda: measure(options))


if __name__ == "__main__":
    main()
