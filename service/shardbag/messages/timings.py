"""Timings, from messages. The other way needs no code: their fields are the message's."""

from shardbag.base.context import Timings
from shardbag.base.timings import in_order
from shardbag.v1 import stream_pb2


def decode_timings(message: stream_pb2.Timings) -> Timings:
    timings: Timings = {"shard": message.shard} if message.HasField("shard") else {}
    if message.HasField("attempts"):
        timings |= {name: getattr(message, name) for name in ("address", "attempts", "is_answered")}
    return timings | {
        "seconds": message.seconds,
        "stages": in_order(message.stages),
        "calls": list(map(decode_timings, message.calls)),
    }
