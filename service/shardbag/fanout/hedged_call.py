"""One call, answered by whichever replica can: load balancing, retries and hedging."""

import asyncio
import time
from collections.abc import Callable, Sequence

from shardbag.base.errors import (
    DeadlineExceeded,
    Error,
    InvalidRequest,
    NotFound,
    Overloaded,
    Unavailable,
)
from shardbag.request.request import check_limit
from shardbag.transport.connection import Connection, ConnectionLost, Outgoing, Received
from shardbag.v1.stream_pb2 import METHOD_LOOKUP, METHOD_POOL

_MIN_HEDGE_SECONDS = 0.025
_HEDGE_AFTER_MEANS = 4
_EARNED_PER_CALL, _MAX_SAVED = 0.1, 20.0
# Questions about the model and the cluster are answered even in an overload.
_BOUNDED_METHODS = (METHOD_LOOKUP, METHOD_POOL)


class RetryBudget:
    """Lets hedges, and retries after an overload, add at most a tenth to the load."""

    def __init__(self, on_retry: Callable[[str], None] = lambda reason: None) -> None:
        self.on_retry = on_retry
        self._saved = _MAX_SAVED
        self._mean_seconds = 0.0
        self._mean_bytes = 1.0

    def record(self, seconds: float, request_bytes: int) -> None:
        self._saved = min(self._saved + _EARNED_PER_CALL, _MAX_SAVED)
        self._mean_seconds += (seconds - self._mean_seconds) / 16
        self._mean_bytes += (request_bytes - self._mean_bytes) / 16

    def spend(self) -> bool:
        if self._saved < 1:
            return False
        self._saved -= 1
        return True

    def hedge_delay(self, request_bytes: int) -> float:
        """How long a call of this size may take before it counts as slow."""
        usual = self._mean_seconds * max(1.0, request_bytes / self._mean_bytes)
        return max(_MIN_HEDGE_SECONDS, _HEDGE_AFTER_MEANS * usual)


class HedgedCall:
    """One call, sent to the least busy replica, and to another if that one fails or is slow.

    It tries each replica at most once. Whoever awaits `answer` must `cancel` it afterwards.
    """

    def __init__(
        self, replicas: Callable[[], Sequence[Connection]], call: Outgoing, budget: RetryBudget
    ) -> None:
        self._replicas, self._call, self._budget = replicas, call, budget
        loop = asyncio.get_running_loop()
        self.answer: asyncio.Future[Received] = loop.create_future()
        self.seconds = 0.0
        self._started = time.monotonic()
        self._tried: list[Connection] = []
        self._open: dict[Connection, int] = {}
        self._hedge_timer: asyncio.TimerHandle | None = None
        untried = self._untried()
        if not untried:
            self.answer.set_exception(ConnectionLost("no connection is open"))
            return
        self._send(untried)
        if len(untried) > 1:
            self._hedge_timer = loop.call_later(budget.hedge_delay(len(call.request)), self._hedge)

    def cancel(self) -> None:
        self.answer.cancel()
        self._withdraw()

    def answered(self, connection: Connection, received: Received) -> None:
        del self._open[connection]
        self.seconds = time.monotonic() - self._started
        self._budget.record(self.seconds, len(self._call.request))
        self._withdraw()
        if not self.answer.done():
            self.answer.set_result(received)

    def failed(self, connection: Connection, error: Error) -> None:
        self._open.pop(connection, None)
        if not isinstance(error, InvalidRequest | NotFound | DeadlineExceeded):
            # Moving away from a lost replica adds no load, so it needs no budget.
            is_lost = isinstance(error, Unavailable)
            if self._has_responsive_attempt() or self._retry(
                "failover" if is_lost else "refused", is_lost
            ):
                return
            if self._open and is_lost:
                return
        self._withdraw()
        if not self.answer.done():
            self.answer.set_exception(type(error)(*error.args))

    def stalled(self) -> None:
        if not self._has_responsive_attempt():
            self._retry("stalled", is_free=True)

    def _hedge(self) -> None:
        if len(self._open) == 1:
            self._retry("hedge", is_free=False)

    def _has_responsive_attempt(self) -> bool:
        return any(not connection.is_stalled for connection in self._open)

    def _retry(self, reason: str, is_free: bool) -> bool:
        untried = self._untried()
        if reason != "failover":
            untried = [connection for connection in untried if not connection.is_stalled]
        if self.answer.done() or not untried or not (is_free or self._budget.spend()):
            return False
        self._budget.on_retry(reason)
        self._send(untried)
        return True

    def _untried(self) -> list[Connection]:
        return [each for each in self._replicas() if each.ended is None and each not in self._tried]

    def _send(self, choices: list[Connection]) -> None:
        connection = choices[0] if len(choices) == 1 else min(choices, key=_preference)
        connection.last_call_at = self._started
        self._tried.append(connection)
        try:
            size, limit = len(self._call.request), connection.max_request_bytes
            check_limit(size, limit, "bytes", connection.limit_flag)
            if connection.load >= connection.max_load and self._call.method in _BOUNDED_METHODS:
                raise Overloaded(
                    f"{connection.address} is overloaded: it has yet to answer "
                    f"{connection.load} requests, twice its --max-queued-requests"
                )
        except (InvalidRequest, Overloaded) as error:
            self.failed(connection, error)
        else:
            self._open[connection] = connection.send(self._call, self)

    def _withdraw(self) -> None:
        if self._hedge_timer is not None:
            self._hedge_timer.cancel()
            self._hedge_timer = None
        while self._open:
            connection, call_id = self._open.popitem()
            connection.cancel(call_id)


def _preference(connection: Connection) -> tuple[bool, int, float]:
    return connection.is_stalled, connection.load, connection.last_call_at


async def call_any(
    replicas: Callable[[], Sequence[Connection]], call: Outgoing, budget: RetryBudget | None = None
) -> Received:
    attempt = HedgedCall(replicas, call, budget or RetryBudget())
    try:
        return await attempt.answer
    finally:
        attempt.cancel()
