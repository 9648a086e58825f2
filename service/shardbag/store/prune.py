"""Removes old versions, while others publish, compact and activate."""

from dataclasses import replace

from shardbag.base.errors import InvalidModel
from shardbag.store.activations import ActivationRecord
from shardbag.store.directory import ModelDirectory
from shardbag.store.lines import line_heads
from shardbag.store.manifest import Manifest


def prune(directory: ModelDirectory, keep: int) -> list[int]:
    """Keeps the newest `keep` versions, a pinned one, and each kept line's newest.

    All that those build on stay too.
    Returns the numbers of the removed ones. The highest always stays, so none is used again.
    """
    if keep < 1:
        raise InvalidModel(f"at least 1 version must be kept, not {keep}")
    directory.wanted()  # Refuses what is no model directory.
    while True:
        record = directory.records.latest()
        data_files = directory.files.finished_data()
        try:
            doomed, kept = _choose(directory, keep, record)
        except InvalidModel as error:
            if directory.records.latest() != record:
                continue  # Another prune took versions from under us.
            raise InvalidModel(
                f"nothing was removed, as a version to keep is unusable: {error}"
            ) from None
        retiring = replace(record, number=record.number + 1, retired=tuple(doomed))
        if not doomed or directory.records.append(retiring):
            break
    # Updates before their parents, so that whatever a kill leaves is whole.
    for version in reversed(doomed):
        directory.files.remove_version(version)
    directory.files.remove_data(set(data_files) - {manifest.data.name for manifest in kept})
    _forget(directory, set(doomed))
    return doomed


def _forget(directory: ModelDirectory, removed: set[int]) -> None:
    """So that a version that is restored from a backup can be pinned again."""
    while removed.intersection((record := directory.records.latest()).retired):
        retired = tuple(version for version in record.retired if version not in removed)
        directory.records.append(replace(record, number=record.number + 1, retired=retired))


def _choose(
    directory: ModelDirectory, keep: int, record: ActivationRecord
) -> tuple[list[int], list[Manifest]]:
    # The order matters: list the versions, then the writers at work, then the versions again.
    # A writer that we miss has either finished, so the second list has its version, or starts
    # later, and builds on a version that the first list made us keep.
    listed = directory.versions()
    oldest = _nth_newest(directory, [v for v in listed if v not in record.retired], keep)
    oldest = min([oldest, *directory.files.floors()])
    heads = line_heads(directory) if record.kept else ()
    spared = {
        record.pinned,
        *(head.newest.number for head in heads if head.line.uid in record.kept),
    }
    old = {version for version in listed if version < oldest and version not in spared}
    roots = set(directory.versions()) - old - set(record.retired)

    kept: dict[int, Manifest] = {}
    for version in sorted(roots, reverse=True):
        if version not in kept:
            kept.update((link.version, link) for link in directory.chain(version))
    # A kept version that is still being copied in must not displace the last one that works.
    for manifest in kept.values():
        directory.check_size(manifest)
    return [version for version in listed if version not in kept], list(kept.values())


def _nth_newest(directory: ModelDirectory, versions: list[int], count: int) -> int:
    """0 if there are fewer. Versions that are behind were never served, and do not count."""
    for version in reversed(versions):
        count -= not directory.manifest(version).is_behind
        if not count:
            return version
    return 0
