"""The router's HTTP endpoints. They are for people: JSON costs far more than gRPC."""

import re
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from itertools import chain, islice
from typing import Any

from fastapi import Request, Response

from shardbag.base.context import CallContext
from shardbag.base.errors import Error, InvalidRequest
from shardbag.base.numbers import as_timeout
from shardbag.cluster.report import summarize_models
from shardbag.messages.models import as_json, encode_model
from shardbag.model.model import Model
from shardbag.planner.report import describe_plan
from shardbag.process.http import Json
from shardbag.request.features import make_options
from shardbag.request.id_kinds import naming_strings
from shardbag.request.json_lookup import check_answer, read_fields, request_from, write_answer
from shardbag.request.json_sizes import parsed_bytes
from shardbag.request.request import Limits, Options
from shardbag.request.request import Request as Lookup
from shardbag.request.request_ids import first_usable_id
from shardbag.router.explain import explain
from shardbag.router.http_answer import INLINE_VALUES, HttpAnswer, on_json_thread
from shardbag.router.http_reader import LookupReader, UnparsedBody, start_timeout
from shardbag.router.page import page_response
from shardbag.router.router import Router
from shardbag.transport.admission import Reservation
from shardbag.transport.responder import DEFAULT_TIMEOUT_SECONDS
from shardbag.v1.embeddings_pb2 import GetClusterRequest

_FIRST_CHUNKS = 32


def add_routes(router: Router, reader: LookupReader) -> None:
    app = router.server.app
    read = partial(_read_lookup, reader, router.limits)

    @app.get("/")
    async def page() -> Response:
        return page_response()

    @app.post("/v1/lookup")
    async def lookup(http: Request) -> Response:
        reservation = Reservation()
        try:
            with _named(http) as request_id:
                async with read(http, request_id) as (request, size, context):
                    pooled = await router.lookup(
                        lambda: request, size, context, reservation, check_answer
                    )
                    chunks = write_answer(pooled, request.options.allow_partial)
                    # The first chunks are written here, so that their time counts in the backlog.
                    write = partial("".join, islice(chunks, _FIRST_CHUNKS))
                    sizes = [pooled.values.size, *(r.size for r, _ in pooled.sequences.values())]
                    first = write() if sum(sizes) <= INLINE_VALUES else await on_json_thread(write)
        except BaseException:
            reservation.give_back()
            raise
        return HttpAnswer(chain([first], chunks), request_id, reservation)

    @app.post("/v1/explain")
    async def explanation(http: Request) -> Response:
        with _named(http) as request_id:
            async with read(http, request_id) as (request, _, context):
                # An explanation names no missing outputs, so their zeros would pass for rows.
                request.options = request.options._replace(allow_partial=False)
                steps = await explain(router, request, context)
        return Json(steps, headers={"X-Request-Id": request_id})

    @app.get("/v1/models")
    async def models() -> Response:
        return Json({"models": list(map(as_json, summarize_models(router.cluster)))})

    @app.get("/v1/model")
    async def model(http: Request) -> Response:
        return Json(_describe_model(await router.model(_options_of(http))))

    @app.get("/v1/plan")
    async def plan(http: Request) -> Response:
        served = await router.model(_options_of(http))
        return Json(describe_plan(served.schema, served.plan))

    @app.get("/v1/shards")
    async def shards(http: Request) -> Response:
        return Json(as_json(router.describe(GetClusterRequest(model=_options_of(http).model))))


def _options_of(http: Request) -> Options:
    """From `?model=`, `?version=` and `?base=`."""
    texts = [http.query_params.get(name) for name in ("version", "base")]
    numbers = [int(text) if text and re.fullmatch("[0-9]{1,20}", text) else text for text in texts]
    return make_options(http.query_params.get("model"), *numbers)


@contextmanager
def _named(http: Request) -> Iterator[str]:
    """The request's id, the caller's or a new one, which its error then carries."""
    request_id = first_usable_id(http.headers.get("x-request-id", ""))
    try:
        yield request_id
    except Error as error:
        error.request_id = request_id
        raise


@asynccontextmanager
async def _read_lookup(
    reader: LookupReader, limits: Limits, http: Request, request_id: str
) -> AsyncIterator[tuple[Lookup, int, CallContext]]:
    """The lookup, its size in bytes, and its context."""

    def open_body(body: bytearray) -> UnparsedBody[tuple[Lookup, float]]:
        for name in http.query_params.keys() & {"model", "version", "base"}:
            raise InvalidRequest(f"give {name} in the JSON body, not in the URL")
        return UnparsedBody(body, partial(parsed_bytes, body, limits), partial(_parse, body))

    async with reader.read(http, request_id, open_body) as ((request, seconds), size, context):
        start_timeout(context, seconds)
        with naming_strings(request.id_kinds):
            yield request, size, context


def _parse(body: bytearray) -> tuple[Lookup, float]:
    fields = read_fields(body)
    return request_from(fields), as_timeout(fields.get("timeout", DEFAULT_TIMEOUT_SECONDS))


def _describe_model(model: Model) -> dict[str, Any]:
    return as_json(encode_model(model)) | {
        "keys": model.keys,
        "dims": model.dims,
        "id_list_features": model.id_list_features,
        "id_score_list_features": model.id_score_list_features,
    }
