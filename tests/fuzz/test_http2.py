"""Whatever a server sends, our HTTP/2 client gives messages or ends the call with a reason.

Set FUZZ_EXAMPLES for a longer run.
"""

import os
import random
import struct
import time
import tracemalloc
from contextlib import contextmanager
from unittest import mock

import hpack
import psutil
from grpc import StatusCode
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from shardbag.transport.addresses import Address
from shardbag.transport.security import Security
from shardbag.transport.streams import builtin
from tests.transport.streams.test_builtin import GRPC_HEADERS, frame, framed

fuzz = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 100)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
OPENING = frame(4, 0, 0, b"") + frame(1, 4, 1, hpack.Encoder().encode(GRPC_HEADERS))


@contextmanager
def bounded(size, module=builtin):
    """CPU time and memory in proportion to the input.

    Room for a size that the input only claims is left out, since no page of it is touched.
    """
    claimed, allocate = [], module.allocate

    def noting(count):
        claimed.append(count)
        return allocate(count)

    started = time.thread_time()
    tracemalloc.start()
    try:
        with mock.patch.object(module, "allocate", noting):
            yield
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak - sum(claimed) < 2**21 + 50 * size
    assert time.thread_time() - started < 2 + size * 2e-5


@st.composite
def damaged(draw, inputs):
    data = bytearray(draw(inputs))
    for _ in range(draw(st.integers(0, 3))):
        at = draw(st.integers(0, len(data)))
        data[at : at + draw(st.integers(0, 2))] = draw(st.binary(max_size=2))
    return bytes(data)


class Caller:
    """A stream in the midst of a large write, on a socket that keeps what it is sent."""

    def __init__(self):
        self.messages, self.endings, self.written = [], [], 0
        self.stream = builtin.BuiltinStream(Address("::1", 1), "name", "/a/b", Security(), self)
        self.stream.http2.connection_made(self)
        self.stream.write(bytes(100_000))

    def message_received(self, message):
        assert not self.endings
        self.messages.append(bytes(message))

    def call_ended(self, code, details):
        self.endings.append((code, details))

    def write(self, data):
        self.written += len(data)

    def writelines(self, chunks):
        self.written += sum(map(len, chunks))

    def became_writable(self): ...
    def going_away(self): ...
    def is_closing(self): ...

    def read(self, data, sizes=lambda: 2**30):
        unread = memoryview(data)
        while unread:
            space = self.stream.http2.get_buffer(-1)
            assert len(space), "asyncio fails on an empty buffer"
            size = min(len(space), len(unread), sizes())
            space[:size], unread = unread[:size], unread[size:]
            self.stream.http2.buffer_updated(size)
        return self


words = st.sampled_from([0, 1, 2, 2**14, 2**16, 2**24, 2**31 - 1, 2**31, 2**32 - 1])
packed = words.map(lambda word: struct.pack(">I", word))
messages = st.lists(st.binary(max_size=20) | st.just(bytes(70_000)), max_size=3).map(framed)
names = st.sampled_from([":status", "content-type", "grpc-status", "grpc-message", "x"])
values = st.sampled_from([b"200", b"404", b"0", b"7", b"application/grpc", b"%ff%"]) | st.binary()
blocks = st.lists(st.tuples(names, values), max_size=4).map(lambda h: hpack.Encoder().encode(h))
setting = st.builds(struct.pack, st.just(">HI"), st.integers(0, 7), words)
BODIES = {
    0: messages | packed.map(lambda size: b"\0" + size),
    1: blocks,
    3: packed,
    4: st.lists(setting, max_size=3).map(b"".join),
    6: st.binary(min_size=8, max_size=8),
    7: st.tuples(packed, packed, st.binary()).map(b"".join),
    8: packed,
    9: blocks,
}
flags = st.sampled_from([0, 0, 0, 4, 4, 1, 5, 8, 12, 36, 255])
frames = st.one_of(
    st.builds(frame, st.just(0), st.just(0), st.just(1), messages),
    *[
        st.builds(frame, st.just(kind), flags, st.sampled_from([1, 1, 0]), body)
        for kind, body in BODIES.items()
    ],
    st.builds(frame, st.integers(0, 12), flags, words, st.binary(max_size=12)),
)
sessions = st.lists(frames, max_size=8).map(lambda some: OPENING + b"".join(some))


@fuzz
@given(sessions | damaged(sessions) | st.binary(), st.integers(0, 99))
@example(OPENING + frame(1, 4, 1, b"\xff" * 65_000), 0)  # One endless integer.
@example(OPENING + frame(1, 4, 1, b"\x40\x01a\x7f\xa1\x1e" + bytes(4000) + b"\xbe" * 60_000), 0)
@example(OPENING + frame(9, 0, 1, bytes(60_000)) + frame(9, 0, 1, b"") * 3000, 0)
@example(OPENING + frame(0, 0, 1, b"\0\xff\xff\xff\xff"), 0)
def test_any_bytes_give_messages_or_one_ending_however_they_are_cut(data, seed):
    rng = random.Random(seed)
    with bounded(len(data)):
        whole = Caller().read(data)
    cut = Caller().read(data, lambda: rng.choice([1, 2, 9, 10, 5000, 10**6]))
    assert (cut.messages, cut.endings) == (whole.messages, whole.endings)
    assert sum(map(len, whole.messages)) <= len(data)
    assert whole.written <= 101_000 + 2 * len(data)
    whole.stream.http2.connection_lost(None)
    ((code, details),) = whole.endings
    assert isinstance(code, StatusCode) and details


@fuzz
@given(st.lists(frames, min_size=1, max_size=3).map(b"".join))
@example(frame(6, 0, 0, bytes(8)))
@example(frame(6, 0, 0, bytes(600)))
@example(frame(4, 0, 0, b""))
@example(frame(8, 0, 0, b"\0\0\0\1") + frame(8, 0, 1, b"\0\0\0\1"))
def test_a_server_that_does_not_read_cannot_make_answers_pile_up(data):
    caller = Caller().read(OPENING)
    caller.stream.http2.pause_writing()
    caller.read(data * min(2500, 10**6 // len(data)))
    assert caller.written <= 101_000 + 20_000


def test_a_size_that_is_only_claimed_takes_no_memory():
    before = psutil.Process().memory_info().rss
    caller = Caller().read(OPENING + frame(0, 0, 1, b"\0\x40\0\0\0some"))
    assert not caller.endings and psutil.Process().memory_info().rss - before < 2**26
