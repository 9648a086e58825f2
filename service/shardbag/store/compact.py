"""Folds a chain of row updates into a full version, while more updates may be arriving."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import InvalidModel
from shardbag.model.id_map import IdMap
from shardbag.model.schema import Table
from shardbag.store.datafile import TensorToWrite, full_tensors, update_tensors
from shardbag.store.directory import Lineage, ModelDirectory
from shardbag.store.keyed.folding import FoldedRows
from shardbag.store.manifest import Manifest
from shardbag.store.rows import read_rows
from shardbag.store.updates import merged_updates

_MAX_ROUNDS = 100


def compact(directory: ModelDirectory) -> Manifest | None:
    """Returns the new newest version, or None if there was nothing to fold.

    If updates overtake the long write, its result is committed as behind, which nobody serves.
    Those updates then follow it as one, so that no committed state ever lacks any of them.
    """
    with directory.holding():
        chain = directory.chain(directory.newest().version)
        if len(chain) == 1:
            return None
        written = _append(directory, _folded(directory, chain), chain[-1], None)
        for _ in range(_MAX_ROUNDS):
            if not written.is_behind:
                return written
            if not (missed := _updates_since(directory, chain[-1])):
                break
            chain += missed
            tensors = update_tensors(merged_updates(directory, missed))
            written = _append(directory, tensors, chain[-1], written)
    raise InvalidModel(f"the compaction could not catch up with the updates to {directory}; retry")


def _append(
    directory: ModelDirectory,
    tensors: Sequence[TensorToWrite],
    equal: Manifest,
    parent: Manifest | None,
) -> Manifest:
    """Adds a version whose rows are those of `equal`."""

    def lineage() -> Lineage:
        return Lineage(parent, bool(_updates_since(directory, equal)), same_rows_as=equal)

    return directory.append(equal.schema, tensors, lineage)


def _updates_since(directory: ModelDirectory, folded: Manifest) -> list[Manifest]:
    chain = directory.chain(directory.newest().version)
    if all(link.uid != folded.uid for link in chain):
        raise InvalidModel(
            f"the full version {chain[0].version} was added to {directory}, or a version was "
            "reverted, meanwhile, so this compaction was dropped"
        )
    return [link for link in chain if link.version > folded.version]


def _folded(directory: ModelDirectory, chain: Sequence[Manifest]) -> list[TensorToWrite]:
    base, changes = chain[0], merged_updates(directory, chain[1:])
    directory.check_size(base)

    def rows(table: Table) -> Iterator[NDArray[np.uint8]]:
        start = 0
        for stored in read_rows(directory, base, table.name):
            packed, count = stored.copy(), len(stored)
            if table.name in changes:
                ids, values, _ = changes[table.name]
                low, high = ids.searchsorted([start, start + count])
                packed[ids[low:high] - start] = values[low:high]
            start += count
            yield packed

    id_maps = {}
    for name in base.data.id_maps:
        stored = b"".join(directory.read_part(base, "id_map", name))
        id_maps[name] = IdMap(*np.frombuffer(stored, "<i8").reshape(2, -1))
    keyed = {name: FoldedRows(directory, base, name, changes.get(name)) for name in base.data.keys}
    return full_tensors(base.schema, rows, id_maps, keyed)
