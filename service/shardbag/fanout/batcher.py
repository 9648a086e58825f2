"""Sends concurrent requests as one, and holds each to its own deadline."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

from shardbag.base.context import CallContext, join_contexts
from shardbag.base.errors import DeadlineExceeded, Error, NotFound, Overloaded, Unauthenticated
from shardbag.request.combine import separate
from shardbag.request.pooled import Pooled
from shardbag.request.request import Request, Signature
from shardbag.transport.connection import ConnectionLost, Misrouted

# The work budget of a batch. Past it, a message's fixed cost no longer matters.
MAX_BAGS = 16_384
MAX_IDS = 131_072
# With this many batches of a signature in flight, requests wait for each other.
MAX_IN_FLIGHT = 2
# A batch that fails is sent again as this many smaller ones, and so on until the fault is found.
RETRY_SPLIT = 4
MAX_RETRIES_IN_FLIGHT = 16

R = TypeVar("R", bound=Request)


class _Waiter:
    """One caller's request, from its arrival until it is answered, expires or is given up."""

    __slots__ = ("answer", "batch", "context", "request")

    def __init__(self, request: Any, context: CallContext, answer: asyncio.Future[Pooled]) -> None:
        self.request, self.context, self.answer = request, context, answer
        self.batch: _SentBatch | None = None

    def settle(self, outcome: Pooled | Exception) -> None:
        if self.answer.done():
            return
        if isinstance(outcome, Pooled):
            self.answer.set_result(outcome)
        else:
            self.answer.set_exception(outcome)

    def expire(self) -> None:
        self.settle(DeadlineExceeded(f"no answer came within {self.context.seconds:.2g} s"))


class _SentBatch:
    """A batch on its way. It is cancelled once nobody waits for it."""

    __slots__ = ("task", "waiting")

    def __init__(self, task: asyncio.Task[None], waiting: int) -> None:
        self.task, self.waiting = task, waiting


class _Queue:
    """The requests of one signature that wait to be sent, and its batches in flight."""

    __slots__ = ("bags", "ids", "in_flight", "is_scheduled", "signature", "waiters")

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.waiters: dict[_Waiter, None] = {}
        self.bags = self.ids = self.in_flight = 0
        self.is_scheduled = False


class Batcher(Generic[R]):
    """Joins requests of one signature with `combine`, and answers each such batch with `run`.

    Requests wait for each other only while earlier batches are in flight. A bad request fails
    only itself. Make it on the event loop.
    """

    def __init__(
        self, run: Callable[[R, CallContext], Awaitable[Pooled]], combine: Callable[[list[R]], R]
    ) -> None:
        self._run, self._combine, self._loop = run, combine, asyncio.get_running_loop()
        self._queues: dict[Signature, _Queue] = {}
        self._waiters: set[_Waiter] = set()
        # One timer for the soonest deadline costs far less than one for each request.
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = math.inf
        self._to_retry: deque[list[_Waiter]] = deque()
        self._retries_in_flight = 0
        self._max_retries = MAX_RETRIES_IN_FLIGHT

    def close(self, why: Error) -> None:
        self._set_alarm(math.inf)
        for waiter in self._waiters:
            waiter.settle(_copy(why))

    async def lookup(self, request: R, context: CallContext) -> Pooled:
        waiter = _Waiter(request, context, self._loop.create_future())
        if context.deadline < self._alarm_at:
            self._set_alarm(context.deadline)
        bags, queue = request.num_bags, None
        if 0 < bags <= MAX_BAGS // 2 and request.num_ids <= MAX_IDS // 2 and _can_join(request):
            queue = self._join_queue(waiter, bags)
        else:
            self._send([waiter])
        self._waiters.add(waiter)
        try:
            return await waiter.answer
        finally:
            self._waiters.remove(waiter)
            if (batch := waiter.batch) is not None:
                waiter.batch = None
                batch.waiting -= 1
                if not batch.waiting:
                    batch.task.cancel()
            elif queue is not None:
                queue.waiters.pop(waiter, None)
            del waiter  # A failure's traceback leads here, and would keep the request in a cycle.

    def _set_alarm(self, moment: float) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        self._alarm, self._alarm_at = None, moment
        if moment < math.inf:
            self._alarm = self._loop.call_later(moment - time.monotonic(), self._expire)

    def _expire(self) -> None:
        now, soonest = time.monotonic(), math.inf
        for waiter in self._waiters:
            if waiter.context.deadline <= now:
                waiter.expire()
            elif waiter.context.deadline < soonest:
                soonest = waiter.context.deadline
        # The pause keeps these scans a small part of the work, however many wait.
        self._set_alarm(max(soonest, now + 0.001 + 1e-6 * len(self._waiters)))

    def _join_queue(self, waiter: _Waiter, bags: int) -> _Queue:
        signature, ids = waiter.request.signature(), waiter.request.num_ids
        if (queue := self._queues.get(signature)) is None:
            queue = self._queues[signature] = _Queue(signature)
        if queue.bags + bags > MAX_BAGS or queue.ids + ids > MAX_IDS:
            self._send_queue(queue)  # A full batch gains nothing by waiting.
        queue.waiters[waiter] = None
        queue.bags += bags
        queue.ids += ids
        if not queue.is_scheduled and queue.in_flight < MAX_IN_FLIGHT:
            # Callers that were woken together all get to join before the loop comes round.
            queue.is_scheduled = True
            self._loop.call_soon(self._flush, queue)
        return queue

    def _flush(self, queue: _Queue) -> None:
        queue.is_scheduled = False
        if queue.in_flight < MAX_IN_FLIGHT:
            self._send_queue(queue)
        if not queue.in_flight:
            del self._queues[queue.signature]

    def _send_queue(self, queue: _Queue) -> None:
        waiters, queue.waiters, queue.bags, queue.ids = list(queue.waiters), {}, 0, 0
        if waiters:
            queue.in_flight += 1
            self._send(waiters).add_done_callback(lambda _: self._batch_ended(queue))

    def _send(self, waiters: list[_Waiter], is_retry: bool = False) -> asyncio.Task[None]:
        batch = _SentBatch(self._loop.create_task(self._run_batch(waiters, is_retry)), len(waiters))
        for waiter in waiters:
            waiter.batch = batch
        return batch.task

    def _batch_ended(self, queue: _Queue) -> None:
        queue.in_flight -= 1
        if not queue.is_scheduled:
            self._flush(queue)

    async def _run_batch(self, waiters: list[_Waiter], is_retry: bool) -> None:
        try:
            if len(waiters) == 1:
                waiters[0].settle(await self._run(waiters[0].request, waiters[0].context))
                return
            requests = [waiter.request for waiter in waiters]
            context = join_contexts([waiter.context for waiter in waiters])
            try:
                pooled = await self._run(self._combine(requests), context)
            except BaseException as error:
                if context.span is not None:
                    context.span.end(error, context)
                raise
            if context.span is not None:
                context.span.end(None, context)
            if pooled.missing:  # The lost shard may not matter to all of them.
                self._retry(waiters, RETRY_SPLIT)
                return
            for waiter, answer in zip(waiters, separate(pooled, requests), strict=True):
                waiter.settle(answer)
        except Exception as error:
            if is_retry and isinstance(error, Overloaded) and self._retries_in_flight > 1:
                # Our own retries may have filled the server's queue, so send fewer at a time.
                self._max_retries = max(1, min(self._max_retries, self._retries_in_flight) - 1)
                self._retry(waiters, 1)
            elif len(waiters) > 1 and may_concern_only_some(error):
                self._retry(waiters, RETRY_SPLIT)
            else:
                for waiter in waiters:
                    waiter.settle(_copy(error))

    def _retry(self, waiters: list[_Waiter], split: int) -> None:
        """In the end a bad request is sent alone, so its error counts samples as its caller did."""
        for waiter in waiters:
            waiter.batch = waiter.context.batch = None
        size = -(-len(waiters) // split)
        self._to_retry.extend(waiters[at : at + size] for at in range(0, len(waiters), size))
        self._send_retries()

    def _send_retries(self) -> None:
        while self._to_retry and self._retries_in_flight < self._max_retries:
            if waiters := [w for w in self._to_retry.popleft() if not w.answer.done()]:
                self._retries_in_flight += 1
                self._send(waiters, is_retry=True).add_done_callback(self._retry_ended)
        if not self._retries_in_flight:
            self._max_retries = MAX_RETRIES_IN_FLIGHT

    def _retry_ended(self, _task: asyncio.Task[None]) -> None:
        self._retries_in_flight -= 1
        self._send_retries()


def _can_join(request: Request) -> bool:
    return not request.is_variable or all(part.batch_size for part in request.parts)


def may_concern_only_some(error: BaseException) -> bool:
    """Whether some members of a batch that failed in this way might succeed without the others."""
    concerns_all = ConnectionLost | DeadlineExceeded | NotFound | Overloaded | Unauthenticated
    return isinstance(error, Exception) and not isinstance(error, concerns_all | Misrouted)


def _copy(error: Exception) -> Exception:
    """Each caller gets an error of its own, without the frames that hold the batch's arrays."""
    return type(error)(*error.args) if isinstance(error, Error) else error
