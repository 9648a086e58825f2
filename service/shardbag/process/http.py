"""The HTTP side of a server: probes, metrics, credentials and errors."""

import asyncio
import json
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from shardbag.base.errors import Error, InvalidRequest, Unauthenticated, Unavailable
from shardbag.process.certificates import Certificates
from shardbag.process.http_connections import Acceptor
from shardbag.process.settings import Settings
from shardbag.transport.security import Security
from shardbag.transport.status import message_of, status_of

# `/` is a static page, whose own calls carry the token.
_PROBES, _PAGE = ("/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"), "/"


class BodyTooLarge(InvalidRequest):
    """A body past the limit, which HTTP answers with 413."""


class EncodedBody(InvalidRequest):
    """A compressed body, which HTTP answers with 415."""


class _NoRoom(Unavailable):
    """A request on a connection that is past the bound."""


_OWN_STATUSES: dict[type, int] = {BodyTooLarge: 413, EncodedBody: 415}


class Json(JSONResponse):
    """A JSON response in ASCII that ends in a newline, and never holds NaN or Infinity."""

    def render(self, content: Any) -> bytes:
        # ASCII, since a request may carry text that UTF-8 cannot encode.
        return json.dumps(content, allow_nan=False).encode() + b"\n"


def make_app(registry: CollectorRegistry, why_unready: Callable[[], str]) -> FastAPI:
    app = FastAPI(openapi_url=None, default_response_class=Json)

    @app.exception_handler(Exception)
    @app.exception_handler(Error)
    @app.exception_handler(HTTPException)
    async def explain(request: Request, error: Exception) -> Response:
        return _error_response(error)

    @app.get("/healthz")
    async def healthz() -> Response:
        return Json({"status": "ok"})

    @app.get("/readyz")
    async def readyz() -> Response:
        if why := why_unready():
            raise Unavailable(why)
        return Json({"status": "ready"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return app


def _error_response(error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return Json({"error": error.detail}, error.status_code, error.headers)
    headers = {"WWW-Authenticate": "Bearer"} if isinstance(error, Unauthenticated) else {}
    if isinstance(error, Error) and error.request_id:
        headers["X-Request-Id"] = error.request_id
    if isinstance(error, _NoRoom):
        headers["Connection"] = "close"
    if isinstance(error, EncodedBody):
        headers["Accept-Encoding"] = "identity"
    status = _OWN_STATUSES.get(type(error)) or status_of(error).http
    return Json({"error": message_of(error)}, status, headers)


def _guarded(app: ASGIApp, security: Security) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        answer = app
        try:
            if scope["path"] not in _PROBES:
                if security.mutual_tls and not scope["state"]["has_certificate"]:
                    raise Unauthenticated("this server needs a client certificate")
                if scope["path"] != _PAGE:
                    security.check_token(Request(scope).headers.get("authorization"))
                if scope["state"]["is_spare"] and scope["path"] != "/metrics":
                    raise _NoRoom("this server has as many connections as --max-connections allows")
        except (Unauthenticated, _NoRoom) as error:
            answer = _error_response(error)
        await answer(scope, receive, send)

    return guard


class HttpServer(uvicorn.Server):
    """Serves an app, behind the checks of credentials, from its creation until `stop`.

    It leaves signals to the process, which must drain gRPC first.
    """

    def __init__(
        self,
        app: FastAPI,
        listener: socket.socket,
        settings: Settings,
        certificates: Certificates | None,
    ) -> None:
        config = uvicorn.Config(
            _guarded(app, settings.security),
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_graceful_shutdown=5,
        )
        super().__init__(config)
        # uvicorn's own listener has one TLS context for good, and takes every connection.
        self._acceptor = Acceptor(self, listener, settings.max_connections, certificates)
        self._task = asyncio.create_task(self.serve([]))

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn's own handler would exit without draining gRPC.

    async def stop(self) -> None:
        await self._acceptor.stop()
        self.should_exit = True
        await self._task
