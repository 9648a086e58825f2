"""Replies that wait for a stream, packed into frames so that large ones let small ones pass."""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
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
    messages: Sequence[native.ByteBuffer] = ()
    """If any: all that is to be sent, and the arrays are views of them. A unary call has one."""


Allocate = Callable[[int], native.ByteBuffer]


def pays_in_place(call_id: int | None, size: int) -> bool:
    """For a reply of one array."""
    return size >= _OWN_FRAME_BYTES and (call_id is None or size <= _WHOLE_BYTES)


def reply_in_place(call_id: int | None, response: bytes, size: int) -> ReplyBody:
    """A reply whose data is to be written straight into the message that is sent.

    `call_id` is None for a unary lookup.
    """
    if call_id is None:
        head, rest = field_head(LookupResponse.VALUES_FIELD_NUMBER, size), response
    else:
        head, rest = _around_payload(call_id, response, size, size)
    message, data = _message(head, size, rest, native.ByteBuffer)
    return ReplyBody(response, [data], [message])


def reply_in_frames(
    call_id: int, response: bytes, sizes: Sequence[int], allocate: Allocate
) -> ReplyBody:
    """A stream's reply with an array of each size, to be written straight into its frames."""
    total = sum(sizes)
    if total < _OWN_FRAME_BYTES:
        return ReplyBody(response, _cut(memoryview(allocate(total)), sizes))
    groups = [sizes] if total <= _WHOLE_BYTES else [sizes[run] for run in runs_of(sizes)]
    messages, arrays = [], []
    for number, group in enumerate(groups, 1):
        last_words, size = response if number == len(groups) else b"", sum(group)
        head, rest = _around_payload(call_id, last_words, size, total)
        message, data = _message(head, size, rest, allocate)
        messages.append(message)
        arrays += _cut(data, group)
    return ReplyBody(response, arrays, messages)


def runs_of(sizes: Sequence[int], most: int = FRAME_BYTES) -> list[slice]:
    """Neighbours that add up to `most` at most, or else one alone. No later run is all zeros."""
    starts, used = [0], 0
    for position, size in enumerate(sizes):
        if used and size and used + size > most:
            starts.append(position)
            used = 0
        used += size
    return [slice(start, stop) for start, stop in pairwise([*starts, len(sizes)])]


def _around_payload(call_id: int, response: bytes, size: int, total: int) -> tuple[bytes, bytes]:
    skip, frame = len(PAYLOAD_PADDING), ReplyFrame()
    frame.replies.add(id=call_id, offset=skip, size=size, total_size=total, response=response)
    head = field_head(ReplyFrame.PAYLOAD_FIELD_NUMBER, skip + size) + PAYLOAD_PADDING
    return head, frame.SerializeToString()


def _message(
    head: bytes, size: int, rest: bytes, allocate: Allocate
) -> tuple[native.ByteBuffer, memoryview]:
    message = allocate(len(head) + size + len(rest))
    view = memoryview(message)
    view[: len(head)], view[len(head) + size :] = head, rest
    return message, view[len(head) : len(head) + size]


def _cut(data: memoryview, sizes: Sequence[int]) -> list[memoryview]:
    return [data[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]


class _Waiting:
    __slots__ = (
        *("call_id", "chunks", "error", "left"),
        *("messages", "reservation", "response", "total"),
    )

    def __init__(
        self, call_id: int, outcome: ReplyBody | Exception, reservation: Reservation
    ) -> None:
        self.call_id, self.reservation = call_id, reservation
        self.error = outcome if isinstance(outcome, Exception) else None
        self.response, data, self.messages = (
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
            if any(len(memoryview(each)) > self._whole_bytes for each in waiting.messages):
                waiting.messages = ()  # It is copied into smaller frames.
            self._in_parts.append(waiting)

    def next_frames(self, frame: ReplyFrame) -> tuple[list[bytes], list[Reservation]]:
        """Fill and encode `frame`. A frame that was written in place may follow it, or replace it.

        Also returns the reservations of the replies that end in them.
        """
        self._parts_turn = bool(self._in_parts) and not (self._parts_turn and self._whole)
        queue = self._in_parts if self._parts_turn else self._whole
        payload: list[bytes | memoryview] = [PAYLOAD_PADDING]
        used, reservations, in_place = 0, [], []
        while queue:
            waiting = queue[0]
            if waiting.messages:
                in_place.append(bytes(waiting.messages[0]))
                waiting.messages = waiting.messages[1:]
                if not waiting.messages:
                    reservations.append(queue.popleft().reservation)
                if not frame.ByteSize():
                    return in_place, reservations
                break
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
        return [with_field(ReplyFrame.PAYLOAD_FIELD_NUMBER, payload, rest), *in_place], reservations

    def discard(self) -> None:
        for queue in (self._whole, self._in_parts):
            while queue:
                queue.pop().reservation.give_back()
