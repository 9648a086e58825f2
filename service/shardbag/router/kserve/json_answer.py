"""An answer over HTTP, in blocks, since as text it is many times as large."""

import json
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardbag.request.json_lookup import check_finite
from shardbag.router.kserve.inference import InferenceAnswer
from shardbag.router.kserve.json_request import BinaryOutputs

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
_BLOCK_BYTES = 2**20
_TEXT_VALUES, _BINARY_VALUES = 2**13, 2**18


def check_answer(answer: InferenceAnswer, binary: BinaryOutputs) -> None:
    for tensor in answer.tensors:
        if not binary.includes(tensor.name):
            check_finite(tensor.array)


def write_answer(
    answer: InferenceAnswer, binary: BinaryOutputs
) -> tuple[Iterator[bytes], dict[str, str]]:
    """The body, whose first block is already written, and its headers."""
    arrays = [tensor.array for tensor in answer.tensors if binary.includes(tensor.name)]
    headers = {}
    text = _joined(_json(answer, binary))
    pieces = chain([first := next(text)], text)
    if arrays:
        # A long text is written twice, to be measured without being held.
        length = len(first) if len(first) < _BLOCK_BYTES else sum(map(len, _json(answer, binary)))
        headers = {
            JSON_LENGTH_HEADER: str(length),
            "Content-Length": str(length + sum(array.nbytes for array in arrays)),
            "Content-Type": "application/octet-stream",
        }
        runs = (run.tobytes() for array in arrays for run in _runs(array, _BINARY_VALUES))
        blocks = _joined(chain(pieces, runs))
        pieces = chain([next(blocks)], blocks)
    return pieces, headers


def _json(answer: InferenceAnswer, binary: BinaryOutputs) -> Iterator[bytes]:
    head = {"model_name": answer.model_name, "model_version": answer.model_version}
    if answer.id:
        head["id"] = answer.id
    yield json.dumps(head).encode()[:-1] + b', "outputs": ['
    for position, (name, datatype, array, unknown_keys) in enumerate(answer.tensors):
        fields: dict[str, Any] = {"name": name, "datatype": datatype, "shape": array.shape}
        parameters = {"unknown_keys": unknown_keys} if unknown_keys else {}
        if is_binary := binary.includes(name):
            parameters["binary_data_size"] = array.nbytes
        if parameters:
            fields["parameters"] = parameters
        yield (b", " if position else b"") + json.dumps(fields).encode()[:-1]
        if not is_binary:
            yield b', "data": ['
            for number, run in enumerate(_runs(array, _TEXT_VALUES)):
                yield (b", " if number else b"") + json.dumps(np.ravel(run).tolist()).encode()[1:-1]
            yield b"]"
        yield b"}"
    yield b"]}"


def _runs(array: NDArray[Any], values: int) -> Iterator[NDArray[Any]]:
    """Whole rows, with about this many values at a time."""
    step = max(1, values // (array.shape[1] if array.ndim == 2 else 1))
    return (array[start : start + step] for start in range(0, len(array), step))


def _joined(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Each block costs a trip to a thread. Only the last one is short."""
    block = bytearray()
    for piece in pieces:
        block += piece
        if len(block) >= _BLOCK_BYTES:
            yield bytes(block)
            block.clear()
    if block:
        yield bytes(block)
