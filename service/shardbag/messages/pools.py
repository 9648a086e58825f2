"""A shard's work and its sums, to and from messages."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache

import numpy as np

from shardbag.base.errors import Error, InvalidRequest
from shardbag.messages.lookups import FLOAT32, INT32, INT64
from shardbag.model.model import Model
from shardbag.routing.bags import Bags
from shardbag.routing.merge import ReplyBlock, block_layout
from shardbag.routing.split import Work
from shardbag.routing.unknown_keys import NotFoundIn
from shardbag.transport.frames import LARGE_BYTES, array_field, array_from, cut_out, field, parse
from shardbag.v1 import shards_pb2 as pb
from shardbag.v1.model_pb2 import VALUE_TYPE_FLOAT16, VALUE_TYPE_FLOAT32

_IDS, _RAW_IDS = pb.Bags.IDS_FIELD_NUMBER, pb.Bags.RAW_IDS_FIELD_NUMBER
_WEIGHTS, _BAGS = pb.Bags.WEIGHTS_FIELD_NUMBER, (pb.PoolRequest.BAGS_FIELD_NUMBER,)


def encode_pool_request(model: Model, slot: int, work: Sequence[Work]) -> bytes:
    chunks: list[bytes | memoryview] = [
        _encode_target(model.name, model.version_uid, model.plan.id, slot)
    ]
    for _, bags in work:
        fields: list[bytes | memoryview] = [
            _encode_form(bags.pieces, bags.half, bags.sparse, bags.stored),
            *array_field(pb.Bags.LENGTHS_FIELD_NUMBER, bags.lengths),
            *array_field(_RAW_IDS if bags.is_raw else _IDS, bags.ids),
        ]
        if bags.weights is not None:
            fields += array_field(_WEIGHTS, bags.weights)
        chunks += field(pb.PoolRequest.BAGS_FIELD_NUMBER, fields)
    return b"".join(chunks)


def encode_version_check(model: Model, slot: int) -> bytes:
    """One empty bag. A shard answers it only if it holds this version."""
    empty_bag = pb.PoolRequest(bags=[pb.Bags(pieces=bytes(4), lengths=bytes(4))])
    return (
        _encode_target(model.name, model.version_uid, model.plan.id, slot)
        + empty_bag.SerializeToString()
    )


@lru_cache(maxsize=4096)
def _encode_target(name: str, version_uid: str, plan_id: str, slot: int) -> bytes:
    target = pb.PoolRequest(model=name, version_uid=version_uid, plan_id=plan_id, slot=slot)
    return target.SerializeToString()


@lru_cache(maxsize=1024)
def _encode_form(pieces: tuple[int, ...], half: bool, sparse: bool, stored: bool) -> bytes:
    return pb.Bags(
        pieces=np.array(pieces, INT32).tobytes(),
        block_type=pb.BLOCK_TYPE_ROWS if stored else pb.BLOCK_TYPE_SPARSE if sparse else None,
        value_type=VALUE_TYPE_FLOAT16 if half else None,
    ).SerializeToString()


def decode_pool_request(
    data: bytes | memoryview,
) -> tuple[pb.PoolRequest, int, Callable[[bool], Iterable[Bags]]]:
    """The request, how many sets of bags it has, and a function that decodes those.

    Given True, that may leave their ids and weights in `data`, where they are not aligned.
    """
    parts = len(data) >= LARGE_BYTES and cut_out(memoryview(data), _BAGS, most=64)
    if not parts:
        request = parse(pb.PoolRequest, data)
        return request, len(request.bags), lambda _: map(decode_bags, request.bags)
    rest, sets = parts
    return (
        parse(pb.PoolRequest, rest),
        len(sets),
        lambda in_place: (_decode_large_bags(each, in_place) for _, each in sets),
    )


def _decode_large_bags(data: memoryview, in_place: bool) -> Bags:
    rest, arrays = cut_out(data, (_IDS, _WEIGHTS)) or (data, [])
    views = {number: view if in_place else view.tobytes() for number, view in arrays}
    return decode_bags(parse(pb.Bags, rest), views)


def decode_bags(message: pb.Bags, cut: Mapping[int, bytes | memoryview] = {}) -> Bags:
    """The arrays as they were sent. The shard has yet to check them against each other."""
    block_type, value_type = message.block_type, message.value_type
    ids, weights = cut.get(_IDS) or message.ids, cut.get(_WEIGHTS) or message.weights
    if block_type not in (pb.BLOCK_TYPE_POOLED, pb.BLOCK_TYPE_SPARSE, pb.BLOCK_TYPE_ROWS):
        raise InvalidRequest(f"block_type {block_type} is not known to this shard")
    if value_type not in (VALUE_TYPE_FLOAT32, VALUE_TYPE_FLOAT16):
        raise InvalidRequest(f"value_type {value_type} is not known to this shard")
    if (raw_ids := message.raw_ids) and ids:
        raise InvalidRequest("bags have ids or raw_ids, not both")
    return Bags(
        tuple(array_from(message.pieces, INT32, "pieces").tolist()),
        array_from(message.lengths, INT32, "lengths"),
        array_from(raw_ids, INT64, "raw_ids") if raw_ids else array_from(ids, INT32, "ids"),
        array_from(weights, FLOAT32, "weights") if weights else None,
        value_type == VALUE_TYPE_FLOAT16,
        block_type == pb.BLOCK_TYPE_SPARSE,
        bool(raw_ids),
        block_type == pb.BLOCK_TYPE_ROWS,
    )


def decode_blocks(work: Sequence[Work], data: memoryview) -> list[ReplyBlock]:
    """Each kernel call with a view of its block in a shard's reply."""
    blocks, offset = [], 0
    for item in work:
        rows, columns, dtype = block_layout(item)
        end = offset + rows * columns * dtype.itemsize
        if end <= len(data):
            blocks.append((item, np.ndarray((rows, columns), dtype, data, offset)))
        offset = end
    if offset != len(data):
        shard = work[0].kernel_call.shard
        raise Error(f"shard {shard} sent {len(data)} bytes in place of {offset}")
    return blocks


def decode_not_found(work: Sequence[Work], response: bytes) -> list[NotFoundIn]:
    """The kernel calls for which a shard did not find some keys."""
    reported = zip(work, pb.PoolResponse.FromString(response).not_found, strict=True)
    return [(item, np.frombuffer(positions, INT32)) for item, positions in reported if positions]
