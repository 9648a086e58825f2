"""Lookups, to and from messages."""

import numpy as np

from shardbag.base.errors import InvalidRequest
from shardbag.base.jagged import as_unsigned
from shardbag.request.batch import JaggedBatch
from shardbag.request.id_kinds import IdKinds
from shardbag.request.request import Limits, Options, Request, check_selector
from shardbag.transport.frames import array_field, array_from, field, parse
from shardbag.v1 import embeddings_pb2 as pb
from shardbag.v1.model_pb2 import VALUE_TYPE_FLOAT16, VALUE_TYPE_FLOAT32

INT32, INT64, FLOAT32, FLOAT16 = map(np.dtype, ("<i4", "<i8", "<f4", "<f2"))

_ID_TYPES = {pb.ID_TYPE_INT64: INT64, pb.ID_TYPE_INT32: INT32}
VALUE_TYPES = {VALUE_TYPE_FLOAT32: FLOAT32, VALUE_TYPE_FLOAT16: FLOAT16}
# Below this many ids, checking whether they fit in 32 bits costs more than sending all 64.
_WORTH_NARROWING = 2048


def encode_request(request: Request, copies: bytes | None = None) -> bytes:
    if request.largest_batch >= 2**32:
        Limits().check_sizes(request.largest_batch, 0, 0)
    options = request.options
    try:
        head = pb.LookupRequest(
            batch_size=request.batch_size,
            model=options.model,
            version=options.version,
            base=options.base,
            tables=None if options.tables is None else pb.TableNames(names=options.tables),
            value_type=VALUE_TYPE_FLOAT16 if options.dtype == "fp16" else None,
            allow_partial=options.allow_partial,
            accepts_blocks=True,
            copies=copies,
        )
        if (kinds := request.id_kinds) is not None:
            head.string_features.extend(kinds.strings)
            head.integer_features.extend(kinds.integers)
        if request.unknown_in_copies:
            head.unknown_in_copies.update(request.unknown_in_copies)
        chunks: list[bytes | memoryview] = [head.SerializeToString()]
        for batch in request.parts:
            chunks += field(head.FEATURES_FIELD_NUMBER, _encode_batch(batch, request.is_variable))
    except UnicodeError as error:
        raise InvalidRequest(f"a name in the request is not valid text: {error}") from None
    return b"".join(chunks)


def _encode_batch(batch: JaggedBatch, is_variable: bool) -> list[bytes | memoryview]:
    ids, tensor = batch.values, pb.KeyedJaggedTensor
    if len(ids) >= _WORTH_NARROWING and ids.itemsize == 8 and as_unsigned(ids).max() < 2**31:
        ids = ids.astype(INT32)
    head = tensor(
        keys=batch.keys,
        id_type=pb.ID_TYPE_INT32 if ids.itemsize == 4 else pb.ID_TYPE_INT64,
        batch_size_per_key=[batch.batch_size] * len(batch.keys) if is_variable else None,
    )
    return [
        head.SerializeToString(),
        *array_field(tensor.LENGTHS_FIELD_NUMBER, batch.lengths.astype(INT32, copy=False)),
        *array_field(tensor.VALUES_FIELD_NUMBER, ids),
        *(() if batch.weights is None else array_field(tensor.WEIGHTS_FIELD_NUMBER, batch.weights)),
    ]


def decode_request(data: bytes | memoryview, limits: Limits) -> Request:
    limits.check_request_bytes(len(data))
    message = parse(pb.LookupRequest, data)
    size, tensors = message.batch_size, message.features
    limits.check_sizes(size, len(tensors) - 1, 0)  # Before a loop over what may be millions.
    limits.check_sizes(size, sum([len(tensor.keys) for tensor in tensors]), 0)
    if message.value_type not in VALUE_TYPES:
        raise InvalidRequest(f"value_type {message.value_type} is not known to this router")
    options = Options(
        message.model or None,
        message.version if message.HasField("version") else None,
        message.base if message.HasField("base") else None,
        # Cached routes keep these names, so repeats must not make the list long.
        tuple(dict.fromkeys(message.tables.names)) if message.HasField("tables") else None,
        "fp16" if message.value_type == VALUE_TYPE_FLOAT16 else "fp32",
        message.allow_partial,
        accepts_blocks=message.accepts_blocks,
        copies=message.copies if message.accepts_blocks and message.HasField("copies") else None,
    )
    if options.base is not None:
        check_selector(options.version, options.base)
    parts, is_variable = [], False
    for tensor in tensors:
        batch = _decode_batch(tensor, size)
        parts += batch._by_batch_size()
        is_variable |= bool(batch.batch_size_per_key)
    request = Request(parts, size, options, is_variable)
    request.wants_timings = message.timings
    strings, integers, unknown = (
        message.string_features,
        message.integer_features,
        message.unknown_in_copies,
    )
    if strings or integers or unknown:
        limits.check_sizes(size, max(len(strings), len(integers)), 0)
        request.id_kinds = IdKinds(frozenset(strings), frozenset(integers))
        request.unknown_in_copies = unknown
    return request


def _decode_batch(tensor: pb.KeyedJaggedTensor, batch_size: int) -> JaggedBatch:
    keys, sizes, weights = tensor.keys[:], tensor.batch_size_per_key, tensor.weights
    if tensor.id_type not in _ID_TYPES:
        raise InvalidRequest(f"id_type {tensor.id_type} is not known to this router")
    if sizes and len(sizes) != len(keys):  # Before a list is made of what may be millions.
        raise InvalidRequest(
            f"batch_size_per_key needs a count for each of {len(keys)} keys, not {len(sizes)}"
        )
    return JaggedBatch(
        keys,
        array_from(tensor.values, _ID_TYPES[tensor.id_type], "values"),
        array_from(tensor.lengths, INT32, "lengths"),
        weights=array_from(weights, FLOAT32, "weights") if weights else None,
        batch_size=batch_size,
        batch_size_per_key=sizes[:] if sizes else None,
    )
