"""Counts every request once, and logs the ones that failed or were slow."""

import logging
import time

from prometheus_client import CollectorRegistry, Counter, Gauge

from shardbag.base.context import CallContext
from shardbag.process.instruments import SECONDS, Histogram
from shardbag.transport.admission import AdmissionQueue
from shardbag.transport.status import OUTCOMES, message_of, outcome_of

log = logging.getLogger(__name__)

_LINES_PER_SECOND = 20
_IDS_PER_LINE = 256


class RequestRecorder:
    """A server's request metrics, and its log of failed and slow requests, at a bounded rate."""

    def __init__(
        self, prefix: str, registry: CollectorRegistry, queue: AdmissionQueue, slow: float
    ) -> None:
        requests = Counter(
            f"{prefix}_requests", "Requests, by outcome.", ["outcome"], registry=registry
        )
        self._requests = {outcome: requests.labels(outcome) for outcome in OUTCOMES}
        self._seconds = Histogram(
            registry,
            f"{prefix}_request_seconds",
            "From the arrival of a request until its answer is ready, for those that succeed.",
            SECONDS,
        ).series()
        for name, text, read in (
            ("queued_requests", "Requests held now.", lambda: queue.requests),
            ("queued_bytes", "Bytes of the requests held now, with replies.", lambda: queue.bytes),
            ("max_queued_requests", "The limit on requests held.", lambda: queue.max_requests),
            ("max_queued_bytes", "The limit on bytes held.", lambda: queue.max_bytes),
        ):
            Gauge(f"{prefix}_{name}", text, registry=registry).set_function(read)
        self._slow_seconds = slow
        self._second = self._lines = self._unlogged = 0

    def succeeded(self, context: CallContext, count: int = 1) -> None:
        seconds = time.monotonic() - context.started
        self._requests["ok"].inc(count)
        self._seconds.observe(seconds)
        if seconds >= self._slow_seconds:
            self._log("slow request", "ok", seconds, context)

    def failed(self, context: CallContext, error: BaseException, count: int = 1) -> None:
        seconds, outcome = time.monotonic() - context.started, outcome_of(error)
        self._requests[outcome].inc(count)
        if outcome != "cancelled":
            cause = error if outcome == "internal" else None
            self._log(f"request failed: {message_of(error)}", outcome, seconds, context, cause)
        elif seconds >= self._slow_seconds:
            self._log("slow request, given up by its caller", outcome, seconds, context)

    def _log(
        self,
        message: str,
        outcome: str,
        seconds: float,
        context: CallContext,
        cause: BaseException | None = None,
    ) -> None:
        # In an overload, a line for each refusal would cost more than the refusal saves.
        if (second := int(time.monotonic())) != self._second:
            self._second, self._lines = second, 0
        self._lines += 1
        if self._lines > _LINES_PER_SECOND:
            self._unlogged += 1
            return
        fields = {
            "request_ids": [name[:128] for name in context.request_ids[:_IDS_PER_LINE]],
            "outcome": outcome,
            "seconds": round(seconds, 6),
        }
        if self._unlogged:
            fields["unlogged_before"], self._unlogged = self._unlogged, 0
        level = logging.WARNING if cause is None else logging.ERROR
        log.log(level, "%s", message, exc_info=cause, extra={"fields": fields})
