"""How the models of a root share one set of shards."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from shardbag.base.sizes import format_bytes
from shardbag.model.plan import Plan


def rotated(plan: Plan, name: str) -> Plan:
    """Every plan fills slot 0 first. This starts each model at a slot of its own."""
    turn = int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "big")
    moved = [replace(piece, shard=(piece.shard + turn) % plan.num_shards) for piece in plan.pieces]
    return Plan(plan.num_shards, tuple(sorted(moved, key=lambda piece: piece.shard)))


def left_out(
    needs: Mapping[str, Sequence[int]], memory: int | None, leased: Collection[str] = ()
) -> dict[str, str]:
    """The models that get no memory, and why. `needs` has each model's bytes on every slot.

    Leased models come first, and then the others by name. A model must fit on every slot, so all
    shards leave out the same ones.
    """
    refused: dict[str, str] = {}
    if memory is None or not needs:
        return refused
    used = [0] * max(map(len, needs.values()))
    for name in sorted(needs, key=lambda name: (name not in leased, name)):
        after = [held + needed for held, needed in zip(used, needs[name], strict=True)]
        if name in leased or max(after) <= memory:
            used = after
            continue
        slot = after.index(max(after))
        refused[name] = (
            f"it does not fit: it needs {format_bytes(needs[name][slot])} on shard {slot}, where "
            f"other models take {format_bytes(used[slot])}, and --memory is {format_bytes(memory)}"
        )
    return refused
