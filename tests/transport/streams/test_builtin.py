"""Our end of a gRPC call against h2, which checks every frame and may send any legal one."""

import random
import struct

import pytest
from grpc import StatusCode
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.settings import SettingCodes

from shardbag.transport.addresses import Address
from shardbag.transport.security import Security
from shardbag.transport.streams import http2
from shardbag.transport.streams.builtin import BuiltinStream

GRPC_HEADERS = [(":status", "200"), ("content-type", "application/grpc")]


class Pair:
    """Both ends, joined by a transport that cuts the server's bytes at seeded places."""

    def __init__(self, seed=0, token=None):
        self.rng = random.Random(seed)
        self.messages, self.endings, self.events = [], [], []
        self.is_aborted = self.is_going_away = False
        self.server = H2Connection(H2Configuration(client_side=False, header_encoding="utf-8"))
        self.server.initiate_connection()
        security = Security(token=token)
        self.client = BuiltinStream(Address("127.0.0.1", 1), "name", "/a.B/C", security, self)
        self.client.http2.connection_made(self)

    def message_received(self, message):
        self.messages.append(message)

    def became_writable(self):
        pass

    def going_away(self):
        self.is_going_away = True

    def call_ended(self, code, details):
        self.endings.append((code, details))

    def write(self, data):
        self.events += self.server.receive_data(data)

    def writelines(self, chunks):
        assert all(chunks), "asyncio 3.12 and later never finish writing an empty chunk"
        self.write(b"".join(chunks))

    def is_closing(self):
        return self.is_aborted

    def abort(self):
        self.is_aborted = True

    def deliver(self, data=None):
        unread = memoryview(self.server.data_to_send() if data is None else data)
        while unread and not self.is_aborted:
            space = self.client.http2.get_buffer(-1)
            size = min(len(space), len(unread), self.rng.choice([1, 2, 9, 10, 5000, 10**6]))
            assert size
            space[:size], unread = unread[:size], unread[size:]
            self.client.http2.buffer_updated(size)

    def answering(self):
        self.server.send_headers(1, GRPC_HEADERS)
        self.deliver()
        return self

    def seen(self, kind):
        return [event for event in self.events if isinstance(event, kind)]


def framed(messages):
    return b"".join(struct.pack(">BI", 0, len(message)) + message for message in messages)


def frame(kind, flags, stream, body):
    return struct.pack(">IBI", len(body) << 8 | kind, flags, stream) + body


def some_messages(rng):
    return [rng.randbytes(rng.choice([0, 1, 5, 300, 70_000, 300_000])) for _ in range(12)]


@pytest.mark.parametrize("seed", range(40))
def test_messages_arrive_whole_however_they_are_framed_padded_and_cut(seed, monkeypatch):
    monkeypatch.setattr(http2, "WINDOW_BYTES", 200_000)  # So that it has to be topped up.
    pair = Pair(seed).answering()
    rng, server, pings = pair.rng, pair.server, []
    unsent = framed(messages := some_messages(rng))
    while unsent:
        padding = rng.choice([None, None, 0, 1, 255])
        room = server.local_flow_control_window(1) - 256
        size = min(rng.choice([0, 1, 4, 1000, 16_384, 150_000]), room)
        server.send_data(1, unsent[:size], pad_length=padding)
        unsent = unsent[size:]
        if rng.random() < 0.1:
            pings.append(rng.randbytes(8))
            server.ping(pings[-1])
        if rng.random() < 0.5 or server.local_flow_control_window(1) < 1000:
            pair.deliver()
    pair.deliver()
    assert [bytes(message) for message in pair.messages] == messages
    assert [event.ping_data for event in pair.seen(events.PingAckReceived)] == pings
    assert not pair.endings


@pytest.mark.parametrize("seed", range(20))
def test_writes_keep_to_the_servers_windows_and_frame_size_as_they_change(seed):
    pair = Pair(seed).answering()
    rng, server = pair.rng, pair.server
    for message in (messages := some_messages(rng)):
        pair.client.write(message)  # h2 raises if a frame is too large, or passes a window.
        while not pair.client.http2.is_writable:
            if rng.random() < 0.2:
                server.update_settings({SettingCodes.MAX_FRAME_SIZE: rng.randrange(2**14, 2**18)})
            else:
                server.increment_flow_control_window(
                    rng.randrange(1, 90_000), rng.choice([None, 1])
                )
            pair.deliver()
    assert b"".join(event.data for event in pair.seen(events.DataReceived)) == framed(messages)


def test_a_new_initial_window_changes_the_open_streams_too():
    pair = Pair().answering()
    for window, sent in ((10, 10), (4, 10), (25, 25)):
        pair.deliver(frame(4, 0, 0, struct.pack(">HI", 4, window)))
        if pair.client.http2.is_writable:
            pair.client.write(bytes(100))
        assert sum(len(event.data) for event in pair.seen(events.DataReceived)) == sent


def test_it_is_not_writable_while_the_socket_is_full():
    stream = Pair().answering().client.http2
    stream.pause_writing()
    assert not stream.is_writable
    stream.resume_writing()
    assert stream.is_writable


def test_long_headers_cross_in_several_frames_both_ways():
    token = "".join(random.Random(0).choices("{}<>^$#", k=20_000))
    pair = Pair(token=token)
    (request,) = pair.seen(events.RequestReceived)
    assert dict(request.headers) == {
        ":method": "POST",
        ":scheme": "http",
        ":path": "/a.B/C",
        ":authority": "name:1",
        "content-type": "application/grpc",
        "te": "trailers",
        "authorization": f"Bearer {token}",
    }
    pair.server.send_headers(1, [*GRPC_HEADERS, ("long", token)])
    pair.deliver()
    assert pair.client.headers["long"] == token


def test_the_token_stays_out_of_an_applications_debug_log(caplog):
    with caplog.at_level("DEBUG"):
        pair = Pair(token="secret")
    assert not [record for record in caplog.records if record.funcName in ("add", "encode")]
    (request,) = pair.seen(events.RequestReceived)
    assert not any(header.indexable for header in request.headers)


@pytest.mark.parametrize("size", [126, 127, 128, 254, 255, 256, 16_510, 16_511])
def test_a_header_may_have_any_length(size):
    token = "x" * (size - len("Bearer "))
    (request,) = Pair(token=token).seen(events.RequestReceived)
    assert dict(request.headers)["authorization"] == f"Bearer {token}"


def test_headers_may_have_padding_and_a_priority():
    pair = Pair()
    pair.deliver()
    block = pair.server.encoder.encode(GRPC_HEADERS)
    pair.deliver(frame(1, 4 | 8 | 32, 1, b"\x03" + bytes(5) + block + bytes(3)))
    assert pair.client.headers == dict(GRPC_HEADERS)


def test_a_graceful_goaway_and_unknown_frames_leave_the_call_running():
    pair = Pair().answering()
    pair.deliver(frame(7, 0, 0, struct.pack(">II", 1, 0)) + frame(99, 0, 7, b"new"))
    pair.deliver(frame(0, 0, 1, framed([b"late"])))
    assert (pair.messages, pair.endings) == ([b"late"], [])
    assert pair.is_going_away


def test_the_status_ends_the_call_after_its_messages():
    pair = Pair().answering()
    pair.server.send_data(1, framed([b"last"]))
    pair.server.send_headers(1, [("grpc-status", "8"), ("grpc-message", "%C3%BC 5%25")], True)
    pair.deliver()
    assert pair.messages == [b"last"]
    assert pair.endings == [(StatusCode.RESOURCE_EXHAUSTED, "ü 5%")]
    assert not pair.is_aborted  # In the midst of a read, that would break asyncio's TLS.
    pair.client.http2.close()
    assert pair.is_aborted and len(pair.endings) == 1


@pytest.mark.parametrize(
    ("headers", "code", "details"),
    [
        ([*GRPC_HEADERS, ("grpc-status", "12")], StatusCode.UNIMPLEMENTED, "UNIMPLEMENTED"),
        ([*GRPC_HEADERS, ("grpc-status", "x")], StatusCode.UNKNOWN, "UNKNOWN"),
        ([(":status", "502")], StatusCode.UNAVAILABLE, "HTTP status 502"),
        ([(":status", "401")], StatusCode.UNAUTHENTICATED, "HTTP status 401"),
        ([(":status", "200")], StatusCode.UNAVAILABLE, "is it a gRPC port"),
        (GRPC_HEADERS, StatusCode.UNAVAILABLE, "no status"),
    ],
)
def test_a_call_that_is_refused_says_why(headers, code, details):
    pair = Pair()
    pair.server.send_headers(1, headers, end_stream=True)
    pair.deliver()
    ((got, why),) = pair.endings
    assert got == code and details in why


@pytest.mark.parametrize(
    ("data", "details"),
    [
        (frame(3, 0, 1, struct.pack(">I", 8)), "reset, with HTTP/2 error 8"),
        (frame(7, 0, 0, struct.pack(">II", 1, 11) + b"too_many_pings"), "too_many_pings"),
        (frame(7, 0, 0, struct.pack(">II", 0, 0)), "going away"),
        (frame(0, 1, 1, b""), "no status"),
        (frame(0, 0, 1, b"\x01\0\0\0\x01x"), "compressed"),
        (frame(0, 0, 3, framed([b"x"])), "on stream 3"),
        (frame(0, 8, 1, b"\x09abc"), "9 of them padding"),
        (frame(1, 4, 1, b"\xff\xff\xff\xff\xff\xff"), "malformed"),
        (frame(4, 0, 0, b"12345"), "malformed"),
        (frame(4, 0, 0, struct.pack(">HI", 5, 0)), "largest frame"),
        (frame(6, 0, 0, bytes(70_000)), "70000 bytes"),
        (frame(9, 0, 1, bytes(16_000)) * 5, "headers pass"),
        (frame(8, 0, 1, b"1"), "malformed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_stream_ends_the_call_once_and_gives_no_message(data, details):
    pair = Pair().answering()
    pair.deliver(data + frame(0, 0, 1, framed([b"after"])))
    pair.client.http2.connection_lost(None)
    ((code, why),) = pair.endings
    assert code == StatusCode.UNAVAILABLE and details in why
    assert not pair.messages and not pair.client.http2.is_writable


def test_half_a_message_is_never_delivered():
    pair = Pair().answering()
    pair.deliver(frame(0, 0, 1, framed([bytes(200_000)]))[:-1])
    pair.client.http2.connection_lost(ConnectionResetError("reset by peer"))
    assert (pair.messages, pair.endings) == ([], [(StatusCode.UNAVAILABLE, "reset by peer")])
