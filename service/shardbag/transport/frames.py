"""Messages with one large bytes field, written with one copy and read with none.

Protobuf copies a bytes field when it is set, serialized, parsed and read. The encodings here are
ordinary ones, which any protobuf parser reads.
"""

from collections.abc import Container, Sequence
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import DecodeError, Message
from numpy.typing import NDArray

from shardbag.base.errors import InvalidRequest
from shardbag.v1.stream_pb2 import METHOD_POOL, Call, CallFrame, ReplyFrame

M = TypeVar("M", bound=Message)

_VARINT, _LENGTH_DELIMITED = 0, 2
LARGE_BYTES = 2**17
"""From here, protobuf's copies of a message cost more than finding its fields in Python."""
_MOST_FIELDS = 16
_PAYLOAD_TAG = ReplyFrame.PAYLOAD_FIELD_NUMBER << 3 | _LENGTH_DELIMITED
_CALLS, _REQUEST = (CallFrame.CALLS_FIELD_NUMBER,), (Call.REQUEST_FIELD_NUMBER,)
_HEAD_BYTES = 6
PAYLOAD_PADDING = bytes(10)
"""Opens each payload, so that the first array in it is 16-byte aligned in the message."""


def parse(kind: type[M], data: bytes | memoryview) -> M:
    try:
        return kind.FromString(data if isinstance(data, bytes) else data.tobytes())
    except DecodeError:
        raise InvalidRequest(f"the message is not a valid {kind.DESCRIPTOR.full_name}") from None


def cut_out(
    data: memoryview, numbers: Container[int], most: int = _MOST_FIELDS
) -> tuple[bytes, list[tuple[int, memoryview]]] | None:
    """A message without some bytes fields, and their numbers and views, in order.

    None for one that is malformed, or unusual, or has over `most` fields. Leave that to protobuf.
    """
    rest: list[memoryview] = []
    found: list[tuple[int, memoryview]] = []
    at = 0
    try:
        for _ in range(most + 1):
            if (start := at) == len(data):
                return b"".join(rest), found
            tag, at = _read_varint(data, at)
            value, at = _read_varint(data, at)
            if tag & 7 == _LENGTH_DELIMITED:
                at += value
            if tag & 7 not in (_VARINT, _LENGTH_DELIMITED) or at > len(data):
                return None
            if tag & 7 == _LENGTH_DELIMITED and tag >> 3 in numbers:
                found.append((tag >> 3, data[at - value : at]))
            else:
                rest.append(data[start:at])
    except IndexError:
        pass
    return None


def _read_varint(data: memoryview, at: int) -> tuple[int, int]:
    """Its value, and where it ends. Five bytes hold any tag or length."""
    value = 0
    for count in range(5):
        value |= (data[at + count] & 127) << 7 * count
        if data[at + count] < 128:
            return value, at + count + 1
    raise IndexError


def raw_bytes(array: NDArray[Any]) -> memoryview:
    """A contiguous array's memory."""
    return array.data.cast("B") if array.size else memoryview(b"")


def array_from(data: bytes | memoryview, dtype: np.dtype[Any], what: str) -> NDArray[Any]:
    if len(data) % dtype.itemsize:
        raise InvalidRequest(f"{what} has {len(data)} bytes, which is no whole number of {dtype}")
    return np.frombuffer(data, dtype)


def with_field(number: int, chunks: Sequence[bytes | memoryview], rest: bytes) -> bytes:
    """A message whose bytes field `number` is `chunks`, and which goes on as `rest`."""
    return b"".join([*field(number, chunks), rest])


def field(number: int, chunks: Sequence[bytes | memoryview]) -> list[bytes | memoryview]:
    """A field of bytes, or of a message, as chunks that are still to be joined."""
    return [field_head(number, sum(map(len, chunks))), *chunks]


def array_field(number: int, array: NDArray[Any]) -> tuple[bytes, memoryview]:
    return field_head(number, array.nbytes), raw_bytes(array)


def field_head(number: int, size: int) -> bytes:
    """What comes before `size` bytes of a field whose number is below 16."""
    # A varint may be longer than it needs to be. A fixed length gives the data a fixed place.
    tag, low = number << 3 | _LENGTH_DELIMITED, size & 127 | 128
    return bytes(
        (
            tag,
            low,
            size >> 7 & 127 | 128,
            size >> 14 & 127 | 128,
            size >> 21 & 127 | 128,
            size >> 28,
        )
    )


def decode_call_frame(data: bytes) -> tuple[CallFrame, dict[int, bytes | memoryview]]:
    """The frame and, by call id, the requests that were left out of it. A shard's are views."""
    if len(data) < LARGE_BYTES or not (parts := cut_out(memoryview(data), _CALLS)):
        return parse(CallFrame, data), {}
    frame, requests = parse(CallFrame, parts[0]), dict[int, bytes | memoryview]()
    for _, encoded in parts[1]:
        rest, found = cut_out(encoded, _REQUEST) or (encoded, [])
        frame.calls.append(call := parse(Call, rest))
        for _, view in found[-1:]:  # Of two, the later one counts.
            requests[call.id] = view if call.method == METHOD_POOL else view.tobytes()
    return frame, requests


def decode_reply_frame(data: memoryview) -> tuple[ReplyFrame, memoryview]:
    """The frame, and its payload, which is a view of `data` when `with_field` wrote it."""
    if len(data) >= _HEAD_BYTES:
        tag, a, b, c, d, e = data[:_HEAD_BYTES]
        end = _HEAD_BYTES + (a & 127 | (b & 127) << 7 | (c & 127) << 14 | (d & 127) << 21 | e << 28)
        if tag == _PAYLOAD_TAG and a & b & c & d & 128 and e < 8 and end <= len(data):
            frame = ReplyFrame.FromString(data[end:].tobytes())
            if not frame.HasField("payload"):  # Of two payloads, the later one counts.
                return frame, data[_HEAD_BYTES:end]
    frame = ReplyFrame.FromString(data.tobytes())
    return frame, memoryview(frame.payload)
