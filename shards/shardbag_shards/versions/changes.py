"""From a model directory's row updates to changes of one shard's pieces."""

from collections.abc import Mapping, Sequence

import numpy as np

from shardbag.model.keys import key_span
from shardbag.model.plan import Piece
from shardbag.store.changes import TableChange, merge_changes
from shardbag.store.directory import ModelDirectory
from shardbag.store.manifest import Manifest
from shardbag.store.updates import read_update
from shardbag_shards.kernels.interface import Pooler
from shardbag_shards.versions.keyed_piece import KeyedPiece
from shardbag_shards.versions.overlay import RowChange

PieceChanges = dict[int, TableChange]
"""By a piece's position on its shard. Ids count from the piece's start, or are mixed keys."""


def changes_in(
    directory: ModelDirectory, update: Manifest, pieces: Sequence[Piece]
) -> PieceChanges:
    tables, changes = read_update(directory, update), {}
    for at, piece in enumerate(pieces):
        if (whole := tables.get(piece.table)) is None:
            continue
        if update.schema.by_name[piece.table].keyed:
            spans = (key_span(keys, piece.start, piece.stop) for keys in (whole.ids, whole.deleted))
            own = whole.take(*spans)
        else:
            own = whole.take(slice(*whole.ids.searchsorted([piece.start, piece.stop])), slice(0))
            own = own._replace(ids=own.ids - piece.start)
        if len(own.ids) or len(own.deleted):
            changes[at] = own
    return changes


def changes_that_undo(
    directory: ModelDirectory,
    undone: Sequence[Manifest],
    kept: Sequence[Manifest],
    pieces: Sequence[Piece],
    pooler: Pooler,
    keyed: Mapping[int, KeyedPiece],
) -> PieceChanges:
    """What the `undone` updates touched, as the `kept` ones before them left it."""
    restored, touched = {}, {}
    for at, lists in _ids_touched(directory, undone, pieces).items():
        touched[at] = ids = np.unique(np.concatenate(lists))
        rows = keyed[at].rows_of(ids).astype(np.int64) if at in keyed else ids
        is_stored = rows >= 0
        stored = pooler.read(at, rows[is_stored])
        restored[at] = TableChange(ids[is_stored], stored, ids[~is_stored])
    for update in kept:
        for at, change in changes_in(directory, update, pieces).items():
            if at in restored:
                masks = (np.isin(ids, touched[at]) for ids in (change.ids, change.deleted))
                if len((part := change.take(*masks)).touched):
                    restored[at] = merge_changes([restored[at], part])
    return restored


def by_row(changes: PieceChanges, keyed: Mapping[int, KeyedPiece]) -> dict[int, RowChange]:
    """As the overlay takes them."""
    return {
        at: keyed[at].as_rows(change) if at in keyed else RowChange(*change)
        for at, change in changes.items()
    }


def spare_rows_for(
    directory: ModelDirectory, updates: Sequence[Manifest], pieces: Sequence[Piece]
) -> list[int]:
    """Enough for each piece to take these updates in turn, while the version before is held."""
    counts = [0] * len(pieces)
    for at, touched in _ids_touched(directory, updates, pieces).items():
        # A keyed table goes on growing, and doubling its room keeps such loads few.
        times = 2 if updates[0].schema.by_name[pieces[at].table].keyed else 1
        counts[at] = times * len(np.unique(np.concatenate(touched))) + 2 * max(map(len, touched))
    return counts


def _ids_touched(
    directory: ModelDirectory, updates: Sequence[Manifest], pieces: Sequence[Piece]
) -> dict[int, list[np.ndarray]]:
    touched: dict[int, list[np.ndarray]] = {}
    for update in updates:
        for at, change in changes_in(directory, update, pieces).items():
            touched.setdefault(at, []).append(change.touched)
    return touched
