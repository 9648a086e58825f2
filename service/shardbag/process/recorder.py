"""Counts every request once, and logs the ones that failed or were slow."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Gauge

from shardbag.process.instruments import SECONDS, Histogram
from shardbag.transport.admission import AdmissionQueue
from shardbag.transport.status import OUTCOMES, message_of, outcome_of

log = logging.getLogger(__name__)

_LINES_PER_SECOND = 20
_IDS_PER_LINE = 256


class RequestRecorder:
    def __init__(
        self, prefix: str, registry: CollectorRegistry, admission: AdmissionQueue, slow: float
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
            ("queued_requests", "Requests held now.", lambda: admission.requests),
            (
                "queued_bytes",
                "Bytes of the requests held now, with replies.",
                lambda: admission.bytes,
            ),
            ("max_queued_requests", "The limit on requests held.", lambda: admission.max_requests),
            ("max_queued_bytes", "The limit on bytes held.", lambda: admission.max_bytes),
        ):
            Gauge(f"{prefix}_{name}", text, registry=registry).set_function(read)
        self._slow_seconds = slow
        self._second = self._lines = self._unlogged = 0

    def succeeded(self, started: float, request_ids: Sequence[str], count: int = 1) -> None:
        seconds = time.monotonic() - started
        self._requests["ok"].inc(count)
        self._seconds.observe(seconds)
        if seconds >= self._slow_seconds:
            self._log("slow request", "ok", seconds, request_ids)

    def failed(
        self, started: float, request_ids: Sequence[str], error: BaseException, count: int = 1
    ) -> None:
        seconds, outcome = time.monotonic() - started, outcome_of(error)
        self._requests[outcome].inc(count)
        if outcome != "cancelled":
            cause = error if outcome == "internal" else None
            self._log(f"request failed: {message_of(error)}", outcome, seconds, request_ids, cause)
        elif seconds >= self._slow_seconds:
            self._log("slow request, given up by its caller", outcome, seconds, request_ids)

    @contextmanager
    def counting_failure(self, request_ids: Sequence[str]) -> Iterator[None]:
        """For work on a request before it is run."""
        started = time.monotonic()
        try:
            yield
        except BaseException as error:
            self.failed(started, request_ids, error)
            raise

    def _log(
        self,
        message: str,
        outcome: str,
        seconds: float,
        request_ids: Sequence[str],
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
            "request_ids": [name[:128] for name in request_ids[:_IDS_PER_LINE]],
            "outcome": outcome,
            "seconds": round(seconds, 6),
        }
        if self._unlogged:
            fields["unlogged_before"], self._unlogged = self._unlogged, 0
        level = logging.WARNING if cause is None else logging.ERROR
        log.log(level, "%s", message, exc_info=cause, extra={"fields": fields})
