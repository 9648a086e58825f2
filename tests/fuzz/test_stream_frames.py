"""Whatever frames arrive on a stream, each end gives results or a named error.

Set FUZZ_EXAMPLES for a longer run.
"""

import asyncio
from collections import Counter, defaultdict

from hypothesis import example, given
from hypothesis import strategies as st

from shardbag.base.errors import Error, InvalidRequest
from shardbag.transport import connection as connection_module
from shardbag.transport.addresses import Address
from shardbag.transport.channels import MAX_QUEUED_HEADER, SHARD_STREAM
from shardbag.transport.connection import Connection
from shardbag.transport.frames import with_field
from shardbag.transport.responder import Responder
from shardbag.v1.stream_pb2 import CallFrame, ReplyFrame
from tests.fuzz.test_http2 import bounded, damaged, fuzz
from tests.transport.calls import PLAIN, Call, echo

huge = st.sampled_from([2**31, 2**32, 2**40, 2**63, 2**64 - 1])
small = st.integers(0, 4)
numbers = st.one_of(small, small, small, huge)
HELLO = ReplyFrame(hello={"max_request_bytes": 100}).SerializeToString()


def reply_frame(replies, payload=b"abcdefgh", is_first=True, **rest):
    if is_first:
        encoded = ReplyFrame(replies=replies, **rest).SerializeToString()
        return with_field(ReplyFrame.PAYLOAD_FIELD_NUMBER, [payload], encoded)
    return ReplyFrame(replies=replies, payload=payload, **rest).SerializeToString()


replies = st.fixed_dictionaries(
    {"id": st.integers(0, 3), "offset": numbers, "size": numbers, "total_size": numbers},
    optional={"code": st.sampled_from([0, 0, 3, 14, 2**32 - 1]), "response": st.binary(max_size=4)},
)
reply_frames = st.builds(
    reply_frame, st.lists(replies, max_size=4), is_first=st.booleans(), draining=st.booleans()
)


class DeafStream:
    is_writable = False

    def __init__(self, *_):
        self.headers = {}


@fuzz
@given(
    st.lists(reply_frames | damaged(reply_frames), max_size=4),
    st.sampled_from([HELLO] * 5 + [b""]),
    st.sampled_from(["7"] * 5 + ["", "-1", "x", "²", "9" * 5000]),
)
@example([reply_frame([{"id": 1, "size": 1, "total_size": n} for n in (2, 3)])], HELLO, "7")
@example([reply_frame([{"id": 1, "size": 1, "total_size": 2**64 - 1}])], HELLO, "7")
def test_a_caller_gets_exactly_the_bytes_that_were_sent_or_an_error(messages, hello, bound):
    async def main():
        address, read = Address("::1", 1), []
        connection = Connection(address, "", SHARD_STREAM, PLAIN, lambda _: None, DeafStream)
        connection._stream.headers[MAX_QUEUED_HEADER] = bound
        calls = [Call(connection) for _ in range(2)]
        with bounded(sum(map(len, messages)), connection_module):
            try:
                for message in (hello, *messages):
                    read.append(message)
                    connection.message_received(memoryview(bytearray(message)))
                    assert connection.is_greeted and connection.max_load > 0
            except ValueError as error:  # Either transport ends the call with it.
                assert str(error)
        for call in calls:
            if call.reply.done() and not isinstance(call.reply.exception(), Error):
                assert bytes(call.reply.result().data) == sent_to(call.id, read)

    asyncio.run(main())


def sent_to(call_id, messages):
    """By protobuf's own parser. The parts must agree on their total."""
    data, totals = b"", set()
    for frame in map(ReplyFrame.FromString, messages):
        for reply in (each for each in frame.replies if each.id == call_id):
            part = frame.payload[reply.offset : reply.offset + reply.size]
            if len(part) == reply.total_size:
                return part
            data, totals = data + part, totals | {reply.total_size}
            if totals == {len(data)}:
                return data
    return None


calls = st.fixed_dictionaries(
    {"id": st.integers(0, 20) | huge, "request": st.binary(max_size=9) | st.just(bytes(140_000))},
    optional={
        "method": st.integers(-1, 9),
        "timeout_us": numbers,
        "request_ids": st.lists(st.text(max_size=4), max_size=2),
    },
)
call_frames = st.builds(
    CallFrame,
    calls=st.lists(calls, max_size=4),
    cancel=st.lists(numbers, max_size=2),
    ping=st.booleans(),
).map(lambda frame: frame.SerializeToString())


class Context:
    def __init__(self, messages):
        self._unread, self.written = iter(messages), []

    async def read(self):
        await asyncio.sleep(0)
        return next(self._unread, None)

    async def write(self, data):
        self.written.append(data)


def handle(call):
    """At once, later, or with an error."""

    async def later():
        return echo(call)

    if call.method == 3:
        raise InvalidRequest("no")
    return later() if call.method % 2 else echo(call)


@fuzz
@given(st.lists(call_frames | damaged(call_frames) | st.binary(), max_size=4))
@example([b"\x0a\x00" * 50_000])  # Many empty calls.
@example([b"\x7b" * 50_000])  # Groups within groups.
@example([CallFrame(cancel=range(50_000)).SerializeToString()])
def test_a_server_answers_every_call_or_ends_the_stream_with_an_error(messages):
    context = Context(messages)
    with bounded(sum(map(len, messages))):
        try:
            asyncio.run(asyncio.wait_for(Responder(context, handle, 2**20).run(), 20))
        except InvalidRequest:
            context = None
    if context is None:
        return
    asked, cancelled, answered = defaultdict(list), set(), Counter()
    for frame in map(CallFrame.FromString, messages):
        cancelled.update(frame.cancel)
        for call in frame.calls:
            asked[call.id].append(call.request)
    for frame in map(ReplyFrame.FromString, context.written):
        for reply in frame.replies:
            answered[reply.id] += 1
            data = frame.payload[reply.offset : reply.offset + reply.size]
            assert reply.error == "no" or data in asked[reply.id]
    assert all(answered[each] == len(asked[each]) for each in asked.keys() - cancelled)
