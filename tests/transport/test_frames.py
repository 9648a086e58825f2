"""The hand-written parts of the encoding, against protobuf's own."""

import random

import numpy as np
from google.protobuf.message import DecodeError

from shardbag.base.errors import NotFound
from shardbag.transport.admission import AdmissionQueue, Reservation
from shardbag.transport.frames import decode_reply_frame, with_field
from shardbag.transport.outbox import FRAME_BYTES, Outbox, ReplyBody
from shardbag.v1.embeddings_pb2 import LookupResponse
from shardbag.v1.stream_pb2 import ReplyFrame


def varint(number, width):
    """At least `width` bytes long, as protobuf allows."""
    count = max(width, -(-number.bit_length() // 7))
    return bytes(number >> 7 * i & 127 | 128 * (i < count - 1) for i in range(count))


def any_valid_frame(rng):
    """Fields in any order, repeated or unknown, with varints of any width."""

    def delimited(number, data):
        tag = varint(number << 3 | 2, rng.choice([1, 1, 1, 2]))
        return tag + varint(len(data), rng.choice([1, 2, 4, 5, 5, 5])) + data

    def field():
        reply = {"id": rng.getrandbits(64), "response": rng.randbytes(3)}
        payload = delimited(1, rng.randbytes(rng.choice([0, 1, 127, 128, 20_000])))
        return rng.choice(
            [
                payload,
                payload,
                ReplyFrame(replies=[reply]).SerializeToString(),
                ReplyFrame(hello={"max_request_bytes": 9}, draining=True).SerializeToString(),
                delimited(rng.randrange(20, 3000), rng.randbytes(5)),
                varint(1 << 3, 1) + varint(rng.getrandbits(30), 5),  # field 1, as another type
            ]
        )

    return b"".join(field() for _ in range(rng.randrange(6)))


def ours(data):
    frame, payload = decode_reply_frame(memoryview(data))
    frame.payload = bytes(payload)
    return frame


def protobufs(data):
    frame = ReplyFrame.FromString(data)
    frame.payload = frame.payload
    return frame


def outcome(decode, data):
    try:
        return decode(data)
    except DecodeError:
        return None


def test_every_valid_encoding_is_read_as_protobuf_reads_it():
    rng, without_copy = random.Random(1), 0
    for _ in range(3000):
        data = any_valid_frame(rng)
        assert ours(data) == protobufs(data)
        without_copy += decode_reply_frame(memoryview(data))[1].obj is data
    assert 100 < without_copy < 2900


def test_damaged_frames_are_read_or_refused_as_protobuf_does():
    rng, refused = random.Random(2), 0
    for _ in range(5000):
        data = bytearray(with_field(1, [rng.randbytes(rng.randrange(20))], any_valid_frame(rng)))
        data[rng.randrange(min(len(data), rng.choice([6, 40])))] = rng.getrandbits(8)
        data = bytes(data[: rng.choice([None, rng.randrange(40)])])
        expected = outcome(protobufs, data)
        assert outcome(ours, data) == expected
        refused += expected is None
    assert 500 < refused < 4500


def test_protobuf_reads_what_is_written_by_hand():
    rest = LookupResponse(keys=["a"], version=7)
    for size in (0, 1, 127, 128, 2**14 - 1, 2**14, 2**21 - 1, 2**21):
        values = random.Random(size).randbytes(size)
        chunks = [values[:5], memoryview(values)[5:]]
        data = with_field(LookupResponse.VALUES_FIELD_NUMBER, chunks, rest.SerializeToString())
        assert LookupResponse.FromString(data) == LookupResponse(
            keys=["a"], version=7, values=values
        )


def test_a_small_reply_passes_a_large_one_and_each_frees_its_place_at_its_end():
    admission, outbox = AdmissionQueue("it", 3, 100), Outbox()
    large = np.random.default_rng(0).bytes(2 * FRAME_BYTES + 5)
    parts = [memoryview(large)[:9], memoryview(b""), memoryview(large)[9:]]
    outcomes = [
        ReplyBody(b"L", parts),
        ReplyBody(b"s", [memoryview(b"small")]),
        NotFound("no such"),
    ]
    for call_id, each in enumerate(outcomes):
        (reservation := Reservation()).take(admission, 1)
        outbox.put(call_id, each, reservation)

    received, last, frames = [b""] * 3, {}, []
    while outbox:
        data, reservations = outbox.next_frame(ReplyFrame())
        frame = ReplyFrame.FromString(data)
        for reply in frame.replies:
            received[reply.id] += frame.payload[reply.offset : reply.offset + reply.size]
            last[reply.id] = reply.response, reply.code, reply.error
        for reservation in reservations:
            reservation.give_back()
        frames.append(([reply.id for reply in frame.replies], admission.requests))
    assert frames == [([0], 3), ([1, 2], 1), ([0], 1), ([0], 0)]
    assert received == [large, b"small", b""]
    assert last == {0: (b"L", 0, ""), 1: (b"s", 0, ""), 2: (b"", 5, "no such")}


def test_a_reply_of_two_frames_goes_whole_and_alone():
    outbox, sizes = Outbox(), [1, 2 * FRAME_BYTES, 2]
    for call_id, size in enumerate(sizes):
        outbox.put(call_id, ReplyBody(b"", [memoryview(bytes(size))]), Reservation())
    frames = [ReplyFrame.FromString(outbox.next_frame(ReplyFrame())[0]) for _ in sizes]
    assert [[reply.size for reply in frame.replies] for frame in frames] == [[n] for n in sizes]
    assert not outbox
