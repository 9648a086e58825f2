"""Our spans, on OpenTelemetry's API."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, cast

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Link, SpanKind, StatusCode, Tracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from shardbag.base.context import CallContext, Span
from shardbag.base.timings import timings_of
from shardbag.transport.status import message_of, outcome_of

SCOPE = "shardbag"
_IDS_PER_SPAN = 16
_w3c = TraceContextTextMapPropagator()
# It follows the application's provider, even one that is set later.
_client_tracer = trace.get_tracer(SCOPE)


def start_in_client() -> Span | None:
    """The span of a lookup, if the caller is inside a span of its own."""
    if not trace.get_current_span().get_span_context().is_valid:
        return None
    return _Span(_client_tracer, _client_tracer.start_span("shardbag.lookup"))


def start_in_server(tracer: Tracer, name: str, context: CallContext) -> Span:
    """It starts when the call arrived. With no valid `traceparent`, so does a new trace."""
    carrier: dict[str, list[str]] = defaultdict(list)
    for key, value in context.headers:
        carrier[key].append(value)
    parent = _w3c.extract(carrier, Context())
    arrived = time.time_ns() - int(1e9 * (time.monotonic() - context.started))
    return _Span(tracer, tracer.start_span(name, parent, SpanKind.SERVER, start_time=arrived))


class _Span:
    """Never the current span: calls are joined, and move between tasks and threads."""

    __slots__ = ("_span", "_tracer")

    def __init__(self, tracer: Tracer, span: trace.Span) -> None:
        self._tracer, self._span = tracer, span

    @property
    def trace_id(self) -> str:
        return trace.format_trace_id(self._ids.trace_id) if self._ids.trace_flags.sampled else ""

    @property
    def _ids(self) -> trace.SpanContext:
        return self._span.get_span_context()

    def start_call(self, attributes: Mapping[str, Any]) -> Span:
        return self._child("shardbag.call", kind=SpanKind.CLIENT, attributes=attributes)

    def start_batch(self, members: Sequence[Span]) -> Span:
        """It has one parent, which is sampled if any member is. The links go both ways."""
        sampled = [each for each in cast(Sequence[_Span], members) if each._ids.trace_flags.sampled]
        parent = sampled[0] if sampled else self
        batch = parent._child("shardbag.batch", links=[Link(each._ids) for each in sampled])
        for member in sampled:
            if member._span.is_recording():
                member._span.add_link(batch._ids)
        return batch

    def headers(self) -> dict[str, str]:
        carrier: dict[str, str] = {}
        _w3c.inject(carrier, self._as_parent())
        return carrier

    def end(self, error: BaseException | None = None, context: CallContext | None = None) -> None:
        span = self._span
        if span.is_recording():
            span.set_attribute("shardbag.outcome", "ok" if error is None else outcome_of(error))
            if isinstance(error, Exception):
                span.set_attribute("error.type", type(error).__name__)
                span.set_status(StatusCode.ERROR, message_of(error))
            if context is not None:
                span.set_attributes(_attributes_of(context))
        span.end()

    def _child(self, name: str, **options: Any) -> "_Span":
        return _Span(self._tracer, self._tracer.start_span(name, self._as_parent(), **options))

    def _as_parent(self) -> Context:
        return trace.set_span_in_context(self._span, Context())


def _attributes_of(context: CallContext) -> dict[str, Any]:
    stages = timings_of(context)["stages"]
    attributes = {f"shardbag.stage.{name}": seconds for name, seconds in stages.items()}
    # Text that is not valid UTF-8 would make the exporter drop every span that goes with this one.
    names = [name[:128].encode(errors="replace") for name in context.request_ids[:_IDS_PER_SPAN]]
    attributes["shardbag.request_ids"] = [name.decode() for name in names]
    attributes["shardbag.lookups"] = len(context.request_ids)
    if context.model:
        attributes["shardbag.model"] = context.model
    return attributes
