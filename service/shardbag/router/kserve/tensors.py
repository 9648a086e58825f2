"""Input tensors in their three encodings, read without changing any value."""

import math
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import InvalidRequest
from shardbag.base.numbers import as_weights
from shardbag.messages.lookups import FLOAT32, INT32, INT64
from shardbag.v1.kserve.inference_pb2 import InferTensorContents

_NUMBER_TYPES: dict[str, np.dtype[Any]] = {
    "INT64": INT64,
    "UINT64": np.dtype("<u8"),
    "INT32": INT32,
    "FP32": FLOAT32,
}
_CONTENTS_FIELDS = {
    "INT64": "int64_contents",
    "UINT64": "uint64_contents",
    "INT32": "int_contents",
    "FP32": "fp32_contents",
    "BYTES": "bytes_contents",
}
_STRING_LENGTH = struct.Struct("<I")

Items = NDArray[Any] | list[str]
"""A tensor's numbers or strings, row after row."""


class InputTensor(NamedTuple):
    """An input whose data is read only once its shape is known to be within the limits."""

    name: str
    datatype: str
    shape: tuple[int, ...]
    data: Any
    reader: Callable[["InputTensor"], Items]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def refusal(self, problem: str) -> InvalidRequest:
        return InvalidRequest(f"input {self.name!r:.200} {problem}")


def shape_of(name: str, given: Sequence[Any]) -> tuple[int, ...]:
    if len(given) not in (1, 2) or not all(type(n) is int and 0 <= n < 2**63 for n in given):
        raise InvalidRequest(
            f"input {name!r:.200} has shape {list(given[:8])!r:.200}, "
            "but a shape is one or two whole numbers, 0 or more"
        )
    return tuple(given)


def read_raw(tensor: InputTensor) -> Items:
    """Little-endian numbers, or strings that each follow their length."""
    if tensor.datatype == "BYTES":
        return _as_text(tensor, _split_strings(tensor))
    dtype = _NUMBER_TYPES[tensor.datatype]
    if len(tensor.data) != (needed := tensor.size * dtype.itemsize):
        raise tensor.refusal(
            f"has {len(tensor.data)} bytes, but {tensor.datatype} {list(tensor.shape)} "
            f"needs {needed}"
        )
    return np.frombuffer(tensor.data, dtype)


def read_contents(tensor: InputTensor) -> Items:
    """Protobuf's repeated fields."""
    contents: InferTensorContents = tensor.data
    name = _CONTENTS_FIELDS[tensor.datatype]
    for field, _ in contents.ListFields():
        if field.name != name:
            raise tensor.refusal(f"has {field.name}, but {tensor.datatype} goes in {name}")
    items = getattr(contents, name)
    _check_count(tensor, len(items))
    if tensor.datatype == "BYTES":
        return _as_text(tensor, items)
    return np.array(items, _NUMBER_TYPES[tensor.datatype])


def read_json(tensor: InputTensor) -> Items:
    """A flat list, or one list for each row."""
    items: list[Any] = tensor.data
    if len(tensor.shape) == 2 and set(map(type, items)) == {list}:
        if len(items) != tensor.shape[0] or set(map(len, items)) != {tensor.shape[1]}:
            raise tensor.refusal(f"has rows that do not fit its shape, {list(tensor.shape)}")
        items = list(chain.from_iterable(items))
    _check_count(tensor, len(items))
    if tensor.datatype == "FP32":
        return as_weights(items, f"input {tensor.name!r:.200}")
    kinds = set(map(type, items))
    if tensor.datatype == "BYTES":
        if kinds <= {str}:
            return items
        wrong = next(item for item in items if type(item) is not str)
        raise tensor.refusal(f"has {wrong!r:.80}, which is not a string")
    # NumPy would quietly turn True into 1, 1.5 into 1 and "7" into 7.
    dtype = _NUMBER_TYPES[tensor.datatype]
    fitting = range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1)
    if kinds <= {int} and min(items, default=0) in fitting and max(items, default=0) in fitting:
        return np.array(items, dtype)
    wrong = next(item for item in items if type(item) is not int or item not in fitting)
    article = "a" if tensor.datatype == "UINT64" else "an"
    raise tensor.refusal(f"has {wrong!r:.80}, which is not {article} {tensor.datatype}")


def _check_count(tensor: InputTensor, count: int) -> None:
    if count != tensor.size:
        raise tensor.refusal(
            f"has {count} items, but its shape {list(tensor.shape)} needs {tensor.size}"
        )


def _split_strings(tensor: InputTensor) -> list[bytes]:
    data, strings, end = bytes(tensor.data), [], 0
    with suppress(struct.error):
        for _ in range(tensor.size):
            start = end + _STRING_LENGTH.size
            end = start + _STRING_LENGTH.unpack_from(data, end)[0]
            strings.append(data[start:end])
    if len(strings) != tensor.size or end != len(data):
        raise tensor.refusal(
            f"has {len(data)} bytes, which are not {tensor.size} strings, "
            "each after its length in 4 bytes"
        )
    return strings


def _as_text(tensor: InputTensor, strings: Sequence[bytes]) -> list[str]:
    try:
        return list(map(bytes.decode, strings))
    except UnicodeDecodeError as error:
        raise tensor.refusal(f"has {error.object!r:.80}, which is not UTF-8 text") from None
