"""From (version, piece, ids) to places in memory. The kernels pool places, and know no more.

An *id* is what a call carries. A *row* is a row's number within its piece. A *place* is where that
row's values lie in one version: the row itself, or the spare row that an update put them in.

    ids --rows_of--> rows --places_of--> places

With a piece of 100 rows, a ZCH map that gives id 9001 row 7, and an update of row 7, the ids
[9001] become the rows [7], and then places such as [100].

A keyed table's ids stay mixed keys until `find_keys`, which takes both steps.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardbag import native
from shardbag.base.errors import InvalidRequest
from shardbag.base.jagged import NO_LIMIT, Integers, first_outside
from shardbag.model.id_map import IdMap
from shardbag.model.keys import KEY_RANGE, RANGE_BITS
from shardbag.routing.bags import Bags
from shardbag_shards.kernels.interface import Job, Places, StoredPiece
from shardbag_shards.versions.keyed_piece import KeyedPiece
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
    id_maps: list[IdMap]
    """Of those that are ZCH tables."""
    keyed: list[KeyedPiece]
    """Those that are of keyed tables."""
    key_ranges: "_KeyRanges | None"
    """If any of those is less than its whole table."""


class _KeyRanges(NamedTuple):
    starts: NDArray[np.int64]
    sizes: NDArray[np.uint64]


class RowLocator:
    """Finds one version's rows. Its answers never change, whatever updates are applied later.

    There are two steps. `rows_of` may refuse a call, so it runs before the call is admitted,
    unless it has ZCH maps to search. `find_keys` and `places_of` cannot fail, so they run
    beside the kernel, on any thread. `pool` takes the second step, on the GPU if it can.
    """

    def __init__(
        self, overlay: Overlay, id_maps: Mapping[str, IdMap], keyed: Mapping[int, KeyedPiece] = {}
    ) -> None:
        """For the full version under the overlay, without any updates."""
        self._overlay, self.generation = overlay, 0
        self.keyed, self.row_counts = keyed, tuple(overlay.row_counts)
        self.takes_raw_ids = bool(id_maps or keyed)
        self.select = lru_cache(256)(partial(_select, overlay.pooler.pieces, id_maps, keyed))
        """From `Bags.pieces` to their PieceSelection. Callers repeat themselves, so it caches."""

    def with_updates(self) -> "RowLocator":
        """For the version that the overlay has now reached. Its rows stay while it is alive."""
        later = copy.copy(self)
        later.generation = self._overlay.add_reader(later)
        later.row_counts = tuple(self._overlay.row_counts)
        return later

    def rows_of(self, bags: Bags, selection: PieceSelection, bounds: Integers) -> Bags:
        """The bags with rows for ids, each inside its piece. `bounds` cuts the ids by piece."""
        raw_tables = {len(selection.id_maps), len(selection.keyed)}
        if len(bags.ids) and raw_tables != {0, len(bags.pieces) if bags.is_raw else 0}:
            raise InvalidRequest(
                "ZCH tables take raw_ids, as do keyed ones in bags of their own, and all other "
                "tables take ids"
            )
        if bags.is_raw and selection.keyed:
            return _with_whole_keys(bags, selection, bounds)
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

    def find_keys(self, job: Job) -> tuple[Job, NDArray[np.int32]]:
        """The job with places for its mixed keys, and the positions of those that are not found.

        Those get the place of a fallback row. Keep this locator until the job has been pooled.
        """
        bags, keyed = job.bags, self.select(job.bags.pieces).keyed
        bounds = np.ascontiguousarray(job.offsets[:: bags.batch_size])
        rows = np.full(len(bags.ids), native.NOT_FOUND, np.int32)
        missing = native.find_keys([piece.stored for piece in keyed], bags.ids, bounds, rows)
        if missing and self.generation:
            for indexes in zip(*[piece.inserted for piece in keyed], strict=True):
                native.find_keys(indexes, bags.ids, bounds, rows)
        found = Job(bags._replace(ids=rows, is_raw=False), job.offsets)
        if self.generation:
            rows = self._overlay.places_of(found, self.generation)
            found = Job(found.bags._replace(ids=rows), job.offsets)
        elif not missing:
            return found, rows[:0]
        absent = np.flatnonzero(rows < 0).astype(np.int32)
        for piece, own in _by_piece(keyed, absent, bounds):
            rows[own] = piece.first_fallback + piece.settings.fallback_of(bags.ids[own].view("u8"))
        return found, absent

    def pool(self, jobs: Sequence[Job], into: Places = ()) -> list[NDArray[Any]]:
        """This version's blocks for jobs of rows, or of keys that have been found."""
        overlay = self._overlay
        if self.generation == overlay.generation_on_gpu:
            blocks = overlay.pooler.pool([self._for_gpu_map(job) for job in jobs], into)
            # That map has only the newest places, so an update that began meanwhile spoils these.
            if self.generation == overlay.generation_on_gpu:
                return blocks
        return overlay.pooler.pool(self.places_of(jobs), into)

    def places_of(self, jobs: Sequence[Job]) -> Sequence[Job]:
        """The jobs with places for rows. Keep this locator until they have been pooled."""
        if not self.generation:
            return jobs  # A full version's rows are in their own places, and never change.
        return list(map(self._with_places, jobs))

    def _with_places(self, job: Job) -> Job:
        if job.bags.pieces[0] in self.keyed:
            return job  # `find_keys` has done it.
        places = self._overlay.places_of(job, self.generation)
        return Job(job.bags._replace(ids=places), job.offsets)

    def _for_gpu_map(self, job: Job) -> Job:
        if job.bags.stored or job.bags.pieces[0] in self.keyed:
            return self._with_places(job)  # The host puts stored rows in order, by their places.
        return job._replace(needs_row_map=True)

    def changed_rows(
        self, piece: int, rows: NDArray[np.int32], since: int | None
    ) -> tuple[Integers | None, Integers]:
        """The positions of those rows that may differ from generation `since`, and their places.

        If that cannot be told, there are no positions, and all of the places.
        """
        places = rows
        if self.generation and len(rows):
            one_bag = Bags((piece,), np.array([len(rows)], np.int32), rows)
            job = Job(one_bag, np.array([0, len(rows)], np.int32))
            places = self._overlay.places_of(job, self.generation)
        if since is None or since > self.generation:
            return None, places
        moved = np.flatnonzero(places != rows)
        changed = moved[self._overlay.filled_in(piece, places[moved]) > since]
        return changed, places[changed]


def _with_whole_keys(bags: Bags, selection: PieceSelection, bounds: Integers) -> Bags:
    """Keys are sent counted from the start of their piece's range."""
    if (ranges := selection.key_ranges) is None:
        return bags
    if (position := first_outside(bags.ids, bounds, ranges.sizes)) is not None:
        piece = selection.pieces[int(bounds.searchsorted(position, "right")) - 1]
        raise InvalidRequest(f"a key is outside this shard's range of table {piece.table!r}")
    return bags._replace(ids=bags.ids + ranges.starts.repeat(bounds[1:] - bounds[:-1]))


def _by_piece(
    keyed: list[KeyedPiece], positions: NDArray[np.int32], bounds: Integers
) -> Iterator[tuple[KeyedPiece, NDArray[np.int32]]]:
    cuts = pairwise(positions.searchsorted(bounds).tolist())
    return ((piece, positions[a:b]) for piece, (a, b) in zip(keyed, cuts, strict=True) if a < b)


def _key_ranges(keyed: list[KeyedPiece]) -> _KeyRanges | None:
    pieces = [each.piece for each in keyed]
    if all(piece.rows == KEY_RANGE for piece in pieces):
        return None
    starts = np.array([piece.start << RANGE_BITS for piece in pieces], np.uint64).view(np.int64)
    sizes = [min(piece.rows << RANGE_BITS, NO_LIMIT) for piece in pieces]
    return _KeyRanges(starts, np.array(sizes, np.uint64))


def _select(
    held: Sequence[StoredPiece],
    id_maps: Mapping[str, IdMap],
    keyed: Mapping[int, KeyedPiece],
    positions: tuple[int, ...],
) -> PieceSelection:
    if not 0 < len(positions) <= MAX_PIECES_PER_CALL:
        raise InvalidRequest(f"bags name 1 to {MAX_PIECES_PER_CALL} pieces, not {len(positions)}")
    for position in positions:
        if not 0 <= position < len(held):
            raise InvalidRequest(f"there is no piece {position}; this shard holds {len(held)}")
    pieces = [held[position] for position in positions]
    keyed_pieces = [keyed[position] for position in positions if position in keyed]
    return PieceSelection(
        pieces,
        np.array([piece.rows for piece in pieces], np.uint64),
        sum(piece.dim for piece in pieces),
        len({piece.dim for piece in pieces}) == 1,
        max(piece.row_bytes for piece in pieces),
        len({piece.row_bytes for piece in pieces}) == 1,
        [id_maps[piece.table] for piece in pieces if piece.table in id_maps],
        keyed_pieces,
        _key_ranges(keyed_pieces),
    )
