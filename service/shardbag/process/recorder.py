"""Counts and traces every request once, and logs the ones that failed or were slow."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Gauge, Metric
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from shardbag.base.context import CallContext, Span
from shardbag.base.timings import slowest_shard_call, timings_of
from shardbag.process.instruments import SECONDS, Histogram
from shardbag.transport.admission import AdmissionQueue
from shardbag.transport.status import OUTCOMES, message_of, outcome_of

log = logging.getLogger(__name__)

_LINES_PER_SECOND = 20
_IDS_PER_LINE = 256


class RequestRecorder(Collector):
    """A server's request metrics, and its log of failed and slow requests, at a bounded rate.

    `start_span` is None unless the server traces. A request that succeeds after `report_from`
    seconds has its timings sent with its reply.
    """

    def __init__(
        self,
        prefix: str,
        registry: CollectorRegistry,
        queue: AdmissionQueue,
        slow: float,
        model_names: Callable[[], Collection[str]],
        *,
        start_span: Callable[[CallContext], Span] | None,
        report_from: float,
    ) -> None:
        self._start_span, self._report_from = start_span, report_from
        self._prefix, self._model_names = prefix, model_names
        self._requests: dict[str, dict[str, int]] = defaultdict(lambda: dict.fromkeys(OUTCOMES, 0))
        """By model, and by outcome. A request that was for no served model counts under ""."""
        registry.register(self)
        self._seconds = Histogram(
            registry,
            f"{prefix}_request_seconds",
            "From the arrival of a request until its answer is ready, for those that succeed.",
            SECONDS,
            "model",
        )
        for name, text, read in (
            ("queued_requests", "Requests held now.", lambda: queue.requests),
            ("queued_bytes", "Bytes of the requests held now, with replies.", lambda: queue.bytes),
            ("max_queued_requests", "The limit on requests held.", lambda: queue.max_requests),
            ("max_queued_bytes", "The limit on bytes held.", lambda: queue.max_bytes),
        ):
            Gauge(f"{prefix}_{name}", text, registry=registry).set_function(read)
        self._slow_seconds = slow
        self._second = self._lines = self._unlogged = 0

    def describe(self) -> list[Metric]:
        return []  # So that registering does not collect.

    def collect(self) -> Iterator[Metric]:
        """Each served model has its series from the start, and a removed one loses them."""
        names = set(self._model_names()) or {""}
        names |= self._requests.keys() & {""}
        for gone in self._requests.keys() - names:
            del self._requests[gone]
        self._seconds.keep_only(names)
        family = CounterMetricFamily(
            f"{self._prefix}_requests", "Requests, by outcome.", labels=["model", "outcome"]
        )
        for name in sorted(names):
            for outcome, count in self._requests.get(name, dict.fromkeys(OUTCOMES, 0)).items():
                family.add_metric([name, outcome], count)
        yield family

    def started(self, context: CallContext) -> None:
        """Only a request that makes calls of its own needs its span before it ends."""
        if self._start_span is not None:
            context.span = self._start_span(context)

    def end_span(self, context: CallContext, error: BaseException | None = None) -> None:
        if self._start_span is not None:
            context.span = context.span or self._start_span(context)
            context.span.end(error, context)

    def succeeded(self, context: CallContext, count: int = 1) -> None:
        seconds = time.monotonic() - context.started
        self._requests[context.model]["ok"] += count
        self._seconds.series(context.model).observe(seconds)
        if self._start_span is not None:
            self.end_span(context)
        if seconds >= self._report_from:
            context.wants_timings = True
        if seconds >= self._slow_seconds:
            self._log("slow request", "ok", seconds, context)

    def failed(self, context: CallContext, error: BaseException, count: int = 1) -> None:
        seconds, outcome = time.monotonic() - context.started, outcome_of(error)
        self._requests[context.model][outcome] += count
        self.end_span(context, error)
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
        if context.model:
            fields["model"] = context.model
        if context.span is not None and context.span.trace_id:
            fields["trace_id"] = context.span.trace_id
        if seconds >= self._slow_seconds or outcome == "deadline_exceeded":
            fields |= _where_the_time_went(context)
        if self._unlogged:
            fields["unlogged_before"], self._unlogged = self._unlogged, 0
        level = logging.WARNING if cause is None else logging.ERROR
        log.log(level, "%s", message, exc_info=cause, extra={"fields": fields})


def _where_the_time_went(context: CallContext) -> dict[str, Any]:
    timings = timings_of(context)
    stages = timings["stages"]
    slowest = max(stages, key=stages.get, default="other")
    # Its `seconds` replace those of a moment ago, so that the stages add up to them.
    fields = {"seconds": timings["seconds"], "slowest_stage": slowest, "stages": stages}
    if (call := slowest_shard_call(timings)) is not None:
        del call["calls"]
        fields |= {"slowest_shard": call.pop("shard"), "slowest_call": call}
    return fields
