"""Calls that go round the client, and so round its checks."""

import queue
from contextlib import contextmanager

import grpc

from shardbag.v1.embeddings_pb2 import LookupResponse
from shardbag.v1.stream_pb2 import CallFrame, ReplyFrame

_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]


def unary_lookup(address, request, timeout=30, metadata=None):
    data = request if isinstance(request, bytes) else request.SerializeToString()
    with grpc.insecure_channel(address, _OPTIONS) as channel:
        call = channel.unary_unary("/shardbag.v1.Embeddings/Lookup")
        return LookupResponse.FromString(call(data, timeout=timeout, metadata=metadata))


class RawStream:
    """Reads frames with protobuf's own parser, and only when asked to."""

    def __init__(self, channel, path):
        self._outgoing = queue.SimpleQueue()
        self.frames = channel.stream_stream(path)(iter(self._outgoing.get, None), timeout=100)
        self.hello = self.read().hello

    def write(self, frame):
        self._outgoing.put(frame if isinstance(frame, bytes | None) else frame.SerializeToString())

    def read(self):
        return ReplyFrame.FromString(next(self.frames))

    def call(self, *calls):
        """Sends the calls in one frame. Returns each one's last reply, and its data."""
        self.write(CallFrame(calls=[{"id": number} | call for number, call in enumerate(calls)]))
        replies, data = {}, [b""] * len(calls)
        while len(replies) < len(calls):
            frame = self.read()
            for reply in frame.replies:
                data[reply.id] += frame.payload[reply.offset : reply.offset + reply.size]
                if len(data[reply.id]) == reply.total_size:
                    replies[reply.id] = reply
        return [(replies[number], data[number]) for number in range(len(calls))]


@contextmanager
def raw_stream(address, path):
    with grpc.insecure_channel(address, _OPTIONS) as channel:
        stream = RawStream(channel, path)
        try:
            yield stream
        finally:
            stream.write(None)
