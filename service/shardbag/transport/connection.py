"""The caller's end of a stream: many calls over one connection, and a watch on its health."""

import asyncio
import itertools
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from google.protobuf.message import DecodeError
from grpc import StatusCode

from shardbag.base.context import CallContext
from shardbag.base.errors import Error, Unauthenticated, Unavailable
from shardbag.transport.addresses import Address
from shardbag.transport.channels import MAX_QUEUED_HEADER, SHARD_STREAM, SLOW_LINK_HEADER
from shardbag.transport.frames import decode_reply_frame, field, field_head
from shardbag.transport.security import Security
from shardbag.transport.status import error_from
from shardbag.transport.streams.builtin import BuiltinStream, allocate
from shardbag.transport.streams.interface import AFTER_HANDSHAKE, HTTP_ANSWER, Reader, Stream
from shardbag.v1.stream_pb2 import Call, CallFrame, Hello, Method, Reply, Timings

MAX_CALLS_PER_FRAME = 1024
_FRAME_BYTES = 2**20
# Silence is counted in ticks of our own loop, so that our own stall is not blamed on the peer.
_TICK_SECONDS = 0.125
_TICKS_TO_PING, _TICKS_TO_STALL, _TICKS_TO_CLOSE = 2, 5, 32
# After this much time in the midst of messages, the next connection asks for smaller ones.
_TICKS_OF_SLOW_LINK = 24
# After a GOAWAY, calls are still taken for as long as a successor needs to be dialled and polled.
_GOAWAY_SECONDS = 0.5

MakeStream = Callable[[Address, str, str, Security, Reader, Sequence[tuple[str, str]]], Stream]
"""Takes the address, the server's name, the gRPC method's path, the credentials, the reader and
further request headers."""


class ConnectionLost(Unavailable):
    """The call was not answered, because its connection ended."""


class CertificateRefused(ConnectionLost, Unauthenticated):
    """The server hung up where it checks certificates. So does one that dies just then."""


class Misrouted(Error):
    """A proxy has answered in the server's place, and would give a retry the same answer."""


class Outgoing(NamedTuple):
    """A call to be sent. It is tied to no connection, so a retry can send it on another."""

    method: Method
    request: bytes
    context: CallContext
    more_fields: bytes = b""
    """Of its `Call`, serialized: those that few calls have."""


class Received(NamedTuple):
    """The whole reply to a call: its protobuf message, and the array bytes that came beside it."""

    response: bytes
    data: memoryview


class Listener(Protocol):
    """Hears what becomes of a call: `answered` or `failed`, once, unless it is cancelled first.

    Until then, `stalled` comes again and again for as long as the server is silent.
    """

    def answered(self, connection: "Connection", received: Received) -> None: ...
    def failed(self, connection: "Connection", error: Error) -> None: ...
    def stalled(self) -> None: ...


class Connection:
    """Carries many calls at once over one stream, and pings a server that has gone silent.

    When the stream ends, every call that is still unanswered fails. It never reconnects: a
    `Dialler` makes a new one. `on_change` is called when the server's first message, its hello,
    has come, and when it stalls, is told to go away, or ends. If it `is_slow`, it asks the server
    for small frames and for heartbeats.
    """

    def __init__(
        self,
        address: Address,
        server_name: str,
        path: str,
        security: Security,
        on_change: Callable[["Connection"], None],
        make_stream: MakeStream = BuiltinStream,
        is_slow: bool = False,
    ) -> None:
        self.address, self.server_name = address, server_name
        self.max_request_bytes = self.max_load = 0
        """The server's bounds on one call's size and on `load`. Both are 0 until its hello."""
        self.limit_flag = "--max-queued-bytes" if path == SHARD_STREAM else "--max-request-bytes"
        """The server's flag that sets `max_request_bytes`, for error messages."""
        self.serves_rows = False
        """Whether the server can send stored rows. Its hello says so."""
        self.is_stalled = self.is_going_away = False
        self.was_refused = False
        """Whether it ended with an answer that another dial would get too."""
        self.ended: Error | None = None
        """Why it takes no new calls: it is draining or closed."""
        self.has_ended = asyncio.Event()
        self.news = asyncio.Event()
        """Wakes whoever polls the server's status, who then clears it. It is set when the server
        says that its status has changed, and when the connection ends."""
        self.last_call_at = 0.0
        self.timings: dict[int, Timings] = {}
        """What the server has reported, by call id, until that call's listener has been told."""
        self._loop = asyncio.get_running_loop()
        metadata = [(SLOW_LINK_HEADER, "1")] if is_slow else []
        self._stream = make_stream(address, server_name, path, security, self, metadata)
        self._on_change, self._is_slow = on_change, is_slow
        self._ids = itertools.count(1)
        self._listeners: dict[int, Listener] = {}
        self._unsent: dict[int, Outgoing] = {}
        self._unfinished: dict[int, tuple[memoryview, int]] = {}
        self._cancelled: list[int] = []
        self._wants_ping = self._is_flush_due = False
        self._silent_ticks = self._moving_ticks = 0
        self._wake_watch: asyncio.Future[None] | None = None
        """With no call under way there is no silence to count, and ticks would only cost CPU."""
        self._finished = asyncio.Event()

    @property
    def load(self) -> int:
        """How many calls await their reply."""
        return len(self._listeners)

    @property
    def is_greeted(self) -> bool:
        return self.max_request_bytes > 0

    @property
    def may_be_slow(self) -> bool:
        """Whether messages have taken seconds to cross, or may be doing so unseen."""
        is_blind = self.is_stalled and not self._stream.sees_bytes
        return is_blind or self._moving_ticks >= _TICKS_OF_SLOW_LINK

    @property
    def is_worth_replacing(self) -> bool:
        """Not if the link may be slow, and the server is too old to help with that."""
        return not self._is_slow or SLOW_LINK_HEADER in self._stream.headers

    def retire(self) -> None:
        """Take no new calls, and close once the others are answered or have gone elsewhere."""
        self._end(ConnectionLost(f"the connection to {self.address} was replaced"))
        if self.is_stalled:
            self._report_stall()

    async def run(self) -> None:
        """Connect, and carry calls until the connection has closed. `ended` then says why."""
        self._stream.start()
        counting = asyncio.create_task(self._count_silence())
        try:
            await self._finished.wait()
        finally:
            self._close(ConnectionLost(f"the connection to {self.address} was closed"))
            counting.cancel()
            self._stream.close()

    def send(self, call: Outgoing, listener: Listener) -> int:
        call_id = next(self._ids)
        self._listeners[call_id] = listener
        self._unsent[call_id] = call
        if (idle := self._wake_watch) is not None:
            self._wake_watch = None
            if not idle.done():
                idle.set_result(None)
        self._flush_soon()
        return call_id

    def cancel(self, call_id: int) -> None:
        self.timings.pop(call_id, None)
        if self._forget(call_id) is not None and self._unsent.pop(call_id, None) is None:
            self._cancelled.append(call_id)
            self._flush_soon()

    def _forget(self, call_id: int) -> Listener | None:
        self._unfinished.pop(call_id, None)
        listener = self._listeners.pop(call_id, None)
        if self.ended is not None and not self._listeners:
            self._finished.set()
        return listener

    def _end(self, why: Error) -> None:
        if self.ended is None:
            self.ended = why
            self.has_ended.set()
            self.news.set()
            self._on_change(self)
        if not self._listeners:
            self._finished.set()

    def _close(self, why: Error) -> None:
        listeners, self._listeners = self._listeners, {}
        self._unsent.clear()
        self._unfinished.clear()
        self.timings.clear()
        self._end(why)
        for listener in listeners.values():
            listener.failed(self, why)

    async def _count_silence(self) -> None:
        """Pings go through the peer's event loop, which gRPC's own keepalive does not."""
        while True:
            if not (self._listeners or self._silent_ticks) and self.is_greeted:
                self._wake_watch = self._loop.create_future()
                await self._wake_watch
            await asyncio.sleep(_TICK_SECONDS)
            if self._listeners or self._silent_ticks or not self.max_request_bytes:
                self._silent_ticks += 1
            if self._silent_ticks >= _TICKS_TO_PING and self._stream.has_moved():
                self._silent_ticks, self.is_stalled = _TICKS_TO_PING - 1, False
                self._moving_ticks += 1
            elif self._silent_ticks == _TICKS_TO_PING:
                self._wants_ping = True
                self._flush_soon()
            elif _TICKS_TO_STALL <= self._silent_ticks < _TICKS_TO_CLOSE:
                # At every tick, since a call that had nowhere else to go may have by now.
                self._report_stall()
            elif self._silent_ticks == _TICKS_TO_CLOSE:
                seconds = _TICKS_TO_CLOSE * _TICK_SECONDS
                self._close(ConnectionLost(f"{self.address} has been silent for {seconds:g} s"))

    def _report_stall(self) -> None:
        if not self.is_stalled:
            self.is_stalled = True
            self._on_change(self)
        for call_id, listener in list(self._listeners.items()):
            if call_id in self._listeners:
                listener.stalled()

    def _flush_soon(self) -> None:
        """Calls that are made in one turn of the loop share a frame."""
        if not self._is_flush_due:
            self._is_flush_due = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._is_flush_due = False
        while (self._unsent or self._cancelled or self._wants_ping) and self._stream.is_writable:
            self._stream.write(self._next_frame())

    def became_writable(self) -> None:
        self._flush_soon()

    def _next_frame(self) -> bytes:
        chunks: list[bytes | memoryview] = []
        now, size = time.monotonic(), 0
        sent: list[int] = []
        for call_id, (method, request, context, more_fields) in self._unsent.items():
            size += len(request)
            if sent and (size > _FRAME_BYTES or len(sent) == MAX_CALLS_PER_FRAME):
                break
            sent.append(call_id)
            timeout_us = max(1, int((context.deadline - now) * 1e6))
            call = Call(
                id=call_id, method=method, timeout_us=timeout_us, request_ids=context.request_ids
            )
            head = call.SerializeToString() + more_fields
            head += field_head(Call.REQUEST_FIELD_NUMBER, len(request))
            chunks += field(CallFrame.CALLS_FIELD_NUMBER, (head, request))
        for call_id in sent:
            del self._unsent[call_id]
        if self._cancelled or self._wants_ping:
            chunks.append(
                CallFrame(cancel=self._cancelled, ping=self._wants_ping).SerializeToString()
            )
            self._wants_ping, self._cancelled = False, []
        return b"".join(chunks)

    def message_received(self, message: memoryview) -> None:
        self._silent_ticks, self.is_stalled = 0, False
        try:
            frame, payload = decode_reply_frame(message)
        except DecodeError as error:
            raise ValueError(error) from None
        if not self.max_request_bytes:
            self._read_hello(frame.hello)
        if timings := frame.timings:
            self.timings |= {key: timings[key] for key in timings if key in self._listeners}
        for reply in frame.replies:
            self._deliver(reply, payload)
        if frame.changed:
            self.news.set()
        if frame.draining:
            self._end(ConnectionLost(f"{self.address} is shutting down"))

    def _read_hello(self, hello: Hello) -> None:
        bound = self._stream.headers.get(MAX_QUEUED_HEADER) or str(2**30)
        if not hello.max_request_bytes or not bound.isdecimal():
            raise ValueError("the first message is no hello, or its bounds are not numbers")
        # A busy server reads slowly, so calls pile up in gRPC's buffers, out of sight of its
        # own bound. With room for as many again, its own refusal comes first.
        self.max_load = 2 * int(bound)
        self.max_request_bytes, self.serves_rows = hello.max_request_bytes, hello.serves_rows
        self._on_change(self)

    def going_away(self) -> None:
        if not self.is_going_away and self.ended is None:
            self.is_going_away = True
            why = ConnectionLost(f"{self.address} is going away")
            self._loop.call_later(_GOAWAY_SECONDS, self._end, why)
            self._on_change(self)

    def call_ended(self, code: StatusCode, details: str) -> None:
        why = _explain(self.address, code, details)
        self.was_refused = type(why) is not ConnectionLost or code == StatusCode.UNIMPLEMENTED
        self._close(why)

    def _deliver(self, reply: Reply, payload: memoryview) -> None:
        call_id, offset, size = reply.id, reply.offset, reply.size
        if call_id not in self._listeners:
            return
        data = payload[offset : offset + size]
        if len(data) != size:
            raise ValueError("a reply points outside its payload")
        if not reply.code and size != reply.total_size:
            whole, filled = self._unfinished.get(call_id) or (allocate(reply.total_size), 0)
            if len(whole) != reply.total_size or filled + size > len(whole):
                raise ValueError("the parts of a reply do not add up to its size")
            whole[filled : filled + size] = data
            if filled + size < len(whole):
                self._unfinished[call_id] = whole, filled + size
                return
            data = whole
        listener = self._forget(call_id)
        assert listener is not None
        if reply.code:
            listener.failed(self, error_from(reply.code, reply.error))
        else:
            listener.answered(self, Received(reply.response, data))
        self.timings.pop(call_id, None)


def _explain(address: Address, code: StatusCode, details: str) -> Error:
    if code == StatusCode.OK:
        return ConnectionLost(f"{address} closed the connection")
    if code in (StatusCode.UNAUTHENTICATED, StatusCode.PERMISSION_DENIED):
        return Unauthenticated(f"{address} refused the connection: {details}")
    if details.startswith(AFTER_HANDSHAKE):
        return CertificateRefused(f"cannot reach {address}: {details}")
    if details.startswith(HTTP_ANSWER) and code != StatusCode.UNAVAILABLE:
        return Misrouted(
            f"{address} refused the connection: {details}, which is gRPC's {code.name}; "
            "check that the proxy there passes gRPC calls on to shardbag"
        )
    if code == StatusCode.UNIMPLEMENTED:
        details = "it is another kind of server; clients call routers, and routers call shards"
    return ConnectionLost(f"cannot reach {address}: {details}")
