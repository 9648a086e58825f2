"""The slot that each address last held, so that a report can say which shard is down."""

import re

from shardbag.transport.addresses import Address
from shardbag.v1.model_pb2 import ShardStatus

# Pods come and go, each with a new address.
_MOST_ADDRESSES = 4096
# The debug page reads this too, in health.js.
_LAST_SEEN = re.compile(r"last seen as shard (\d+) of (\d+); ")

_slots: dict[Address, tuple[int, int]] = {}


def remember(address: Address, status: ShardStatus) -> None:
    _slots.pop(address, None)
    _slots[address] = status.slot, status.num_shards
    if len(_slots) > _MOST_ADDRESSES:
        del _slots[next(iter(_slots))]


def with_slot(address: Address, problem: str) -> str:
    if (last := _slots.get(address)) is None:
        return problem
    return f"last seen as shard {last[0]} of {last[1]}; {problem}"


def slot_in(problem: str) -> tuple[int, int] | None:
    """The slot and the number of shards that `with_slot` put there, if it did."""
    return (int(match[1]), int(match[2])) if (match := _LAST_SEEN.match(problem)) else None
