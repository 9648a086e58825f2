"""The answers to lookups, to and from messages."""

from functools import lru_cache
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import Error, InvalidRequest, NotFound
from shardbag.messages.lookups import INT32, VALUE_TYPES
from shardbag.model.schema import Dtype, row_bytes
from shardbag.request.pooled import Floats, Group, Pooled, SequenceOutput, StoredForm
from shardbag.request.request import Request
from shardbag.transport.connection import Received
from shardbag.transport.frames import raw_bytes
from shardbag.transport.outbox import ReplyBody, pays_in_place, reply_in_place
from shardbag.v1 import embeddings_pb2 as pb
from shardbag.v1.model_pb2 import VALUE_TYPE_FLOAT16
from shardbag.v1.stream_pb2 import Timings

_DTYPES: dict[str, Dtype | None] = {"": None} | {name: name for name in get_args(Dtype)}
_BYTE = np.dtype("u1")
TOO_OLD_FOR_BASE = (
    "this router or its shards are too old to know lines of versions, so base is not served"
)


class LookupReply:
    """A router's reply to one lookup. `call_id` is None if that came as a unary call."""

    def __init__(self, call_id: int | None) -> None:
        self.request: Request | None = None
        """Once it has been decoded."""
        self._call_id = call_id
        self._in_place: tuple[Floats, ReplyBody] | None = None

    def allocate(self, pooled: Pooled, shape: tuple[int, int]) -> Floats:
        """The answer's matrix: inside the message that will be sent, where that pays."""
        dtype = pooled.values.dtype
        size = shape[0] * shape[1] * dtype.itemsize
        if not pooled.sequences and pays_in_place(self._call_id, size):
            reply = reply_in_place(self._call_id, self.encode(pooled).response, size)
            self._in_place = np.ndarray(shape, dtype, reply.data[0]), reply
            return self._in_place[0]
        return np.empty(shape, dtype)

    def encode(self, pooled: Pooled) -> ReplyBody:
        if self._in_place is not None and self._in_place[0] is pooled.values:
            return self._in_place[1]
        # A unary response has to carry its sequences' rows itself.
        assert self.request is not None
        return _encode_response(pooled, self._call_id is None, self.request)


def _encode_response(pooled: Pooled, inline_sequences: bool, request: Request) -> ReplyBody:
    """The response without its values, and the values."""
    groups, stored = pooled._groups, pooled._stored or {}
    rest = pb.LookupResponse(
        batch_size=len(groups[0].values if groups else pooled.values),
        version=pooled.version,
        version_uid=pooled._version_uid,
        value_type=VALUE_TYPE_FLOAT16 if pooled.values.itemsize == 2 else None,
        missing=pooled.missing,
        copies_used=pooled._copies_used,
    )
    if request.id_kinds is not None and request.id_kinds.strings:
        rest.has_checked_strings = True
    if pooled.timings is not None:
        rest.timings.CopyFrom(Timings(**pooled.timings))
    if request.options.base is not None:
        rest.base, rest.line_uid = request.options.base, pooled._line_uid
    for name, counts in pooled._unknown.items() if pooled._unknown else ():
        rest.unknown.add(output=name, count=int(counts.sum()), in_each_bag=counts.tobytes())
    arrays = [pooled.values] if groups is None else []
    for outputs, features, values, dtype in groups or ():
        names = features if request.is_variable else None
        rest.groups.add(batch_size=len(values), outputs=outputs, features=names, stored_dtype=dtype)
        arrays.append(values)
    for name, (values, lengths) in pooled.sequences.items():
        dtype, dim = stored.get(name) or (None, values.shape[1])
        sequence = rest.sequences.add(
            name=name, dim=dim, lengths=lengths.tobytes(), stored_dtype=dtype
        )
        if inline_sequences:
            sequence.values = values.tobytes()
        else:
            arrays.append(values)
    head = _encode_outputs(tuple(pooled.keys), tuple(pooled.dims))
    return ReplyBody(head + rest.SerializeToString(), list(map(raw_bytes, arrays)))


@lru_cache(maxsize=64)
def _encode_outputs(keys: tuple[str, ...], dims: tuple[int, ...]) -> bytes:
    return pb.LookupResponse(keys=keys, dims=dims).SerializeToString()


def decode_response(received: Received, request: Request) -> Pooled:
    """Its arrays are views of the reply."""
    message = pb.LookupResponse.FromString(received.response)
    if request.options.base is not None and not message.HasField("base"):
        raise NotFound(TOO_OLD_FOR_BASE)
    if request.id_kinds and request.id_kinds.strings and not message.has_checked_strings:
        raise InvalidRequest("the request has string keys, and this router is too old for them")
    dims, reader = message.dims[:], _Reader(received.data, VALUE_TYPES[message.value_type])
    groups, copies_used = [], message.copies_used
    for group in message.groups:
        outputs, dtype = group.outputs[:], _DTYPES[group.stored_dtype]
        matrix = reader.take(group.batch_size, [dims[output] for output in outputs], dtype)
        groups.append(Group(outputs, group.features[:], matrix, dtype))
    has_groups = bool(groups or copies_used)
    values = reader.take(request.batch_size, [] if has_groups else dims, None)
    sequences, stored = {}, {}
    for sequence in message.sequences:
        lengths, dtype = np.frombuffer(sequence.lengths, INT32), _DTYPES[sequence.stored_dtype]
        rows = reader.take(int(lengths.sum()), [sequence.dim], dtype)
        sequences[sequence.name] = SequenceOutput(rows, lengths.copy())
        if dtype is not None:
            stored[sequence.name] = StoredForm(dtype, sequence.dim)
    reader.finish()
    pooled = Pooled(message.keys[:], dims, values, message.version, message.missing[:], sequences)
    pooled._groups, pooled._stored = groups if has_groups else None, stored or None
    pooled._version_uid, pooled._copies_used = message.version_uid, copies_used
    pooled._line_uid = message.line_uid
    if unknown := message.unknown:
        pooled._unknown = {each.output: np.frombuffer(each.in_each_bag, INT32) for each in unknown}
    return pooled


class _Reader:
    """Cuts a reply's data into matrices."""

    def __init__(self, data: memoryview, dtype: np.dtype[Any]) -> None:
        self._data, self._dtype, self._offset = data, dtype, 0

    def take(self, rows: int, dims: list[int], stored: Dtype | None) -> NDArray[Any]:
        dtype = _BYTE if stored else self._dtype
        columns = sum([row_bytes(stored, dim) for dim in dims] if stored else dims)
        start = self._offset
        self._offset += rows * columns * dtype.itemsize
        if self._offset > len(self._data):
            self.finish()
        return np.ndarray((rows, columns), dtype, self._data[start : self._offset])

    def finish(self) -> None:
        if self._offset != len(self._data):
            raise Error(f"the router sent {len(self._data)} bytes of values, not {self._offset}")
