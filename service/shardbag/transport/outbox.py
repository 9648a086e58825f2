"""Replies that wait for a stream, packed into frames so that large ones let small ones pass."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from shardbag import native
from shardbag.transport.admission import Reservation
from shardbag.transport.frames import PAYLOAD_PADDING, field_head, with_field
from shardbag.transport.status import message_of, status_of
from shardbag.v1.embeddings_pb2 import LookupResponse
from shardbag.v1.stream_pb2 import ReplyFrame

FRAME_BYTES = 4 * 2**20
# Joining parts costs the caller a copy, so a reply up to this size goes whole.
_WHOLE_BYTES = 2 * FRAME_BYTES
# Smaller replies gain more from sharing a frame than they lose by being copied into it.
_OWN_FRAME_BYTES = 2**19
# A frame must cross before its caller gives up on a silent server.
_SLOW_FRAME_BYTES = 2**17


class ReplyBody(NamedTuple):
    """What a handler returns: an encoded message, and arrays that travel beside it."""

    response: bytes = b""
    data: Sequence[memoryview] = ()
    message: native.ByteBuffer | None = None
    """If set, all that is to be sent, and the one array is a view of it."""


def pays_in_place(call_id: int | None, size: int) -> bool:
    return size >= _OWN_FRAME_BYTES and (call_id is None or size <= _WHOLE_BYTES)


def reply_in_place(call_id: int | None, response: bytes, size: int) -> ReplyBody:
    """A reply whose data is to be written straight into the message that is sent.

    `call_id` is None for a unary lookup.
    """
    if call_id is None:
        head, rest = field_head(LookupResponse.VALUES_FIELD_NUMBER, size), response
    else:
        skip, frame = len(PAYLOAD_PADDING), ReplyFrame()
        frame.replies.add(id=call_id, offset=skip, size=size, total_size=size, response=response)
        head = field_head(ReplyFrame.PAYLOAD_FIELD_NUMBER, skip + size) + PAYLOAD_PADDING
        rest = frame.SerializeToString()
    message = native.ByteBuffer(len(head) + size + len(rest))
    view = memoryview(message)
    view[: len(head)], view[len(head) + size :] = head, rest
    return ReplyBody(response, [view[len(head) : len(head) + size]], message)


class _Waiting:
    __slots__ = (
        *("call_id", "chunks", "error", "left"),
        *("message", "reservation", "response", "total"),
    )

    def __init__(
        self, call_id: int, outcome: ReplyBody | Exception, reservation: Reservation
    ) -> None:
        self.call_id, self.reservation = call_id, reservation
        self.error = outcome if isinstance(outcome, Exception) else None
        self.response, data, self.message = (
            outcome if isinstance(outcome, ReplyBody) else ReplyBody()
        )
        self.chunks = deque(data)
        self.left = self.total = sum(map(len, data))

    def take(self, size: int) -> list[memoryview]:
        self.left -= size
        taken = []
        while size:
            chunk = self.chunks.popleft()
            if len(chunk) > size:
                self.chunks.appendleft(chunk[size:])
                chunk = chunk[:size]
            taken.append(chunk)
            size -= len(chunk)
        return taken


class Outbox:
    """The replies of one stream that have yet to be sent. Each keeps its reservation till then."""

    def __init__(self, is_slow_link: bool = False) -> None:
        self._frame_bytes = _SLOW_FRAME_BYTES if is_slow_link else FRAME_BYTES
        self._whole_bytes = _SLOW_FRAME_BYTES if is_slow_link else _WHOLE_BYTES
        self._whole: deque[_Waiting] = deque()
        self._in_parts: deque[_Waiting] = deque()
        self._parts_turn = False

    def __len__(self) -> int:
        return len(self._whole) + len(self._in_parts)

    def put(self, call_id: int, outcome: ReplyBody | Exception, reservation: Reservation) -> None:
        waiting = _Waiting(call_id, outcome, reservation)
        if waiting.total <= self._whole_bytes:
            self._whole.append(waiting)
        else:
            waiting.message = None
            self._in_parts.append(waiting)

    def next_frame(self, frame: ReplyFrame) -> tuple[bytes, list[Reservation]]:
        """Fill and encode `frame`. Also returns the reservations of the replies that end in it."""
        self._parts_turn = bool(self._in_parts) and not (self._parts_turn and self._whole)
        queue = self._in_parts if self._parts_turn else self._whole
        payload: list[bytes | memoryview] = [PAYLOAD_PADDING]
        used, reservations = 0, []
        while queue:
            waiting = queue[0]
            if waiting.message is not None:
                if frame.ByteSize():
                    break
                return bytes(waiting.message), [queue.popleft().reservation]
            size = min(waiting.left, self._frame_bytes) if self._parts_turn else waiting.left
            if used and used + size > self._frame_bytes:
                break
            offset = len(PAYLOAD_PADDING) + used
            reply = frame.replies.add(
                id=waiting.call_id, offset=offset, size=size, total_size=waiting.total
            )
            payload += waiting.take(size)
            used += size
            if waiting.left:
                break
            if waiting.error is not None:
                reply.code, reply.error = status_of(waiting.error).number, message_of(waiting.error)
            reply.response = waiting.response
            reservations.append(queue.popleft().reservation)
        rest = frame.SerializeToString()
        return with_field(ReplyFrame.PAYLOAD_FIELD_NUMBER, payload, rest), reservations

    def discard(self) -> None:
        for queue in (self._whole, self._in_parts):
            while queue:
                queue.pop().reservation.give_back()
