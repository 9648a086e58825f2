"""A server's OpenTelemetry SDK."""

import asyncio
import logging
import threading
from collections.abc import Sequence
from importlib.metadata import EntryPoint

from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from shardbag.base.context import CallContext, Span
from shardbag.base.errors import Error
from shardbag.tracing.spans import SCOPE, start_in_server

log = logging.getLogger(__name__)

# The SDK would wait 30 s for a collector that hangs.
_FLUSH_SECONDS = 2.0


class ServerTracer:
    """Starts a server's spans, and exports them from a thread. `role` is `router` or `shard`."""

    def __init__(self, role: str, exporters: Sequence[EntryPoint]) -> None:
        resource = Resource.create()
        if str(resource.attributes.get(SERVICE_NAME)).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: f"shardbag-{role}"}))
        try:
            # Not the global provider, with which FastAPI would trace each lookup again, and probes.
            self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
            for exporter in exporters:
                self._provider.add_span_processor(BatchSpanProcessor(exporter.load()()))
        except (ValueError, OSError) as error:
            raise Error(f"cannot trace as the OTEL_* variables ask: {error}") from None
        self._tracer, self._name = self._provider.get_tracer(SCOPE), f"shardbag.{role}"
        log.info("exporting traces with %s", ", ".join(each.name for each in exporters))

    def start(self, context: CallContext) -> Span:
        return start_in_server(self._tracer, self._name, context)

    async def close(self) -> None:
        """Send the spans that are left, if the collector takes them soon."""
        flush = threading.Thread(target=self._provider.shutdown, daemon=True)
        flush.start()
        await asyncio.to_thread(flush.join, _FLUSH_SECONDS)
        if flush.is_alive():
            log.warning("the last spans were not exported within %g s", _FLUSH_SECONDS)
