"""What a router, or a direct client, asks the shards to hold."""

from collections.abc import Iterable
from typing import NamedTuple

from shardbag.cluster.served_version import ServedVersion
from shardbag.v1.model_pb2 import VERSION_STATE_FAILED, VERSION_STATE_READY, ShardStatus
from shardbag.v1.shards_pb2 import StatusRequest

LEASE_SECONDS = 10


class LeaseSet(NamedTuple):
    """The versions that the shards must keep, or load, for this caller. Each poll renews them."""

    versions: dict[str, int]
    """Their numbers, by uid."""
    model_id: str = ""
    current_uid: str = ""
    urgent_slots: frozenset[int] = frozenset()
    """Slots in which no replica has the current version, so that lookups fail until one does."""
    line_uids: frozenset[tuple[str, str]] = frozenset()
    """For each line that lookups name: the uid of the version that answers them, and the line's."""

    def request(self, caller: str, slot: int | None) -> StatusRequest:
        request = StatusRequest(caller=caller, model_id=self.model_id)
        lines = dict(self.line_uids)
        for uid, version in self.versions.items():
            request.leases.add(
                line_uid=lines.get(uid),
                version=version,
                version_uid=uid,
                duration_ms=1000 * LEASE_SECONDS,
                is_current=uid == self.current_uid,
                is_urgent=uid == self.current_uid and slot in self.urgent_slots,
            )
        return request


def leases_for(
    current: ServedVersion | None, used: Iterable[ServedVersion], statuses: Iterable[ShardStatus]
) -> LeaseSet:
    versions = {each.model.version_uid: each.model.version for each in used}
    if current is None:
        return LeaseSet(versions | _fallbacks(statuses))
    model, lost = current.model, frozenset(current.lost_slots())
    if lost:
        versions |= _fallbacks(status for status in statuses if status.model_id == model.id)
    # When all slots are lost, the shards may as well start again with the wanted version.
    return LeaseSet(versions, model.id, model.version_uid, lost if current.live else frozenset())


def _fallbacks(statuses: Iterable[ShardStatus]) -> dict[str, int]:
    """The version, by uid, that each shard holds in place of one that it could not load.

    When no version is complete, the other shards are asked to load these too.
    """
    found = {}
    for status in statuses:
        failed = [held.version for held in status.versions if held.state == VERSION_STATE_FAILED]
        limit = min(failed, default=0)
        older = [h for h in status.versions if h.state == VERSION_STATE_READY and h.version < limit]
        if older:
            newest = max(older, key=lambda held: held.version)
            found[newest.version_uid] = newest.version
    return found
