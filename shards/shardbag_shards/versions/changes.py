"""From a model directory's row updates to changes of one shard's pieces."""

from collections.abc import Sequence

import numpy as np

from shardbag.model.plan import Piece
from shardbag.store.directory import ModelDirectory
from shardbag.store.manifest import Manifest
from shardbag.store.updates import read_update
from shardbag_shards.kernels.interface import Pooler
from shardbag_shards.versions.overlay import Indices, RowChange


def changes_in(
    directory: ModelDirectory, update: Manifest, pieces: Sequence[Piece]
) -> dict[int, RowChange]:
    """The update's rows for each piece that it touches, by the piece's position in `pieces`."""
    tables, changes = read_update(directory, update), {}
    for at, piece in enumerate(pieces):
        if piece.table in tables:
            ids, rows = tables[piece.table]
            first, stop = ids.searchsorted([piece.start, piece.stop])
            if first < stop:
                changes[at] = RowChange(ids[first:stop] - piece.start, rows[first:stop])
    return changes


def changes_that_undo(
    directory: ModelDirectory,
    undone: Sequence[Manifest],
    kept: Sequence[Manifest],
    pieces: Sequence[Piece],
    pooler: Pooler,
) -> dict[int, RowChange]:
    """The rows that the `undone` updates touched, as the `kept` ones before them left them."""
    restored = {}
    for at, touched in _ids_touched(directory, undone, pieces).items():
        ids = np.unique(np.concatenate(touched))
        restored[at] = RowChange(ids, pooler.read(at, ids))
    for update in kept:
        for at, change in changes_in(directory, update, pieces).items():
            if at in restored:
                _, targets, sources = np.intersect1d(
                    restored[at].ids, change.ids, assume_unique=True, return_indices=True
                )
                restored[at].rows[targets] = change.rows[sources]
    return restored


def spare_rows_for(
    directory: ModelDirectory, updates: Sequence[Manifest], pieces: Sequence[Piece]
) -> list[int]:
    """Enough for each piece to take these updates in turn, while the version before is held."""
    counts = [0] * len(pieces)
    for at, touched in _ids_touched(directory, updates, pieces).items():
        counts[at] = len(np.unique(np.concatenate(touched))) + 2 * max(map(len, touched))
    return counts


def _ids_touched(
    directory: ModelDirectory, updates: Sequence[Manifest], pieces: Sequence[Piece]
) -> dict[int, list[Indices]]:
    touched: dict[int, list[Indices]] = {}
    for update in updates:
        for at, change in changes_in(directory, update, pieces).items():
            touched.setdefault(at, []).append(change.ids)
    return touched
