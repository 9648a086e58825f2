"""Removes old versions, while others publish, compact and activate."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from shardbag.base.errors import InvalidModel
from shardbag.store.activations import ActivationRecord
from shardbag.store.backends.failures import DiskFull, StoreUnavailable, skip_unusable
from shardbag.store.directory import MANIFEST, ModelDirectory
from shardbag.store.lines import line_heads
from shardbag.store.manifest import Manifest

# Time for shards to load a large successor, and then to let go of the version that it replaced.
VOLUME_GRACE_SECONDS = 900.0


def default_grace_seconds(directory: ModelDirectory) -> float:
    """Elsewhere, a shard that has loaded a version does not notice its removal."""
    return VOLUME_GRACE_SECONDS if directory.files.is_network_volume() else 0.0


def prune(directory: ModelDirectory, keep: int, grace_seconds: float | None = None) -> list[int]:
    """Keeps the newest `keep` versions, a pinned one, and each kept line's newest.

    So it does with those that were served up to `grace_seconds` ago. All that they build on stay.
    Returns the numbers of the removed ones. The highest always stays, so none is used again.
    """
    if keep < 1:
        raise InvalidModel(f"at least 1 version must be kept, not {keep}")
    if grace_seconds is not None and not grace_seconds >= 0:
        raise InvalidModel(f"the grace must be 0 seconds or more, not {grace_seconds}")
    directory.wanted()  # Refuses what is no model directory.
    grace = default_grace_seconds(directory) if grace_seconds is None else grace_seconds
    removed: set[int] = set()
    while True:
        record = directory.records.latest()
        data_files = directory.files.finished_data()
        try:
            doomed, kept = _choose(directory, keep, grace, record)
        except StoreUnavailable:
            raise
        except InvalidModel as error:
            if directory.records.latest() != record:
                continue  # Another prune took versions from under us.
            raise InvalidModel(
                f"nothing was removed, as a version to keep is unusable: {error}"
            ) from None
        if _retire(directory, record, doomed, removed):
            break
    # Updates before their parents, so that whatever a kill leaves is whole.
    for version in sorted(set(doomed) - removed, reverse=True):
        directory.files.remove_version(version)
    directory.files.remove_data(set(data_files) - {manifest.data.name for manifest in kept})
    with suppress(DiskFull):
        _forget(directory, set(doomed))
    return sorted(removed.union(doomed))


def _retire(
    directory: ModelDirectory, record: ActivationRecord, doomed: list[int], removed: set[int]
) -> bool:
    """Records that nobody may pin these any more. False if another record came first.

    A full disk has no room for the record, so versions are removed, and added to `removed`, until
    it has.
    """
    retiring = replace(record, number=record.number + 1, retired=tuple(doomed))
    for version in reversed(doomed):
        with suppress(DiskFull):
            return directory.records.append(retiring)
        if directory.records.latest() != record:
            return False
        directory.files.remove_version(version)
        removed.add(version)
    return True


def _forget(directory: ModelDirectory, removed: set[int]) -> None:
    """So that a version that is restored from a backup can be pinned again."""
    while removed.intersection((record := directory.records.latest()).retired):
        retired = tuple(version for version in record.retired if version not in removed)
        directory.records.append(replace(record, number=record.number + 1, retired=retired))


def _choose(
    directory: ModelDirectory, keep: int, grace: float, record: ActivationRecord
) -> tuple[list[int], list[Manifest]]:
    # The order matters: list the versions, then the writers at work, then the versions again.
    # A writer that we miss has either finished, so the second list has its version, or starts
    # later, and builds on a version that the first list made us keep.
    listed = directory.versions()
    oldest = _nth_newest(directory, [v for v in listed if v not in record.retired], keep)
    oldest = min([oldest, *directory.files.floors()])
    spared = {record.pinned, *_newest_of_lines(directory, record.kept)}
    old = {version for version in listed if version < oldest and version not in spared}
    roots = set(directory.versions()) - old - set(record.retired)

    kept: dict[int, Manifest] = {}
    for version in sorted(roots, reverse=True):
        if version not in kept:
            kept.update((link.version, link) for link in directory.chain(version))
    # A kept version that is still being copied in must not displace the last one that works.
    for manifest in kept.values():
        directory.check_size(manifest)
    recent = _recently_served(directory, listed, grace, record) if grace else set()
    for version in sorted(recent - set(record.retired), reverse=True):
        if version not in kept:
            with skip_unusable():
                kept.update((link.version, link) for link in directory.chain(version))
    return [version for version in listed if version not in kept], list(kept.values())


def _newest_of_lines(directory: ModelDirectory, uids: Collection[str]) -> set[int]:
    """With any versions that cannot be read, and so may be the newest of one of them."""
    newest, unusable, left = set[int](), list[int](), set(uids)
    for head in line_heads(directory, unusable) if uids else ():
        if head.line.uid in left:
            newest.add(head.newest.number)
            left.remove(head.line.uid)
        if not left:
            break
    return newest.union(unusable)


def _recently_served(
    directory: ModelDirectory, versions: list[int], seconds: float, record: ActivationRecord
) -> set[int]:
    """Those that were the newest, pinned or kept at some time in the last `seconds`."""
    earlier = list(directory.records.replaced_within(seconds, record))
    found = {each.pinned for each in earlier if each.pinned is not None}
    found |= _newest_of_lines(directory, {uid for each in earlier for uid in each.kept})
    for version in reversed(versions):
        found.add(version)
        with skip_unusable():
            is_old = directory.files.age(f"{version}/{MANIFEST}") >= seconds
            if is_old and not directory.manifest(version).is_behind:
                break
    return found


def _nth_newest(directory: ModelDirectory, versions: list[int], count: int) -> int:
    """0 if there are fewer. Versions that are behind were never served, and do not count."""
    for version in reversed(versions):
        count -= not directory.manifest(version).is_behind
        if not count:
            return version
    return 0
