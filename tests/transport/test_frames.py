"""The hand-written parts of the encoding, against protobuf's own."""

import random

import numpy as np
import pytest
from google.protobuf.message import DecodeError

from shardbag import native
from shardbag.base.errors import InvalidRequest, NotFound
from shardbag.messages import pools
from shardbag.transport import frames
from shardbag.transport.admission import AdmissionQueue, Reservation
from shardbag.transport.frames import decode_reply_frame, with_field
from shardbag.transport.outbox import FRAME_BYTES, Outbox, ReplyBody, reply_in_frames
from shardbag.v1.embeddings_pb2 import LookupResponse
from shardbag.v1.shards_pb2 import Bags, PoolRequest
from shardbag.v1.stream_pb2 import METHOD_POOL, Call, CallFrame, ReplyFrame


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
        (data,), reservations = outbox.next_frames(ReplyFrame())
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
    frames = [ReplyFrame.FromString(*outbox.next_frames(ReplyFrame())[0]) for _ in sizes]
    assert [[reply.size for reply in frame.replies] for frame in frames] == [[n] for n in sizes]
    assert not outbox


def test_a_large_frame_of_calls_is_read_as_protobuf_reads_it(monkeypatch):
    monkeypatch.setattr(frames, "LARGE_BYTES", 0)
    rng, views = random.Random(0), 0
    for _ in range(3000):
        data = bytearray(CallFrame(cancel=[9], ping=True).SerializeToString())
        for number in range(rng.randrange(3)):
            call = Call(
                id=100 * number, method=METHOD_POOL, request_ids=["a"] * rng.choice([1, 20])
            )
            parts = [with_field(3, [rng.randbytes(rng.randrange(3))], b"") for _ in range(2)]
            data += with_field(1, [parts[0], call.SerializeToString(), parts[1]], b"")
        if rng.random() < 0.6:
            data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            expected = CallFrame.FromString(bytes(data))
        except DecodeError:
            with pytest.raises(InvalidRequest):
                frames.decode_call_frame(bytes(data))
            continue
        frame, requests = frames.decode_call_frame(bytes(data))
        if len({call.id for call in expected.calls}) == len(expected.calls):  # Or it is refused.
            for call in frame.calls:
                call.request = bytes(requests.get(call.id) or call.request)
            assert frame == expected, data
            views += sum(isinstance(each, memoryview) for each in requests.values())
    assert views > 500


def test_a_large_pool_request_is_read_as_protobuf_reads_it(monkeypatch):
    def decoded(data, large_bytes):
        monkeypatch.setattr(pools, "LARGE_BYTES", large_bytes)
        try:
            request, count, decode = pools.decode_pool_request(data)
            sets = [[np.asarray(part).tobytes() for part in bags] for bags in decode(True)]
        except InvalidRequest:
            return None
        return request.slot, request.model, count, sets

    rng, outcomes = random.Random(0), set()
    for _ in range(3000):
        sets = b""
        for _ in range(rng.randrange(3)):
            # Joined messages merge, so a field may come twice, or be empty the second time.
            fields = [Bags(pieces=bytes(4), lengths=bytes(8)).SerializeToString()]
            for number in rng.choices([3, 3, 4, 4, 7, 15], k=rng.randrange(4)):
                fields.append(with_field(number, [rng.randbytes(rng.choice([0, 8]))], b""))
            sets += with_field(PoolRequest.BAGS_FIELD_NUMBER, fields, b"")
        data = bytearray(sets + PoolRequest(slot=300, model="m").SerializeToString())
        if rng.random() < 0.6:
            data[rng.randrange(len(data))] = rng.randrange(256)
        expected = decoded(bytes(data), 2**30)
        assert decoded(bytes(data), 0) == expected, data
        outcomes.add(expected is None)
    assert outcomes == {True, False}


@pytest.mark.parametrize("is_slow_link", [False, True])
@pytest.mark.parametrize(
    ("mebibytes", "count"),
    [([0], 0), ([0.1, 0.2], 0), ([3, 0, 5], 1), ([3, 1, 1, 4, 0], 3), ([0, 9, 1], 0)],
)
def test_blocks_that_were_written_into_frames_arrive_in_order(mebibytes, count, is_slow_link):
    sizes = [int(size * 2**20) for size in mebibytes]
    body, outbox = reply_in_frames(7, b"done", sizes, native.ByteBuffer), Outbox(is_slow_link)
    for number, block in enumerate(body.data):
        np.frombuffer(block, np.uint8)[:] = number
    outbox.put(7, body, "reservation")
    data, in_place = b"", 0
    while outbox:
        (message,), reservations = outbox.next_frames(ReplyFrame())
        in_place += any(message == bytes(each) for each in body.messages)
        frame, payload = decode_reply_frame(memoryview(message))
        (reply,) = frame.replies
        data += payload[reply.offset :][: reply.size]
        # A caller takes the reply as ended once it has all the bytes.
        is_last = len(data) == reply.total_size
        assert (reply.response, reservations) == (
            (b"done", ["reservation"]) if is_last else (b"", [])
        )
    assert data == b"".join(bytes([number]) * size for number, size in enumerate(sizes))
    if count and not is_slow_link:
        assert in_place == len(body.messages) == count


def test_news_for_the_caller_does_not_hold_up_a_reply_that_is_framed_already():
    body, outbox = reply_in_frames(7, b"", [2**20], native.ByteBuffer), Outbox()
    outbox.put(7, body, "reservation")
    (news, reply), reservations = outbox.next_frames(ReplyFrame(changed=True))
    assert ReplyFrame.FromString(news).changed
    assert (reply, reservations, len(outbox)) == (bytes(body.messages[0]), ["reservation"], 0)
