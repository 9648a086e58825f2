"""Sends concurrent requests as one, without delaying them, and holds each to its own deadline."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable

from shardbag.base.errors import DeadlineExceeded, Error, NotFound, Overloaded, Unauthenticated
from shardbag.request.combine import combine, separate
from shardbag.request.pooled import Pooled
from shardbag.request.request import Request, Signature
from shardbag.transport.connection import ConnectionLost

# The work budget of a batch. Past it, a message's fixed cost no longer matters.
MAX_BAGS = 16_384
MAX_IDS = 131_072
# With this many batches of a signature in flight, requests wait for each other.
MAX_IN_FLIGHT = 2
# A batch that fails is sent again in this many parts, and so on until the fault is found.
RETRY_PARTS = 4
MAX_RETRIES_IN_FLIGHT = 16

Run = Callable[[Request, float], Awaitable[Pooled]]


class _Waiter:
    __slots__ = ("answer", "deadline", "flight", "request", "seconds")

    def __init__(self, request: Request, deadline: float, answer: asyncio.Future[Pooled]) -> None:
        self.request, self.deadline, self.answer = request, deadline, answer
        self.seconds = deadline - time.monotonic()
        self.flight: _Flight | None = None

    def settle(self, outcome: Pooled | Exception) -> None:
        if self.answer.done():
            return
        if isinstance(outcome, Pooled):
            self.answer.set_result(outcome)
        else:
            self.answer.set_exception(outcome)

    def expire(self) -> None:
        self.settle(DeadlineExceeded(f"no answer came within {max(self.seconds, 0):.2g} s"))


class _Flight:
    """A batch on its way. It is cancelled once nobody waits for it."""

    __slots__ = ("task", "waiting")

    def __init__(self, task: asyncio.Task[None], waiting: int) -> None:
        self.task, self.waiting = task, waiting


class _Lane:
    """The requests of one signature."""

    __slots__ = ("bags", "ids", "in_flight", "is_scheduled", "queue", "signature")

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.queue: dict[_Waiter, None] = {}
        self.bags = self.ids = self.in_flight = 0
        self.is_scheduled = False


class Batcher:
    """Make it on the event loop."""

    def __init__(self, run: Run) -> None:
        self._run, self._loop = run, asyncio.get_running_loop()
        self._lanes: dict[Signature, _Lane] = {}
        self._waiters: set[_Waiter] = set()
        # One timer for the soonest deadline costs far less than one for each request.
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = math.inf
        self._parts_to_retry: deque[list[_Waiter]] = deque()
        self._retries_in_flight = 0
        self._max_retries = MAX_RETRIES_IN_FLIGHT

    def close(self, why: Error) -> None:
        self._set_alarm(math.inf)
        for waiter in self._waiters:
            waiter.settle(_copy(why))

    async def lookup(self, request: Request, deadline: float) -> Pooled:
        waiter = _Waiter(request, deadline, self._loop.create_future())
        if deadline < self._alarm_at:
            self._set_alarm(deadline)
        bags, lane = request.num_bags, None
        if (
            0 < bags <= MAX_BAGS // 2
            and request.num_ids <= MAX_IDS // 2
            and not request.is_variable
        ):
            lane = self._join_lane(waiter, bags)
        else:
            self._launch([waiter])
        self._waiters.add(waiter)
        try:
            return await waiter.answer
        finally:
            self._waiters.remove(waiter)
            if (flight := waiter.flight) is not None:
                waiter.flight = None
                flight.waiting -= 1
                if not flight.waiting:
                    flight.task.cancel()
            elif lane is not None:
                lane.queue.pop(waiter, None)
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
            if waiter.deadline <= now:
                waiter.expire()
            elif waiter.deadline < soonest:
                soonest = waiter.deadline
        # The pause keeps these scans a small part of the work, however many wait.
        self._set_alarm(max(soonest, now + 0.001 + 1e-6 * len(self._waiters)))

    def _join_lane(self, waiter: _Waiter, bags: int) -> _Lane:
        signature, ids = waiter.request.signature(), waiter.request.num_ids
        if (lane := self._lanes.get(signature)) is None:
            lane = self._lanes[signature] = _Lane(signature)
        if lane.bags + bags > MAX_BAGS or lane.ids + ids > MAX_IDS:
            self._send_queue(lane)  # A full batch gains nothing by waiting.
        lane.queue[waiter] = None
        lane.bags += bags
        lane.ids += ids
        if not lane.is_scheduled and lane.in_flight < MAX_IN_FLIGHT:
            # Callers that were woken together all get to join before the loop comes round.
            lane.is_scheduled = True
            self._loop.call_soon(self._flush, lane)
        return lane

    def _flush(self, lane: _Lane) -> None:
        lane.is_scheduled = False
        if lane.in_flight < MAX_IN_FLIGHT:
            self._send_queue(lane)
        if not lane.in_flight:
            del self._lanes[lane.signature]

    def _send_queue(self, lane: _Lane) -> None:
        waiters, lane.queue, lane.bags, lane.ids = list(lane.queue), {}, 0, 0
        if waiters:
            lane.in_flight += 1
            self._launch(waiters).add_done_callback(lambda _: self._landed(lane))

    def _launch(self, waiters: list[_Waiter], is_retry: bool = False) -> asyncio.Task[None]:
        flight = _Flight(self._loop.create_task(self._fly(waiters, is_retry)), len(waiters))
        for waiter in waiters:
            waiter.flight = flight
        return flight.task

    def _landed(self, lane: _Lane) -> None:
        lane.in_flight -= 1
        if not lane.is_scheduled:
            self._flush(lane)

    async def _fly(self, waiters: list[_Waiter], is_retry: bool) -> None:
        try:
            if len(waiters) == 1:
                waiters[0].settle(await self._run(waiters[0].request, waiters[0].deadline))
                return
            requests = [waiter.request for waiter in waiters]
            pooled = await self._run(combine(requests), max([each.deadline for each in waiters]))
            if pooled.missing:  # The lost shard may not matter to all of them.
                self._retry(waiters, RETRY_PARTS)
                return
            for waiter, answer in zip(waiters, separate(pooled, requests), strict=True):
                waiter.settle(answer)
        except Exception as error:
            if is_retry and isinstance(error, Overloaded) and self._retries_in_flight > 1:
                # Our own retries may have filled the server's queue, so send fewer at a time.
                self._max_retries = max(1, min(self._max_retries, self._retries_in_flight) - 1)
                self._retry(waiters, 1)
            elif len(waiters) > 1 and may_concern_only_some(error):
                self._retry(waiters, RETRY_PARTS)
            else:
                for waiter in waiters:
                    waiter.settle(_copy(error))

    def _retry(self, waiters: list[_Waiter], parts: int) -> None:
        """In the end a bad request is sent alone, so its error counts samples as its caller did."""
        for waiter in waiters:
            waiter.flight = None
        size = -(-len(waiters) // parts)
        self._parts_to_retry.extend(waiters[at : at + size] for at in range(0, len(waiters), size))
        self._send_retries()

    def _send_retries(self) -> None:
        while self._parts_to_retry and self._retries_in_flight < self._max_retries:
            if waiters := [w for w in self._parts_to_retry.popleft() if not w.answer.done()]:
                self._retries_in_flight += 1
                self._launch(waiters, is_retry=True).add_done_callback(self._retry_landed)
        if not self._retries_in_flight:
            self._max_retries = MAX_RETRIES_IN_FLIGHT

    def _retry_landed(self, _task: asyncio.Task[None]) -> None:
        self._retries_in_flight -= 1
        self._send_retries()


def may_concern_only_some(error: BaseException) -> bool:
    """Whether some members of a batch that failed in this way might succeed without the others."""
    concerns_all = ConnectionLost | DeadlineExceeded | NotFound | Overloaded | Unauthenticated
    return isinstance(error, Exception) and not isinstance(error, concerns_all)


def _copy(error: Exception) -> Exception:
    """Each caller gets an error of its own, without the frames that hold the batch's arrays."""
    return type(error)(*error.args) if isinstance(error, Error) else error
