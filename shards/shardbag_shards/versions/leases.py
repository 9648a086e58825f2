"""The versions that routers and direct clients have asked this shard to hold."""

import time
from collections.abc import Iterable

from shardbag.base.errors import InvalidRequest
from shardbag.v1.shards_pb2 import Lease

MAX_LEASES_PER_CALLER = 1024
_LONGEST_SECONDS = 600.0


class LeaseTable:
    """The latest leases of each router and direct client. They expire unless they are renewed."""

    def __init__(self) -> None:
        self.has_heard_from_a_caller = False
        self._by_caller: dict[str, list[tuple[float, Lease]]] = {}

    def replace(self, caller: str, leases: Iterable[Lease]) -> bool:
        """Set all of a caller's leases. True if they changed, and were not only renewed."""
        now = time.monotonic()
        timed = [(now + min(each.duration_ms / 1000, _LONGEST_SECONDS), each) for each in leases]
        if len(timed) > MAX_LEASES_PER_CALLER:
            raise InvalidRequest(
                f"a caller may hold {MAX_LEASES_PER_CALLER} leases, not {len(timed)}"
            )
        before, self._by_caller[caller] = self._by_caller.get(caller), timed
        self.has_heard_from_a_caller = True
        return before is None or [each for _, each in before] != [each for _, each in timed]

    def active(self) -> list[Lease]:
        """The leases that have not expired. The others are forgotten."""
        now = time.monotonic()
        self._by_caller = {
            caller: left
            for caller, timed in self._by_caller.items()
            if (left := [(until, lease) for until, lease in timed if until > now])
        }
        return [lease for timed in self._by_caller.values() for _, lease in timed]
