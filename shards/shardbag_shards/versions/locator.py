"""From (version, piece, ids) to places in memory. The kernels pool places, and know no more.

An *id* is what a call carries. A *row* is a row's number within its piece. A *place* is where that
row's values lie in one version: the row itself, or the spare row that an update put them in.

    ids --rows_of--> rows --places_of--> places

With a piece of 100 rows, a ZCH map that gives id 9001 row 7, and an update of row 7, the ids
[9001] become the rows [7], and then places such as [100].
"""

import copy
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import InvalidRequest
from shardbag.base.jagged import Integers, first_outside
from shardbag.model.id_map import IdMap
from shardbag.routing.bags import Bags
from shardbag_shards.kernels.interface import Job, StoredPiece
from shardbag_shards.versions.overlay import Overlay

MAX_PIECES_PER_CALL = 65_536


class PieceSelection(NamedTuple):
    """What is known of the pieces that some bags name. The shard holds every one of them."""

    pieces: list[StoredPiece]
    row_counts: NDArray[np.uint64]
    width: int
    """The sum of their dims."""
    has_one_dim: bool
    largest_row_bytes: int
    has_one_row_size: bool
    offsets: NDArray[np.int64]
    """Where each starts among the pooler's bytes."""
    id_maps: list[IdMap]
    """Of those that are ZCH tables."""


class RowLocator:
    """Finds one version's rows. Its answers never change, whatever updates are applied later.

    There are two steps. `rows_of` may refuse a call, so it runs before the call is admitted.
    `places_of` cannot fail, so it runs beside the kernel, on any thread.
    """

    def __init__(self, overlay: Overlay, id_maps: Mapping[str, IdMap]) -> None:
        """For the full version under the overlay, without any updates."""
        self._overlay, self.generation = overlay, 0
        self.select = lru_cache(256)(partial(_select, overlay.pooler.pieces, id_maps))
        """From `Bags.pieces` to their PieceSelection. Callers repeat themselves, so it caches."""

    def with_updates(self) -> "RowLocator":
        """For the version that the overlay has now reached. Its rows stay while it is alive."""
        later = copy.copy(self)
        later.generation = self._overlay.add_reader(later)
        return later

    def rows_of(self, bags: Bags, selection: PieceSelection, bounds: Integers) -> Bags:
        """The bags with rows for ids, each inside its piece. `bounds` cuts the ids by piece."""
        if len(bags.ids) and len(selection.id_maps) != (len(bags.pieces) if bags.is_raw else 0):
            raise InvalidRequest("ZCH tables take raw_ids, and all other tables take ids")
        if bags.is_raw:
            runs = zip(selection.id_maps, np.split(bags.ids, bounds[1:-1]), strict=True)
            rows = np.concatenate([id_map.rows_of(ids) for id_map, ids in runs], dtype=np.int32)
            bags = bags._replace(ids=rows, is_raw=False)
        if (position := first_outside(bags.ids, bounds, selection.row_counts)) is not None:
            piece = selection.pieces[int(bounds.searchsorted(position, "right")) - 1]
            raise InvalidRequest(
                f"row {bags.ids[position]} is outside this shard's piece of table "
                f"{piece.table!r}, which has {piece.rows} rows"
            )
        return bags

    def places_of(self, jobs: Sequence[Job]) -> Sequence[Job]:
        """The jobs with places for rows. Keep this locator until they have been pooled."""
        if not (generation := self.generation):
            return jobs  # A full version's rows are in their own places, and never change.
        places_of = self._overlay.places_of
        return [Job(job.bags._replace(ids=places_of(job, generation)), job.offsets) for job in jobs]

    def changed_rows(
        self, piece: int, start: int, stop: int, since: int | None
    ) -> tuple[Integers, Integers]:
        """Those rows of a range that may differ from generation `since`, and their places."""
        rows = np.arange(start, stop, dtype=np.int32)
        one_bag = Bags((piece,), np.array([len(rows)], np.int32), rows)
        places = self.places_of([Job(one_bag, np.array([0, len(rows)], np.int32))])[0].bags.ids
        if since is None or since > self.generation:
            return rows, places
        moved = np.flatnonzero(places != rows)
        changed = moved[self._overlay.filled_in(piece, places[moved]) > since]
        return rows[changed], places[changed]


def _select(
    held: Sequence[StoredPiece], id_maps: Mapping[str, IdMap], positions: tuple[int, ...]
) -> PieceSelection:
    if not 0 < len(positions) <= MAX_PIECES_PER_CALL:
        raise InvalidRequest(f"bags name 1 to {MAX_PIECES_PER_CALL} pieces, not {len(positions)}")
    for position in positions:
        if not 0 <= position < len(held):
            raise InvalidRequest(f"there is no piece {position}; this shard holds {len(held)}")
    pieces = [held[position] for position in positions]
    return PieceSelection(
        pieces,
        np.array([piece.rows for piece in pieces], np.uint64),
        sum(piece.dim for piece in pieces),
        len({piece.dim for piece in pieces}) == 1,
        max(piece.row_bytes for piece in pieces),
        len({piece.row_bytes for piece in pieces}) == 1,
        np.array([piece.offset for piece in pieces], np.int64),
        [id_maps[piece.table] for piece in pieces if piece.table in id_maps],
    )
