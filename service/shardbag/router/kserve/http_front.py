"""KServe v2 on the HTTP port."""

import re
from functools import partial

from fastapi import Request, Response

from shardbag.base.errors import Error, InvalidRequest, Unavailable
from shardbag.process.http import Json
from shardbag.request.request import Limits, Options
from shardbag.request.request_ids import first_usable_id
from shardbag.router.http_answer import INLINE_VALUES, HttpAnswer, on_json_thread
from shardbag.router.http_reader import LookupReader, UnparsedBody
from shardbag.router.kserve import metadata
from shardbag.router.kserve.inference import TIMEOUT_UNIT_SECONDS, Inference, infer, options_of
from shardbag.router.kserve.json_answer import JSON_LENGTH_HEADER, check_answer, write_answer
from shardbag.router.kserve.json_request import BinaryOutputs, bytes_once_parsed, parse_request
from shardbag.router.router import Router
from shardbag.transport.admission import Reservation


def add_kserve_routes(router: Router, reader: LookupReader) -> None:
    app = router.server.app

    @app.get("/v2")
    async def server_metadata() -> Response:
        return Json(metadata.server_metadata())

    @app.get("/v2/health/live")
    async def live() -> Response:
        return Json({"live": True})

    @app.get("/v2/health/ready")
    async def ready() -> Response:
        if not metadata.is_ready(router):
            raise Unavailable("the router is not ready; /readyz says why")
        return Json({"ready": True})

    async def model_metadata(http: Request) -> Response:
        return Json(await metadata.model_metadata(router, _options(http)))

    async def model_config(http: Request) -> Response:
        return Json(await metadata.model_config(router, _options(http)))

    async def model_ready(http: Request) -> Response:
        name = await metadata.check_model_ready(router, _options(http))
        return Json({"name": name, "ready": True})

    async def model_infer(http: Request) -> Response:
        return await _infer(router, reader, http)

    for model in "/v2/models/{model}", "/v2/models/{model}/versions/{version}":
        app.get(model)(model_metadata)
        app.get(f"{model}/config")(model_config)
        app.get(f"{model}/ready")(model_ready)
        app.post(f"{model}/infer")(model_infer)


def _selector(http: Request) -> tuple[str, str]:
    for name in http.query_params:  # Such as ?version=, which /v1/model takes.
        raise InvalidRequest(f"this path takes no query, but has {name!r:.80}")
    return http.path_params["model"], http.path_params.get("version", "")


def _options(http: Request) -> Options:
    return options_of(*_selector(http))


async def _infer(router: Router, reader: LookupReader, http: Request) -> Response:
    given_id, place = http.headers.get("x-request-id", ""), Reservation()
    request_id, model = first_usable_id(given_id), http.path_params["model"]
    open_body = partial(_open_body, http, router.limits)
    try:
        async with reader.read(http, request_id, open_body, model) as (parsed, size, context):
            inference, binary = parsed
            request_id = first_usable_id(given_id, inference.id, request_id)
            context.request_ids = (request_id,)
            check = partial(check_answer, binary=binary)
            answer = await infer(router, lambda: inference, size, context, place, check)
            # The first block is written here, so that its time counts in the backlog.
            write = partial(write_answer, answer, binary)
            is_small = sum([tensor.array.size for tensor in answer.tensors]) <= INLINE_VALUES
            blocks, headers = write() if is_small else await on_json_thread(write)
    except BaseException as error:
        place.give_back()
        if isinstance(error, Error):
            error.request_id = request_id
        raise
    response = HttpAnswer(blocks, request_id, place)
    response.headers.update(headers)
    return response


def _open_body(
    http: Request, limits: Limits, body: bytearray
) -> UnparsedBody[tuple[Inference, BinaryOutputs]]:
    text, data = _split(http, body)
    return UnparsedBody(
        text,
        lambda: len(data) + bytes_once_parsed(text, limits),
        partial(parse_request, _selector(http), text, data, limits),
        TIMEOUT_UNIT_SECONDS,
    )


def _split(http: Request, body: bytearray) -> tuple[bytearray, memoryview]:
    """The JSON, and the tensors' bytes that follow it."""
    if (stated := http.headers.get(JSON_LENGTH_HEADER)) is None:
        return body, memoryview(b"")
    if not (re.fullmatch("[0-9]{1,19}", stated) and 0 < (length := int(stated)) <= len(body)):
        raise InvalidRequest(
            f"{JSON_LENGTH_HEADER} is {stated!r:.80}, but must be the length of the JSON "
            f"with which the body of {len(body)} bytes starts"
        )
    return body[:length], memoryview(body)[length:]
