"""An inference request over HTTP: JSON, which the bytes of its tensors may follow."""

import math
import re
from typing import Any, NamedTuple, TypeVar

from shardbag.base import strict_json
from shardbag.base.errors import InvalidRequest
from shardbag.base.numbers import as_count
from shardbag.request.request import Limits
from shardbag.router.kserve.inference import (
    REQUEST_PARAMETERS,
    Inference,
    check_output_count,
    check_parameters,
    inference_of,
)
from shardbag.router.kserve.inputs import check_input_count
from shardbag.router.kserve.tensors import InputTensor, read_json, read_raw, shape_of

# A quote in a string is escaped, so this matches only a field.
_SHAPE = re.compile(rb'"shape"\s*:\s*\[\s*([0-9]{1,19})\s*(?:,\s*([0-9]{1,19})\s*)?\]')
# About what Python takes for a dict, a list, and a number or a short string.
_BYTES_PER_MARK = {b"{": 200, b"[": 100, b",": 60}
_KINDS = {str: "a string", list: "a list", dict: "an object", bool: "true or false"}

T = TypeVar("T")


class BinaryOutputs(NamedTuple):
    """Which outputs go after the JSON, as bytes."""

    by_default: bool
    by_name: dict[str, bool]

    def includes(self, name: str) -> bool:
        return self.by_name.get(name, self.by_default)


def bytes_once_parsed(text: bytearray, limits: Limits) -> int:
    """About the memory that parsing takes. Refuses shapes that are certainly past a limit."""
    for count, shape in enumerate(_SHAPE.finditer(text), 1):
        check_input_count(count, limits)
        if (size := math.prod(map(int, shape.groups(b"1")))) > limits.max_batch_size:
            limits.check_sizes(0, 0, size)
    return sum(text.count(mark) * size for mark, size in _BYTES_PER_MARK.items())


def parse_request(
    selector: tuple[str, str], text: bytearray, data: memoryview, limits: Limits
) -> tuple[Inference, BinaryOutputs]:
    try:
        document = strict_json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"the request is not valid JSON: {error}") from None
    request = _Fields(document, "the request", "id", "model_name", "inputs", "outputs")
    # KServe's own client repeats the name here.
    if (named := request.get("model_name", str, selector[0])) != selector[0]:
        raise InvalidRequest(f"model_name is {named!r:.200}, but the URL has {selector[0]!r:.200}")
    parameters = request.parameters(*REQUEST_PARAMETERS, "binary_data_output")
    binary = BinaryOutputs(_flag(parameters, "binary_data_output", False), {})

    check_input_count(len(given := request.get("inputs", list)), limits)
    inputs = _inputs_of(given, data)
    check_output_count(len(wanted := request.get("outputs", list, [])))
    outputs = []
    for each in wanted:
        output = _Fields(each, "an output", "name")
        outputs.append(name := output.get("name", str))
        output.owner = f"output {name!r:.200}"
        flags = output.parameters("binary_data")
        binary.by_name[name] = _flag(flags, "binary_data", binary.by_default)
    request_id = request.get("id", str, "")
    return inference_of(selector, request_id, parameters, inputs, outputs, limits), binary


def _inputs_of(given: list[Any], data: memoryview) -> list[InputTensor]:
    inputs, end = [], 0
    for each in given:
        fields = _Fields(each, "an input", "name", "datatype", "shape", "data")
        name = fields.get("name", str)
        fields.owner = f"input {name!r:.200}"
        head = name, fields.get("datatype", str), shape_of(name, fields.get("shape", list))
        size = fields.parameters("binary_data_size").get("binary_data_size")
        if size is None:
            inputs.append(InputTensor(*head, fields.get("data", list), read_json))
        elif each.get("data") is None:
            start, end = end, end + as_count(size, f"the binary_data_size of {fields.owner}")
            inputs.append(InputTensor(*head, data[start:end], read_raw))
        else:
            raise InvalidRequest(f"{fields.owner} has both data and a binary_data_size")
    if end != len(data):
        raise InvalidRequest(
            f"{len(data)} bytes follow the JSON, but the inputs' binary_data_size sum to {end}"
        )
    return inputs


def _flag(parameters: dict[str, Any], name: str, default: bool) -> bool:
    if not isinstance(value := parameters.get(name, default), bool):
        raise InvalidRequest(f"{name} must be true or false, not {value!r:.80}")
    return value


class _Fields:
    """A JSON object that may have `parameters` and these fields. A null counts as absent."""

    def __init__(self, given: Any, owner: str, *names: str) -> None:
        if not isinstance(given, dict):
            raise InvalidRequest(f"{owner} must be a JSON object, with {', '.join(names)}")
        for name in given:
            if name not in names and name != "parameters":
                raise InvalidRequest(
                    f"{owner} has the unknown field {name!r:.80}; "
                    f"the fields are {', '.join(names)}, parameters"
                )
        self._given, self.owner = given, owner

    def get(self, name: str, kind: type[T], default: T | None = None) -> T:
        """It is required unless it has a default."""
        value = default if self._given.get(name) is None else self._given[name]
        if not isinstance(value, kind):
            raise InvalidRequest(f"{self.owner} needs {name} to be {_KINDS[kind]}")
        return value

    def parameters(self, *known: str) -> dict[str, Any]:
        parameters: dict[str, Any] = self.get("parameters", dict, {})
        check_parameters(parameters, known, self.owner)
        return parameters
