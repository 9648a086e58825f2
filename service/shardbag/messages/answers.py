"""The answers to lookups, to and from messages."""

from functools import lru_cache
from typing import Any

import numpy as np

from shardbag.base.errors import Error
from shardbag.messages.lookups import INT32, VALUE_TYPES
from shardbag.request.pooled import Floats, Group, Pooled, SequenceOutput
from shardbag.transport.connection import Received
from shardbag.transport.frames import raw_bytes
from shardbag.transport.outbox import ReplyBody
from shardbag.v1 import embeddings_pb2 as pb
from shardbag.v1.model_pb2 import VALUE_TYPE_FLOAT16

# A smaller result is copied, so that it does not keep a whole frame in memory.
_WORTH_KEEPING = 2**18


def encode_response(pooled: Pooled, inline_sequences: bool) -> ReplyBody:
    """The response without its values, and the values."""
    rest = pb.LookupResponse(
        batch_size=len(pooled.values),
        version=pooled.version,
        version_uid=pooled._version_uid,
        value_type=VALUE_TYPE_FLOAT16 if pooled.values.itemsize == 2 else None,
        missing=pooled.missing,
    )
    arrays = [pooled.values] if pooled._groups is None else []
    for outputs, features, values in pooled._groups or ():
        rest.groups.add(batch_size=len(values), outputs=outputs, features=features)
        arrays.append(values)
    for name, (values, lengths) in pooled.sequences.items():
        sequence = rest.sequences.add(name=name, dim=values.shape[1], lengths=lengths.tobytes())
        if inline_sequences:
            sequence.values = values.tobytes()
        else:
            arrays.append(values)
    head = _encode_outputs(tuple(pooled.keys), tuple(pooled.dims))
    return ReplyBody(head + rest.SerializeToString(), list(map(raw_bytes, arrays)))


@lru_cache(maxsize=64)
def _encode_outputs(keys: tuple[str, ...], dims: tuple[int, ...]) -> bytes:
    return pb.LookupResponse(keys=keys, dims=dims).SerializeToString()


def decode_response(received: Received, batch_size: int) -> Pooled:
    message = pb.LookupResponse.FromString(received.response)
    dims, reader = message.dims[:], _Reader(received.data, VALUE_TYPES[message.value_type])
    groups = [
        Group(
            group.outputs[:],
            group.features[:],
            reader.take(group.batch_size, sum([dims[output] for output in group.outputs])),
        )
        for group in message.groups
    ]
    values = groups[0].values if groups else reader.take(batch_size, sum(dims))
    sequences = {}
    for sequence in message.sequences:
        lengths = np.frombuffer(sequence.lengths, INT32).copy()
        rows = reader.take(int(lengths.sum()), sequence.dim)
        sequences[sequence.name] = SequenceOutput(rows, lengths)
    reader.finish()
    keys, missing, uid = message.keys[:], message.missing[:], message.version_uid
    return Pooled(keys, dims, values, message.version, missing, sequences, groups or None, uid)


class _Reader:
    """Cuts a reply's data into matrices."""

    def __init__(self, data: memoryview, dtype: np.dtype[Any]) -> None:
        self._data, self._dtype, self._offset = data, dtype, 0

    def take(self, rows: int, columns: int) -> Floats:
        start, size = self._offset, rows * columns * self._dtype.itemsize
        self._offset += size
        if self._offset > len(self._data):
            self.finish()
        values: Floats = np.ndarray((rows, columns), self._dtype, self._data[start : self._offset])
        # Callers write into results, and torch.from_numpy wants them writable.
        return values.copy() if size < _WORTH_KEEPING or self._data.readonly else values

    def finish(self) -> None:
        if self._offset != len(self._data):
            raise Error(f"the router sent {len(self._data)} bytes of values, not {self._offset}")
