"""What a shard should load or drop next, as a pure function of what it knows now."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

from shardbag.store.activations import VersionId
from shardbag_shards.kernels.interface import Use

# Versions that nobody needs are kept for a time, but only this many.
MAX_UNUSED_VERSIONS = 64


class HeldVersion(NamedTuple):
    """What the policy needs to know of a version that is loaded."""

    copy: int
    """Names the copy of the rows that it reads. Row updates share their full version's."""
    idle_seconds: float
    """Since it was last wanted or leased."""


@dataclass(frozen=True)
class PolicyInput:
    """All that a decision depends on, at one moment. The policy reads no clock and no file."""

    wanted: VersionId
    """The version that the model directory asks for."""
    held: Mapping[VersionId, HeldVersion]
    keep_seconds: float
    leased: Set[VersionId] = frozenset()
    urgent: Set[VersionId] = frozenset()
    """Leased versions whose lookups fail now, because no replica of this slot holds them."""
    failed: Set[VersionId] = frozenset()
    """Those that failed to load, and are not worth another try yet."""
    too_large: Set[VersionId] = frozenset()
    """Those that failed for lack of memory."""
    fallbacks: Sequence[VersionId] = ()
    """What a shard that has never loaded anything may start with, best first."""


class Load(NamedTuple):
    """The action of loading one version that is not held."""

    version: VersionId


class Drop(NamedTuple):
    """The action of dropping some versions that are held."""

    versions: list[VersionId]


def next_action(state: PolicyInput) -> Load | Drop | None:
    """Drop what has expired; else load the most pressing version that is missing; else None."""
    needs = [*sorted(state.urgent, reverse=True), state.wanted, *sorted(state.leased, reverse=True)]
    unused = [version for version in state.held if version not in needs]
    if expired := _expired(state, unused):
        return Drop(expired)
    for version in needs:
        if version in state.held:
            continue
        if version not in state.failed:
            return Load(version)
        if version in state.too_large and (to_drop := _evictions(version, state, unused)):
            return Drop(to_drop)
    return next((Load(version) for version in state.fallbacks if version not in state.failed), None)


def next_leased(state: PolicyInput) -> Load | None:
    """For a shard that has just started, and may not have the memory for more."""
    missing = state.leased - state.held.keys() - state.failed
    return Load(max(missing)) if missing else None


def uses_of_copies(
    copies: Mapping[VersionId, int],
    wanted: VersionId,
    current: Set[VersionId],
    leased: Set[VersionId],
) -> dict[int, Use]:
    """For each copy of the rows. `current` are the versions that routers now serve by default.

    One copy is the serving one. It is the wanted version's as soon as any router has moved there.
    """
    uses = dict.fromkeys(copies.values(), Use.IDLE)
    uses.update({copies[version]: Use.NEEDED for version in copies.keys() & {wanted, *leased}})
    if candidates := copies.keys() & current or copies.keys():
        uses[copies[wanted if wanted in candidates else max(candidates)]] = Use.SERVING
    return uses


def _expired(state: PolicyInput, unused: list[VersionId]) -> list[VersionId]:
    """The unused versions to drop: those idle for too long, and those over a limit.

    The most recently needed stay. They may keep alive one copy of the rows besides those in use.
    """
    idle = {version: state.held[version].idle_seconds for version in unused}
    latest_first = sorted(sorted(unused, reverse=True), key=idle.__getitem__)
    kept = [version for version in latest_first if idle[version] < state.keep_seconds]
    if state.held and state.wanted not in state.held:
        # The last good version stays, for a router that has yet to connect.
        last_good = max(state.held, key=lambda version: (version < state.wanted, version))
        kept = [last_good, *kept] if last_good in unused else kept
    copies = {held.copy for version, held in state.held.items() if version not in unused}
    copies.update([state.held[v].copy for v in kept if state.held[v].copy not in copies][:1])
    kept = [version for version in kept if state.held[version].copy in copies]
    return sorted(set(unused) - set(kept[:MAX_UNUSED_VERSIONS]))


def _evictions(version: VersionId, state: PolicyInput, unused: list[VersionId]) -> list[VersionId]:
    """What to give up so that `version`, which did not fit in memory, may be tried again."""
    if not state.leased and state.wanted not in state.held:
        return []  # No router has said what it can do without.
    if not unused and version in state.urgent and state.wanted in state.held.keys() - state.leased:
        return [state.wanted]  # Lookups fail without `version`, and nobody uses the wanted one yet.
    return sorted(unused)
