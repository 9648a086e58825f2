"""Seeded malformed messages get a clean error, at router and shard, and harm no neighbour."""

import random

import grpc
import numpy as np
import pytest

from shardbag.model.schema import Table
from shardbag.transport.channels import ROUTER_STREAM, SHARD_STREAM
from shardbag.v1.embeddings_pb2 import LookupRequest
from shardbag.v1.shards_pb2 import PoolRequest
from shardbag.v1.stream_pb2 import CallFrame
from tests.support.cluster import Cluster
from tests.support.faults import lookup_call, pool_call
from tests.support.models import Reference, counting_rows
from tests.support.raw import raw_stream, unary_lookup

ROWS = 10
COUNTING = Reference([Table("t", ROWS, 2, ("t",), "sum")], counting_rows)
INVALID_ARGUMENT, NOT_FOUND, UNAVAILABLE = 3, 5, 14


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(COUNTING.write(tmp_path_factory.mktemp("models") / "m"), 1) as running:
        yield running
        for process in (running.router, *running.shards):
            assert "Traceback" not in process.log()


class Hop:
    """Valid requests for a router or a shard, and the places where they can be spoilt."""

    def __init__(self, cluster, is_router):
        self.is_router = is_router
        self.address = cluster.address if is_router else cluster.shards[0].address
        self.path = ROUTER_STREAM if is_router else SHARD_STREAM
        self._call = lookup_call({"t": [[0]]}) if is_router else pool_call(cluster.router, [1], [0])
        self.ids_field, self.id_type = ("values", "<i8") if is_router else ("ids", "<i4")

    def message(self, bags):
        message = (LookupRequest if self.is_router else PoolRequest).FromString(
            self._call["request"]
        )
        part = self.part(message)
        if self.is_router:
            message.batch_size, part.id_type = len(bags), 0
        part.lengths = np.array([len(bag) for bag in bags], "<i4").tobytes()
        ids = np.array([each for bag in bags for each in bag], self.id_type)
        setattr(part, self.ids_field, ids.tobytes())
        return message

    def part(self, message):
        return (message.features if self.is_router else message.bags)[0]

    def call(self, request):
        data = request if isinstance(request, bytes) else request.SerializeToString()
        return self._call | {"request": data}


@pytest.fixture(params=["router", "shard"])
def hop(request, cluster):
    return Hop(cluster, request.param == "router")


def random_bags(rng):
    return [rng.choices(range(ROWS), k=rng.randint(1, 4)) for _ in range(rng.randint(2, 4))]


def sums(bags):
    return COUNTING.values({"t": bags}).astype("f").tobytes()


def spoil(hop, rng):
    """A well-formed protobuf message that is certainly not a valid request."""
    bags = random_bags(rng)
    if (kind := rng.randrange(9)) == 0:
        bags[-1][0] = rng.choice(
            [-1, ROWS, 2**31 - 1, -(2**31), 2**32 + 1 if hop.is_router else 11]
        )
    message = hop.message(bags)
    part = hop.part(message)
    lengths, ids = np.frombuffer(part.lengths, "<i4").copy(), getattr(part, hop.ids_field)
    if kind == 1:
        lengths[0] += rng.choice([-1, 1, 2**30])
    elif kind == 2:  # The sum is still right.
        lengths[:2] = -1, lengths[:2].sum() + 1
    elif kind == 3:  # The sum is right, modulo 2^32.
        lengths[:2] += -(2**31)
    part.lengths = lengths.tobytes()
    if kind == 4:
        part.lengths = part.lengths[: -rng.randint(1, 4)]
    elif kind == 5:
        setattr(part, hop.ids_field, ids[: -rng.randint(1, 8)])
    elif kind == 6:
        part.weights = np.full(rng.choice([1, lengths.sum()]), np.nan, "f").tobytes()
    elif kind == 7 and hop.is_router:
        part.keys[:] = rng.choice([["nope"], ["t", "t"], []])
    elif kind == 7:
        part.pieces = np.array(rng.choice([[1], [-1], [], [0] * 5]), "<i4").tobytes()
    elif kind == 8:
        setattr(part, "id_type" if hop.is_router else "block_type", 99)
    return message


def mutate(hop, rng):
    """Any bytes. They may happen to be a valid request."""
    data = bytearray(hop.message(random_bags(rng)).SerializeToString())
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data))
        data[at : at + rng.choice([1, 1, 1, 0, 4])] = rng.randbytes(rng.choice([1, 1, 1, 0, 4]))
    return bytes(data[: rng.choice([None, None, None, rng.randrange(len(data))])])


def among_neighbours(hop, rng, make, rounds):
    """Sends suspects between valid calls, in one frame, so that a router batches them together."""
    with raw_stream(hop.address, hop.path) as stream:
        for _ in range(rounds):
            pairs = [(random_bags(rng), make(hop, rng)) for _ in range(10)]
            calls = [hop.call(each) for bags, bad in pairs for each in (hop.message(bags), bad)]
            results = iter(stream.call(*calls))
            for bags, suspect in pairs:
                neighbour, data = next(results)
                assert (neighbour.code, data) == (0, sums(bags))
                yield suspect, *next(results)


def test_an_invalid_request_fails_alone(hop):
    for suspect, reply, data in among_neighbours(hop, random.Random(1), spoil, 25):
        assert (reply.code, data) == (INVALID_ARGUMENT, b""), suspect
        assert reply.error


def test_mutated_bytes_get_a_clean_error_or_the_answer_to_what_they_now_say(hop):
    refused = compared = 0
    for suspect, reply, data in among_neighbours(hop, random.Random(2), mutate, 80):
        if reply.code:
            assert reply.code in (INVALID_ARGUMENT, NOT_FOUND if hop.is_router else UNAVAILABLE)
            assert reply.error and not data
            refused += 1
        elif data:
            part = hop.part((LookupRequest if hop.is_router else PoolRequest).FromString(suspect))
            ids = np.frombuffer(getattr(part, hop.ids_field), hop.id_type)
            bags = np.split(ids, np.frombuffer(part.lengths, "<i4").cumsum()[:-1])
            assert data == sums(bags), suspect
            compared += 1
    assert refused > 500 and compared > 0


def test_a_malformed_frame_ends_only_its_own_stream(hop):
    good = hop.call(hop.message([[1, 2]]))
    frames = {
        "not a valid shardbag.v1.CallFrame": b"\x0a\xff",
        "at most 1024 calls": CallFrame(calls=[{"id": number} for number in range(1025)]),
        "already in use": CallFrame(calls=[good, good]),
    }
    with raw_stream(hop.address, hop.path) as bystander:
        for cause, frame in frames.items():
            with raw_stream(hop.address, hop.path) as stream:
                stream.write(frame)
                with pytest.raises(grpc.RpcError, match=cause) as caught:
                    list(stream.frames)
                assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        (unknown, _), (_, data) = bystander.call({"method": 99}, good)
    assert (unknown.code, data) == (INVALID_ARGUMENT, sums([[1, 2]]))


def test_a_stock_stub_gets_the_same_errors(cluster):
    hop, rng = Hop(cluster, is_router=True), random.Random(3)
    for request in [b"\xff", *(spoil(hop, rng) for _ in range(30))]:
        with pytest.raises(grpc.RpcError) as caught:
            unary_lookup(cluster.address, request)
        assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
