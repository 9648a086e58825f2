"""A lookup and its answer as JSON, for the HTTP endpoint and `shardbag lookup`."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardbag.base import strict_json
from shardbag.base.errors import InvalidRequest
from shardbag.request.features import make_options, make_request
from shardbag.request.pooled import Floats, Pooled
from shardbag.request.request import Request

_FIELDS = (
    *("features", "weights", "inverse_indices", "batch_size"),
    *("model", "version", "base", "tables", "dtype", "allow_partial", "timeout", "timings"),
)
_VALUES_PER_CHUNK = 8192


def read_fields(text: bytes | bytearray) -> dict[str, Any]:
    try:
        document = strict_json.loads(text)
    except strict_json.RepeatedKey as error:
        raise InvalidRequest(str(error)) from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"the request is not valid JSON: {error}") from None
    return fields_of(document)


def fields_of(document: Any) -> dict[str, Any]:
    """The request's fields, less those that are null."""
    if not isinstance(document, dict):
        raise InvalidRequest('the request must be a JSON object, like {"features": {"a": [[1]]}}')
    for name in document:
        if name not in _FIELDS:
            raise InvalidRequest(f"unknown field {name!r:.80}; the fields are {', '.join(_FIELDS)}")
    fields = {name: value for name, value in document.items() if value is not None}
    if not isinstance(fields.setdefault("features", {}), dict) and fields["features"] != []:
        raise InvalidRequest('features must map names to bags, like {"a": [[1, 2], []]}')
    if not isinstance(fields.get("timings", False), bool):
        raise InvalidRequest("timings must be true or false")
    return fields


def request_from(fields: dict[str, Any]) -> Request:
    get = fields.get
    options = make_options(
        get("model"),
        get("version"),
        get("base"),
        get("tables"),
        get("dtype", "fp32"),
        get("allow_partial", False),
    )
    request = make_request(
        fields["features"], get("weights"), get("batch_size"), options, get("inverse_indices")
    )
    request.wants_timings = get("timings", False)
    return request


def write_answer(pooled: Pooled, with_missing: bool) -> Iterator[str]:
    """The answer in chunks, since as text it is many times as large. Check it first."""
    head = {"keys": pooled.keys, "dims": pooled.dims, "version": pooled.version}
    if unknown := pooled.unknown:
        head["unknown"] = unknown
    if pooled.timings is not None:
        head["timings"] = pooled.timings
    return _chunks(head | ({"missing": pooled.missing} if with_missing else {}), pooled)


def check_answer(pooled: Pooled) -> None:
    check_finite(pooled.values)


def check_finite(values: Floats) -> None:
    if not np.isfinite(values).all():
        raise InvalidRequest("a sum overflows fp32, and JSON has no infinity; use smaller weights")


def _chunks(head: dict[str, Any], pooled: Pooled) -> Iterator[str]:
    yield json.dumps(head)[:-1] + ', "values": '
    yield from _rows(pooled.values)
    for position, (name, (values, lengths)) in enumerate(pooled.sequences.items()):
        yield ", " if position else ', "sequences": {'
        yield f'{json.dumps(name)}: {{"lengths": {lengths.tolist()}, "values": '
        yield from _rows(values)
        yield "}"
    yield "}}\n" if pooled.sequences else "}\n"


def _rows(values: Floats) -> Iterator[str]:
    step = max(1, _VALUES_PER_CHUNK // max(1, values.shape[1]))
    for start in range(0, len(values), step):
        yield (", " if start else "[") + json.dumps(values[start : start + step].tolist())[1:-1]
    yield "]" if len(values) else "[]"
