"""What each value of a table's `ids` means. A new policy is a name and an entry here."""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardbag.base.jagged import Integers

IdPolicyName = Literal["exact", "skip", "modulo", "modulo_unsigned", "zch", "keyed"]

SKIPPED = -1


class IdPolicy(NamedTuple):
    """Where a table's ids become row numbers, and what that allows the table to do.

    Other code asks this, as `table.id_policy`, and does not compare `table.ids` with a name.
    """

    name: IdPolicyName
    mapped_by: Literal["caller", "router", "shard"]
    """Who turns an id into a row. A direct client is its own router."""
    drops_ids: bool = False
    """An id that names no row is left out of its bag."""
    has_id_map: bool = False
    """An `IdMap` is stored and loaded with the rows."""
    can_be_cut: bool = True
    """The rows may be divided among shards. Any table may be replicated."""
    takes_updates: bool = True
    """A row update may replace some of the rows."""
    can_grow: bool = False
    """An id keeps its row when the table gains rows."""
    is_unsigned: bool = False
    """An id's 64 bits are read as an unsigned number."""

    @property
    def takes_any_id(self) -> bool:
        """Whether every 64-bit id is valid. If not, one that is not a row is an error."""
        return self.mapped_by != "caller"

    def rows_of(self, ids: Integers, num_rows: int | Integers) -> NDArray[np.int64]:
        """The router's mapping: each id's row, or `SKIPPED`. Ids that others map are unchanged.

        `num_rows` is one count, or one for each id.
        """
        signed, counts = ids.astype(np.int64, copy=False), np.asarray(num_rows, np.int64)
        if self.name == "modulo":
            return signed % counts
        if self.name == "modulo_unsigned":
            return (signed.view(np.uint64) % counts.view(np.uint64)).view(np.int64)
        if self.name == "skip":
            return np.where(signed.view(np.uint64) < counts.view(np.uint64), signed, SKIPPED)
        return signed


ID_POLICIES: dict[IdPolicyName, IdPolicy] = {
    "exact": IdPolicy("exact", "caller", can_grow=True),
    "skip": IdPolicy("skip", "router", drops_ids=True, can_grow=True),
    "modulo": IdPolicy("modulo", "router"),
    "modulo_unsigned": IdPolicy("modulo_unsigned", "router", is_unsigned=True),
    "zch": IdPolicy("zch", "shard", has_id_map=True, can_be_cut=False, takes_updates=False),
    "keyed": IdPolicy("keyed", "shard", can_grow=True),
}

# Those that need nothing but the rows, and so are the owner's to choose for any array.
PLAIN_POLICIES = [name for name, policy in ID_POLICIES.items() if policy.mapped_by != "shard"]
