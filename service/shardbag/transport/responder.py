"""The server's end of a stream: runs each call, and sends its reply when it is ready."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import grpc

from shardbag.base.context import CallContext, Headers
from shardbag.base.errors import Error, InvalidRequest, Overloaded
from shardbag.base.numbers import MAX_TIMEOUT_SECONDS
from shardbag.base.timings import timings_of
from shardbag.transport.admission import Reservation
from shardbag.transport.connection import MAX_CALLS_PER_FRAME
from shardbag.transport.frames import decode_call_frame
from shardbag.transport.outbox import Outbox, ReplyBody
from shardbag.v1.stream_pb2 import Call, CallFrame, ReplyFrame, Timings

DEFAULT_TIMEOUT_SECONDS = 30.0
# A caller that takes no frame for this long loses its stream, and its replies are freed.
_WRITE_SECONDS = 5
# After the notice of a drain, calls that were already on their way get this long to arrive.
_LINGER_SECONDS = 1
_BYTES_A_TURN = 2**17


class Incoming(NamedTuple):
    """A call as a server's handler gets it, from a stream or from a unary method."""

    method: int
    request: bytes | memoryview
    context: CallContext
    reservation: Reservation
    call_id: int | None = None
    """On a stream."""


Handler = Callable[[Incoming], ReplyBody | Coroutine[Any, Any, ReplyBody]]
"""One that has the answer at once returns it, which saves a task."""
GrpcContext = grpc.aio.ServicerContext[bytes, bytes]


def context_for(
    timeout: float | None, request_ids: Sequence[str], headers: Headers = ()
) -> CallContext:
    """The context of a call that has reached a server. A `traceparent` in `headers` is followed."""
    seconds = min(timeout or DEFAULT_TIMEOUT_SECONDS, MAX_TIMEOUT_SECONDS)
    context = CallContext(seconds, request_ids, "other")
    context.headers = headers
    return context


class Responder:
    """Serves one stream. Each call gets one reply, unless its caller withdraws it or leaves."""

    def __init__(
        self,
        context: GrpcContext,
        handler: Handler,
        max_request_bytes: int,
        is_slow_link: bool = False,
    ) -> None:
        self._context, self._handler = context, handler
        self._running: dict[int, asyncio.Task[ReplyBody]] = {}
        self._large_requests: dict[int, bytes | memoryview] = {}
        """By call id: those that the frame being read was parsed without."""
        self._outbox = Outbox(is_slow_link)
        self._frame = ReplyFrame(
            hello={"max_request_bytes": max_request_bytes, "serves_rows": True}
        )
        self._has_output = asyncio.Event()
        self._has_output.set()
        self._has_room = asyncio.Event()
        self._has_room.set()
        self._is_draining = self._is_writing = self._caller_is_done = False
        self._frames_written = 0

    def announce_drain(self) -> None:
        self._is_draining = self._frame.draining = True
        self._has_output.set()

    def announce_change(self) -> None:
        self._frame.changed = True
        self._has_output.set()

    def send_heartbeat(self) -> None:
        self._has_output.set()

    async def run(self) -> None:
        """Returns when the stream should end cleanly, and raises when it should end in an error."""
        jobs = list(map(asyncio.create_task, (self._read(), self._write(), self._watch())))
        try:
            done, _ = await asyncio.wait(jobs, return_when=asyncio.FIRST_COMPLETED)
            # Anything but our own errors means that the caller has gone.
            for error in [job.exception() for job in done if not job.cancelled()]:
                if isinstance(error, Error):
                    raise error
        finally:
            for task in [*jobs, *self._running.values()]:
                task.cancel()
            self._running.clear()
            self._outbox.discard()

    async def _read(self) -> None:
        while isinstance(data := await self._context.read(), bytes):
            (frame, self._large_requests), size = decode_call_frame(data), len(data)
            del data  # As with the frame below, the next read would keep this copy alive.
            calls = self._new_calls(frame)
            for call_id in frame.cancel:
                calls.pop(call_id, None)
                if task := self._running.pop(call_id, None):
                    task.cancel()
            if frame.ping:
                self._has_output.set()
            if size > _BYTES_A_TURN and len(calls) > 1:
                await self._start_in_turns(list(calls.values()), size)
            else:
                self._start_all(calls.values())
            del frame, calls
            self._large_requests.clear()
            if len(self._outbox) >= MAX_CALLS_PER_FRAME:
                self._has_room.clear()
                await self._has_room.wait()
        self._caller_is_done = True
        self._has_output.set()
        await asyncio.Future()  # The writer ends the stream, once everything is answered.

    def _start_all(self, calls: Iterable[Call]) -> None:
        for call in calls:
            self._start(call)

    async def _start_in_turns(self, calls: list[Call], size: int) -> None:
        """Lets other streams' calls pass those of a caller that has a backlog."""
        arrived, step = time.monotonic(), max(1, len(calls) * _BYTES_A_TURN // size)
        for number, call in enumerate(calls):
            if number and not number % step:
                await asyncio.sleep(0)
            self._start(call, time.monotonic() - arrived)

    def _new_calls(self, frame: CallFrame) -> dict[int, Call]:
        if len(frame.calls) > MAX_CALLS_PER_FRAME:
            raise InvalidRequest(f"a frame may hold at most {MAX_CALLS_PER_FRAME} calls")
        calls = {}
        for call in frame.calls:
            if (call_id := call.id) in calls or call_id in self._running:
                raise InvalidRequest(f"call id {call_id} is already in use on this stream")
            calls[call_id] = call
        return calls

    def _start(self, call: Call, waited: float = 0.0) -> None:
        call_id, reservation = call.id, Reservation()
        context = context_for(call.timeout_us / 1e6, call.request_ids)
        context.deadline -= waited
        if call.traceparent:
            context.headers = ("traceparent", call.traceparent), ("tracestate", call.tracestate)
        context.wants_timings = call.wants_timings
        request = self._large_requests.pop(call_id, None) or call.request
        try:
            answer = self._handler(Incoming(call.method, request, context, reservation, call_id))
        except Exception as error:
            self._reply(call_id, error, context, reservation)
            return
        if isinstance(answer, ReplyBody):
            self._reply(call_id, answer, context, reservation)
        else:
            task = self._running[call_id] = asyncio.create_task(answer)
            task.add_done_callback(partial(self._finish, call_id, context, reservation))

    def _finish(
        self,
        call_id: int,
        context: CallContext,
        reservation: Reservation,
        task: asyncio.Task[ReplyBody],
    ) -> None:
        error = Error("the call was cancelled") if task.cancelled() else task.exception()
        if self._running.get(call_id) is not task:  # Its caller has withdrawn it, or has gone.
            reservation.give_back()
            return
        del self._running[call_id]
        outcome = error if isinstance(error, Exception) else task.result()
        self._reply(call_id, outcome, context, reservation)

    def _reply(
        self,
        call_id: int,
        outcome: ReplyBody | Exception,
        context: CallContext,
        reservation: Reservation,
    ) -> None:
        if isinstance(outcome, Exception):
            outcome.__traceback__ = None  # Its frames would keep the request alive.
        elif context.wants_timings:
            self._frame.timings[call_id].CopyFrom(Timings(**timings_of(context)))
        self._outbox.put(call_id, outcome, reservation)
        self._has_output.set()

    async def _write(self) -> None:
        while not (self._caller_is_done and self._is_idle()):
            await self._has_output.wait()
            frame, self._frame = self._frame, ReplyFrame()
            messages, reservations = self._outbox.next_frames(frame)
            if not self._outbox:
                self._has_output.clear()
                self._has_room.set()
            self._is_writing = True
            try:
                while messages:
                    await self._context.write(messages.pop(0))
                    self._frames_written += 1
            finally:
                for reservation in reservations:
                    reservation.give_back()
            self._is_writing = False

    def _is_idle(self) -> bool:
        return not (self._running or self._outbox or self._is_writing)

    async def _watch(self) -> None:
        """Ends the stream of a caller that has stopped reading, or that ignores a drain."""
        before, quiet_seconds = None, 0
        while True:
            await asyncio.sleep(1)
            now = self._frames_written, self._is_writing
            before, quiet_seconds = now, quiet_seconds + 1 if now == before else 0
            if self._is_draining and self._is_idle() and quiet_seconds >= _LINGER_SECONDS:
                return
            if self._is_writing and quiet_seconds >= _WRITE_SECONDS:
                raise Overloaded(f"the caller has read no reply for {_WRITE_SECONDS} s")
