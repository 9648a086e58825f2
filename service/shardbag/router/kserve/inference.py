"""One inference request, whichever port it came to, and its way through `Router.lookup`."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardbag.base.context import CallContext
from shardbag.base.errors import InvalidRequest, Unavailable
from shardbag.base.names import first_repeated
from shardbag.base.numbers import as_count
from shardbag.request.features import make_options
from shardbag.request.id_kinds import naming_strings
from shardbag.request.pooled import Pooled
from shardbag.request.request import Limits, Options, Request
from shardbag.router.kserve.inputs import request_of
from shardbag.router.kserve.outputs import OutputTensor, choose_outputs, tensors_of
from shardbag.router.kserve.tensors import InputTensor
from shardbag.router.router import Router
from shardbag.transport.admission import Reservation

# The last two are ignored. Neither changes an answer, and Triton's C++ client always sends one.
REQUEST_PARAMETERS = ("base", "timeout", "priority", "triton_enable_empty_final_response")
TIMEOUT_UNIT_SECONDS = 1e-6
_MAX_NAMED_OUTPUTS = 2**16


@dataclass(slots=True)
class Inference:
    """A lookup, and what KServe adds to it."""

    request: Request
    id: str
    outputs: Sequence[str]
    """Empty for all."""
    seconds: float | None
    """It can only shorten the call's deadline."""


class InferenceAnswer(NamedTuple):
    """What both ports send back."""

    model_name: str
    model_version: str
    id: str
    tensors: list[OutputTensor]


def options_of(model: str, version: str, base: Any = None) -> Options:
    number = int(version) if re.fullmatch("[0-9]{1,20}", version) else version or None
    return make_options(model, number, base)


def check_parameters(names: Iterable[str], known: Collection[str], owner: str) -> None:
    """Any other, such as shared memory or classification, might be meant to change the answer."""
    for name in names:
        if name not in known:
            others = f"; it may have {', '.join(known)}" if known else ""
            raise InvalidRequest(
                f"{owner:.220} has parameter {name!r:.80}, which is not supported{others}"
            )


def check_output_count(count: int) -> None:
    if count > _MAX_NAMED_OUTPUTS:
        raise InvalidRequest(
            f"the request names {count} outputs; the limit is {_MAX_NAMED_OUTPUTS}"
        )


def inference_of(
    selector: tuple[str, str],
    request_id: str,
    parameters: Mapping[str, Any],
    inputs: list[InputTensor],
    outputs: list[str],
    limits: Limits,
) -> Inference:
    """`selector` is the model's name and version."""
    options = options_of(*selector, parameters.get("base"))
    timeout = as_count(parameters.get("timeout", 0), "timeout, in microseconds,")
    if (twice := first_repeated(outputs)) is not None:
        raise InvalidRequest(f"output {twice!r:.200} is asked for twice")
    seconds = timeout * TIMEOUT_UNIT_SECONDS or None
    return Inference(request_of(inputs, options, limits), request_id, outputs, seconds)


async def infer(
    router: Router,
    decode: Callable[[], Inference],
    size: int,
    context: CallContext,
    place: Reservation,
    check: Callable[[InferenceAnswer], None] = lambda answer: None,
) -> InferenceAnswer:
    """`decode` and `check` are called inside the router, which counts their errors."""
    inference: Inference | None = None
    answer: InferenceAnswer | None = None

    def request() -> Request:
        nonlocal inference
        inference = decode()
        context.model = router.cluster.catalog.label_for(inference.request.options.model)
        if inference.seconds is not None and inference.seconds < context.seconds:
            context.deadline -= context.seconds - inference.seconds
            context.seconds = inference.seconds
        _fit_to_model(router, inference)
        return inference.request

    def finish(pooled: Pooled) -> None:
        nonlocal answer
        assert inference is not None
        name = inference.request.options.model or context.model
        tensors = tensors_of(pooled, inference.outputs)
        check(answer := InferenceAnswer(name, str(pooled.version), inference.id, tensors))

    try:
        await router.lookup(request, size, context, place, finish)
    except InvalidRequest:
        with naming_strings(inference.request.id_kinds if inference else None):
            raise
    assert answer is not None
    return answer


def _fit_to_model(router: Router, inference: Inference) -> None:
    """Refuse unknown outputs before the work is done, and spare the tables that none needs."""
    request, catalog = inference.request, router.cluster.catalog
    if not (request.parts or catalog.has_served):  # The router would answer with no version.
        raise Unavailable(catalog.problem() or "no model is served yet")
    if inference.outputs and not router.cluster.lacks(options := request.options):
        schema = catalog.model_for(options.model).version_for(options).model.schema
        features = {key for part in request.parts for key in part.keys}
        if features <= schema.tables_of.keys():  # Or else the router names the unknown one.
            inference.outputs, tables = choose_outputs(schema, features, inference.outputs)
            request.options = options._replace(tables=tables)
