"""The router's HTTP endpoints. They are for people: JSON costs far more than gRPC."""

import asyncio
import re
from collections.abc import Iterator
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from shardbag.core.errors import Error, InvalidRequest
from shardbag.core.gate import Ticket
from shardbag.core.json_lookup import read_fields, request_from, write_answer
from shardbag.core.model import Model
from shardbag.core.numbers import as_timeout
from shardbag.core.plan_report import describe_plan
from shardbag.process.http import BodyTooLarge, Json
from shardbag.router.router import Router
from shardbag.wire.models import as_json, encode_model
from shardbag.wire.responder import DEFAULT_TIMEOUT_SECONDS, deadline_after


def add_routes(router: Router) -> None:
    app = router.server.app

    @app.post("/v1/lookup")
    async def lookup(http: Request) -> Response:
        request_id, ticket = _request_id(router, http), Ticket()
        try:
            return await _lookup(router, http, request_id, ticket)
        except BaseException as error:
            ticket.give_back()
            if isinstance(error, Error):
                error.request_id = request_id
            raise

    @app.get("/v1/model")
    async def model() -> Response:
        return Json(_describe_model(router.model()))

    @app.get("/v1/plan")
    async def plan() -> Response:
        served = router.model()
        return Json(describe_plan(served.schema, served.plan))

    @app.get("/v1/shards")
    async def shards() -> Response:
        return Json(as_json(router.describe()))


async def _lookup(router: Router, http: Request, request_id: str, ticket: Ticket) -> Response:
    with router.server.ledger.counting_failure((request_id,)):
        body = await read_body(router, http)
        fields = await asyncio.to_thread(read_fields, body)
        request = await asyncio.to_thread(request_from, fields, request_id)
        deadline = deadline_after(as_timeout(fields.get("timeout", DEFAULT_TIMEOUT_SECONDS)))
    pooled = await router.lookup(lambda: request, len(body), deadline, (request_id,), ticket)
    return _Answer(write_answer(pooled, request.options.allow_partial), request_id, ticket)


async def read_body(router: Router, http: Request) -> bytearray:
    """The body, which counts towards the queue's bytes while it arrives."""
    body, declared = bytearray(), http.headers.get("content-length", "")
    limit = router.limits.max_request_bytes
    size = int(declared) if declared.isdecimal() else limit
    _check_size(router, size)
    router.server.gate.enter(size)
    try:
        async with asyncio.timeout(DEFAULT_TIMEOUT_SECONDS):
            async for chunk in http.stream():
                _check_size(router, len(body) + len(chunk))
                body += chunk
    except (ClientDisconnect, TimeoutError):
        raise InvalidRequest(f"the body stopped after {len(body)} bytes") from None
    finally:
        router.server.gate.leave(size)
    return body


def _check_size(router: Router, size: int) -> None:
    try:
        router.limits.check_request_bytes(size)
    except InvalidRequest as error:
        raise BodyTooLarge(*error.args) from None


def _request_id(router: Router, http: Request) -> str:
    given = http.headers.get("x-request-id", "")
    return given if re.fullmatch(r"[!-~]{1,128}", given) else router.new_request_id()


class _Answer(StreamingResponse):
    """Keeps its place in the queue until it has been sent, or given up on."""

    def __init__(self, chunks: Iterator[str], request_id: str, ticket: Ticket) -> None:
        super().__init__(chunks, headers={"X-Request-Id": request_id}, media_type=Json.media_type)
        self._ticket = ticket

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Any) -> None:
            await asyncio.wait_for(send(message), DEFAULT_TIMEOUT_SECONDS)

        try:
            await super().__call__(scope, receive, send_in_time)
        finally:
            self._ticket.give_back()


def _describe_model(model: Model) -> dict[str, Any]:
    return as_json(encode_model(model)) | {
        "keys": model.keys,
        "dims": model.dims,
        "id_list_features": model.id_list_features,
        "id_score_list_features": model.id_score_list_features,
    }
