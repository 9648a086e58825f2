"""Runs several shard processes so that, to probes and signals, they are one."""

import asyncio
import logging
from collections.abc import Mapping, Sequence

from fastapi import FastAPI, Response

from shardbag.base.errors import Error
from shardbag.process.certificates import Certificates
from shardbag.process.children import Child
from shardbag.process.http import HttpServer, Json
from shardbag.process.ports import listen
from shardbag.process.settings import Settings
from shardbag.process.signals import on_stop_signals
from shardbag.transport.addresses import Address

log = logging.getLogger(__name__)

# Within the time that the chart gives a liveness probe, so that its failure names the process.
_ANSWER_SECONDS = 4.5


class Supervisor:
    """Ready while all of its children are, and alive while all answer. It serves only probes.

    If one ends, it ends the rest and fails. Restarts are left to whatever started it.
    """

    def __init__(self, commands: Mapping[str, Sequence[str]], settings: Settings) -> None:
        """`commands` has the arguments of each child, by its name."""
        self._commands, self._settings = commands, settings
        self._children: dict[str, Child] = {}
        self._stop = asyncio.Event()

    async def run(self) -> None:
        settings, tls = self._settings, self._settings.security.tls
        certificates = None if tls is None else Certificates(tls, settings.security.mutual_tls)
        listener = listen(settings.host, settings.http_port, "--http-port")
        on_stop_signals(self._stop.set)
        http = HttpServer(self._app(), listener, settings, certificates)
        renewal = certificates and asyncio.create_task(certificates.watch())
        log.info("listening: probes on %s", Address(settings.host, listener.getsockname()[1]))
        try:
            await self._run_children()
        finally:
            if renewal:
                renewal.cancel()
            await http.stop()

    async def _run_children(self) -> None:
        self._children = {name: Child(command) for name, command in self._commands.items()}
        ends = {name: asyncio.create_task(child.follow()) for name, child in self._children.items()}
        signalled = asyncio.create_task(self._stop.wait())
        try:
            await asyncio.wait([signalled, *ends.values()], return_when=asyncio.FIRST_COMPLETED)
            if not self._stop.is_set():
                raise self._failure(next(name for name, end in ends.items() if end.done()))
            for child in self._children.values():
                child.process.terminate()
            drain = self._settings.drain_delay_seconds + self._settings.drain_seconds
            await asyncio.wait(ends.values(), timeout=drain)
        finally:
            self._stop.set()
            for end in ends.values():
                end.cancel()
            await asyncio.wait([signalled, *ends.values()])
        for name, child in self._children.items():
            # One that was not yet listening had no handler for the signal.
            if child.process.returncode and "port" in child.news:
                raise self._failure(name)

    def _failure(self, name: str) -> Error:
        child = self._children[name]
        return Error(f"{name}: {child.news.get('error') or f'it {child.ending}'}")

    def _app(self) -> FastAPI:
        app = FastAPI(openapi_url=None)

        @app.get("/healthz")
        async def healthz() -> Response:
            return _verdict(await self._problems(must_be_ready=False), "ok")

        @app.get("/readyz")
        async def readyz() -> Response:
            if self._stop.is_set():
                return _verdict(["shutting down"], "ready")
            return _verdict(await self._problems(must_be_ready=True), "ready")

        @app.get("/metrics")
        async def metrics() -> Response:
            text = "# Each shard process has its metrics on its own HTTP port, after this one.\n"
            return Response(text, media_type="text/plain")

        return app

    async def _problems(self, must_be_ready: bool) -> list[str]:
        async def problem(child: Child) -> str:
            if "port" not in child.news:
                return "starting"
            try:
                async with asyncio.timeout(_ANSWER_SECONDS):
                    why = await child.why_unready()
            except TimeoutError:
                return "it does not answer"
            return why if must_be_ready else ""

        found = await asyncio.gather(*map(problem, self._children.values()))
        return [f"{name}: {why}" for name, why in zip(self._children, found, strict=True) if why]


def _verdict(problems: Sequence[str], status: str) -> Response:
    return Json({"error": "; ".join(problems)}, 503) if problems else Json({"status": status})
