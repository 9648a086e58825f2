"""The HTTP side of a server: probes, metrics, credentials and errors."""

import asyncio
import json
import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from shardbag.base.errors import Error, InvalidRequest, Unauthenticated, Unavailable
from shardbag.transport.security import Security
from shardbag.transport.status import message_of, status_of

# `/` is a static page, whose own calls carry the token.
_PROBES, _PAGE = ("/healthz", "/readyz"), "/"


class BodyTooLarge(InvalidRequest):
    """A body past the limit, which HTTP answers with 413."""


class EncodedBody(InvalidRequest):
    """A compressed body, which HTTP answers with 415."""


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
        except Unauthenticated as error:
            answer = _error_response(error)
        await answer(scope, receive, send)

    return guard


class _Protocol(H11Protocol):
    """Tells the app whether the caller showed a certificate. The kubelet's probes have none."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.app_state = {"has_certificate": bool(transport.get_extra_info("peercert"))}
        super().connection_made(transport)


class HttpServer(uvicorn.Server):
    """Serves an app, behind the checks of credentials, from its creation until `stop`.

    It leaves signals to the process, which must drain gRPC first.
    """

    def __init__(self, app: FastAPI, listener: socket.socket, security: Security) -> None:
        tls = security.tls
        config = uvicorn.Config(
            _guarded(app, security),
            http=_Protocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_graceful_shutdown=5,
            ssl_certfile=tls.cert if tls else None,
            ssl_keyfile=tls.key if tls else None,
            ssl_ca_certs=str(tls.ca) if tls and security.mutual_tls else None,
            ssl_cert_reqs=ssl.CERT_OPTIONAL if security.mutual_tls else ssl.CERT_NONE,
        )
        super().__init__(config)
        self._task = asyncio.create_task(self.serve([listener]))

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn's own handler would exit without draining gRPC.

    async def stop(self) -> None:
        self.should_exit = True
        await self._task
