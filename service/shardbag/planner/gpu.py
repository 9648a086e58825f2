"""Which pieces lie on a GPU that cannot hold them all. `plan` and the shards both ask here."""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

K = TypeVar("K")


class PieceLoad(NamedTuple):
    """What one piece would take of a GPU, and would gain from it."""

    nbytes: int
    """Of its rows. Keys and id maps stay on the host."""
    lookups: float
    """The ids that it is expected to get for one sample."""


def choose_for_gpu(loads: Mapping[K, PieceLoad], limit: int) -> list[K]:
    """In order of lookups for each byte. A piece that does not fit leaves its room to the next."""
    chosen = []
    for key in sorted(loads, key=lambda k: -loads[k].lookups / max(loads[k].nbytes, 1)):
        if loads[key].nbytes <= limit:
            limit -= loads[key].nbytes
            chosen.append(key)
    return chosen
