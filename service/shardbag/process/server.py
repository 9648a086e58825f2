"""The life of a router or shard process: listen, become ready, and drain on a signal."""

import asyncio
import gc
import logging
import math
import select
from collections.abc import Callable, Collection, Coroutine, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Gauge, ProcessCollector, disable_created_metrics

from shardbag.process.http import HttpServer, make_app
from shardbag.process.ports import allow_open_files, listen
from shardbag.process.recorder import RequestRecorder
from shardbag.process.rpc import RpcServer
from shardbag.process.settings import Settings
from shardbag.process.signals import on_stop_signals
from shardbag.tracing.environment import open_tracer
from shardbag.transport.addresses import Address
from shardbag.transport.admission import AdmissionQueue
from shardbag.transport.channels import SHARD_STREAM
from shardbag.transport.responder import Handler

log = logging.getLogger(__name__)

# A rolling restart stops a replica as soon as its twin is ready, which routers and direct clients
# take up to a second to learn. Clients of routers need no such time: they wait for a connection.
_HANDOVER_SECONDS = 1.5
_EXPIRY_METRIC = "shardbag_certificate_expiry_timestamp_seconds"
# Beside callers' connections: data files, connections to shards or storage, and probes.
_OTHER_FILES = 4096
# A shard sends the timings of a call this slow unasked, for the router's line about the lookup.
_REPORTED_FROM_SECONDS = 0.01


class Server:
    """Make it on the event loop. Both ports are bound at once, and served from `run` on."""

    def __init__(
        self,
        name: str,
        settings: Settings,
        *,
        metric_prefix: str,
        stream_path: str,
        unary: Mapping[str, int],
        handler: Handler,
        max_request_bytes: int,
        why_unready: Callable[[], str],
        model_names: Callable[[], Collection[str]] = tuple,
    ) -> None:
        self._settings, self._why_starting = settings, why_unready
        self.is_ready = asyncio.Event()
        self.is_stopping = False
        self._is_shard = stream_path == SHARD_STREAM
        self._drain_delay = settings.drain_delay_seconds
        self._stop = asyncio.Event()
        self._failure: BaseException | None = None
        self._tasks: set[asyncio.Task[None]] = set()

        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        ProcessCollector(namespace="shardbag", registry=self.registry)
        ready = Gauge(f"{metric_prefix}_ready", "1 while /readyz is 200.", registry=self.registry)
        ready.set_function(lambda: not self.why_unready())
        self.admission = AdmissionQueue(
            name, settings.max_queued_requests, settings.max_queued_bytes
        )
        self._tracer = open_tracer("shard" if self._is_shard else "router")
        self.recorder = RequestRecorder(
            metric_prefix,
            self.registry,
            self.admission,
            settings.slow_seconds,
            model_names,
            start_span=self._tracer.start if self._tracer else None,
            report_from=_REPORTED_FROM_SECONDS if self._is_shard else math.inf,
        )

        self.app = make_app(self.registry, self.why_unready)
        self._listener = listen(settings.host, settings.http_port, "--http-port")
        self._http_poll = select.poll()
        self._http_poll.register(self._listener, select.POLLIN)
        self.http_address = Address(settings.host, self._listener.getsockname()[1])
        self.rpc = RpcServer(settings, stream_path, unary, handler, max_request_bytes)
        self.address = Address(settings.host, self.rpc.port)
        allow_open_files(2 * settings.max_connections + _OTHER_FILES)
        if (certificates := self.rpc.certificates) is not None:
            name, text = _EXPIRY_METRIC, "When the certificate that is being served expires."
            Gauge(name, text, registry=self.registry).set_function(lambda: certificates.expires_at)

    def has_unaccepted_http(self) -> bool:
        """Whether HTTP connections are waiting in the kernel."""
        return bool(self._http_poll.poll(0))

    def stop(self, failure: BaseException | None = None) -> None:
        """Drain and end. With a failure, `run` then raises it."""
        if not self.is_stopping:
            self.is_stopping, self._failure = True, failure
            self._stop.set()

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Run something for as long as the server does. Its failure stops the server."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._task_ended)

    async def run(self) -> None:
        on_stop_signals(self._signalled)
        await self.rpc.start()
        http = HttpServer(self.app, self._listener, self._settings, self.rpc.certificates)
        if self.rpc.certificates is not None:
            self.spawn(self.rpc.certificates.watch())
        log.info("listening: gRPC on %s, HTTP on %s", self.address, self.http_address)
        self.spawn(self._report_ready())
        await self._stop.wait()

        await self.rpc.set_ready(False)
        if self._failure is None:
            log.info("draining")
            await asyncio.sleep(self._drain_delay)
        await self.rpc.drain(self._settings.drain_seconds)
        await http.stop()
        for task in self._tasks:
            task.cancel()
        flush = [self._tracer.close()] if self._tracer else []
        await asyncio.gather(*self._tasks, *flush, return_exceptions=True)
        if self._failure is not None:
            raise self._failure

    def _signalled(self) -> None:
        if self._is_shard and self.is_ready.is_set() and self.rpc.has_streams:
            self._drain_delay = max(self._drain_delay, _HANDOVER_SECONDS)
        self.stop()

    def why_unready(self) -> str:
        if self.is_stopping:
            return "shutting down"
        return "" if self.is_ready.is_set() else self._why_starting() or "starting"

    async def _report_ready(self) -> None:
        await self.is_ready.wait()
        await self.rpc.set_ready(not self.is_stopping)
        gc.freeze()  # A full collection of all that torch imports would pause every request.
        log.info("ready")

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception() is not None:
            self.stop(task.exception())
