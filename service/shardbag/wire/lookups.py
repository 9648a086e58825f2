"""Lookups and their answers, to and from messages."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardbag.core.batch import JaggedBatch
from shardbag.core.errors import Error, InvalidRequest
from shardbag.core.features import VARIABLE_BATCH_REFUSAL
from shardbag.core.jagged import as_unsigned
from shardbag.core.pooled import Pooled
from shardbag.core.request import Limits, Options, Request
from shardbag.v1 import embeddings_pb2 as pb
from shardbag.v1.model_pb2 import VALUE_TYPE_FLOAT16, VALUE_TYPE_FLOAT32
from shardbag.wire.connection import Received
from shardbag.wire.frames import array_from, parse, raw_bytes
from shardbag.wire.outbox import Answer

INT32, INT64, FLOAT32, FLOAT16 = map(np.dtype, ("<i4", "<i8", "<f4", "<f2"))

_ID_TYPES = {pb.ID_TYPE_INT64: INT64, pb.ID_TYPE_INT32: INT32}
_VALUE_TYPES = {VALUE_TYPE_FLOAT32: FLOAT32, VALUE_TYPE_FLOAT16: FLOAT16}
# Below this many ids, checking whether they fit in 32 bits costs more than sending all 64.
_WORTH_NARROWING = 2048
# A smaller result is copied, so that it does not keep a whole frame in memory.
_WORTH_KEEPING = 2**18


class _Writable:
    """Part of a received message as a writable array. Nothing else reads those bytes again."""

    def __init__(self, values: NDArray[Any]) -> None:
        self._values = values
        interface = values.__array_interface__
        self.__array_interface__ = interface | {"data": (interface["data"][0], False)}


def encode_request(request: Request) -> bytes:
    options = request.options
    if request.batch_size >= 2**32:
        Limits().check_sizes(request.batch_size, 0, 0)
    try:
        message = pb.LookupRequest(
            batch_size=request.batch_size,
            model=options.model,
            version=options.version,
            tables=None if options.tables is None else pb.TableNames(names=options.tables),
            value_type=VALUE_TYPE_FLOAT16 if options.dtype == "fp16" else None,
            allow_partial=options.allow_partial,
        )
        for batch in request.parts:
            _add_batch(message, batch)
    except UnicodeError as error:
        raise InvalidRequest(f"a name in the request is not valid text: {error}") from None
    return message.SerializeToString()


def _add_batch(message: pb.LookupRequest, batch: JaggedBatch) -> None:
    ids = batch.values
    if len(ids) >= _WORTH_NARROWING and ids.itemsize == 8 and as_unsigned(ids).max() < 2**31:
        ids = ids.astype(INT32)
    message.features.add(
        keys=batch.keys,
        lengths=batch.lengths.astype(INT32, copy=False).tobytes(),
        values=ids.tobytes(),
        id_type=pb.ID_TYPE_INT32 if ids.itemsize == 4 else pb.ID_TYPE_INT64,
        weights=None if batch.weights is None else batch.weights.tobytes(),
    )


def decode_request(data: bytes, limits: Limits, request_ids: tuple[str, ...]) -> Request:
    limits.check_request_bytes(len(data))
    message = parse(pb.LookupRequest, data)
    size, tensors = message.batch_size, message.features
    limits.check_sizes(size, max(len(tensors) - 1, 0), 0)
    limits.check_sizes(size, sum([len(tensor.keys) for tensor in tensors]), 0)
    if message.value_type not in _VALUE_TYPES:
        raise InvalidRequest(f"value_type {message.value_type} is not known to this router")
    options = Options(
        message.model or None,
        message.version if message.HasField("version") else None,
        tuple(message.tables.names) if message.HasField("tables") else None,
        "fp16" if message.value_type == VALUE_TYPE_FLOAT16 else "fp32",
        message.allow_partial,
    )
    batches = [_decode_batch(tensor, size) for tensor in tensors]
    return Request([batch for batch in batches if batch.keys], size, options, request_ids)


def _decode_batch(tensor: pb.KeyedJaggedTensor, batch_size: int) -> JaggedBatch:
    keys, sizes, weights = tensor.keys[:], tensor.batch_size_per_key, tensor.weights
    if sizes and len(sizes) != len(keys):
        raise InvalidRequest(f"batch_size_per_key has {len(sizes)} entries for {len(keys)} keys")
    if sizes and set(sizes) != {batch_size}:
        raise InvalidRequest(VARIABLE_BATCH_REFUSAL)
    if tensor.id_type not in _ID_TYPES:
        raise InvalidRequest(f"id_type {tensor.id_type} is not known to this router")
    return JaggedBatch(
        keys,
        array_from(tensor.values, _ID_TYPES[tensor.id_type], "values"),
        array_from(tensor.lengths, INT32, "lengths"),
        weights=array_from(weights, FLOAT32, "weights") if weights else None,
        batch_size=batch_size,
    )


def encode_response(pooled: Pooled) -> Answer:
    """The response without its values, and the values."""
    rest = pb.LookupResponse(
        batch_size=len(pooled.values),
        version=pooled.version,
        value_type=VALUE_TYPE_FLOAT16 if pooled.values.itemsize == 2 else None,
        missing=pooled.missing,
    )
    outputs = _encode_outputs(tuple(pooled.keys), tuple(pooled.dims))
    return Answer(outputs + rest.SerializeToString(), [raw_bytes(pooled.values)])


@lru_cache(maxsize=64)
def _encode_outputs(keys: tuple[str, ...], dims: tuple[int, ...]) -> bytes:
    return pb.LookupResponse(keys=keys, dims=dims).SerializeToString()


def decode_response(received: Received, batch_size: int) -> Pooled:
    message = pb.LookupResponse.FromString(received.response)
    dims, dtype = message.dims[:], _VALUE_TYPES[message.value_type]
    width, data = sum(dims), received.data
    if message.batch_size != batch_size or len(data) != batch_size * width * dtype.itemsize:
        raise Error(f"the router sent {len(data)} bytes for {batch_size} x {width} {dtype} values")
    values = np.frombuffer(data, dtype).reshape(batch_size, width)
    # Callers write into results, and torch.from_numpy wants them writable.
    if data.readonly:
        values = values.copy() if len(data) < _WORTH_KEEPING else np.asarray(_Writable(values))
    return Pooled(message.keys[:], dims, values, message.version, message.missing[:])
