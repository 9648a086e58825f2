"""What a shard should load or let go of next, as a function of what it knows now."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

from shardbag.store.activations import VersionId

# Versions that nobody needs are kept for a time, but only this many.
MAX_SPARE_VERSIONS = 64


class Held(NamedTuple):
    copy: int
    """Names the copy of the rows that it reads. Row updates share their full version's."""
    idle_seconds: float
    """Since it was last wanted or leased."""


@dataclass(frozen=True)
class Snapshot:
    wanted: VersionId
    held: Mapping[VersionId, Held]
    keep_seconds: float
    leased: Set[VersionId] = frozenset()
    urgent: Set[VersionId] = frozenset()
    """Leased versions whose lookups fail for want of this slot."""
    failed: Set[VersionId] = frozenset()
    """Not worth another try yet."""
    too_large: Set[VersionId] = frozenset()
    """Those that failed for lack of memory."""
    fallbacks: Sequence[VersionId] = ()
    """What a shard that has never loaded anything may start with, best first."""


class Load(NamedTuple):
    version: VersionId


class Drop(NamedTuple):
    versions: list[VersionId]


def next_action(now: Snapshot) -> Load | Drop | None:
    needs = [*sorted(now.urgent, reverse=True), now.wanted, *sorted(now.leased, reverse=True)]
    spare = [version for version in now.held if version not in needs]
    if expired := _expired(now, spare):
        return Drop(expired)
    for version in needs:
        if version in now.held:
            continue
        if version not in now.failed:
            return Load(version)
        if version in now.too_large and (room := _room_for(version, now, spare)):
            return Drop(room)
    return next((Load(version) for version in now.fallbacks if version not in now.failed), None)


def _expired(now: Snapshot, spare: list[VersionId]) -> list[VersionId]:
    """Spare versions may keep one copy of the rows alive, besides those that are in use."""
    latest_first = sorted(sorted(spare, reverse=True), key=lambda each: now.held[each].idle_seconds)
    kept = [
        version for version in latest_first if now.held[version].idle_seconds < now.keep_seconds
    ]
    if now.held and now.wanted not in now.held:
        # The last good version stays, for a router that has yet to connect.
        last_good = max(now.held, key=lambda version: (version < now.wanted, version))
        kept = [last_good, *kept] if last_good in spare else kept
    copies = {held.copy for version, held in now.held.items() if version not in spare}
    copies.update([now.held[v].copy for v in kept if now.held[v].copy not in copies][:1])
    kept = [version for version in kept if now.held[version].copy in copies]
    return sorted(set(spare) - set(kept[:MAX_SPARE_VERSIONS]))


def _room_for(version: VersionId, now: Snapshot, spare: list[VersionId]) -> list[VersionId]:
    if not now.leased and now.wanted not in now.held:
        return []  # No router has said what it can do without.
    if not spare and version in now.urgent and now.wanted in now.held.keys() - now.leased:
        return [now.wanted]
    return sorted(spare)
