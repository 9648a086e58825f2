"""Row updates, laid over a full version's rows without changing any row that may be read.

A changed row goes to a spare place after its piece, and a map gives each row's newest place. Each
update starts a generation. A spare place records the generation that filled it and the place that
it replaced, so a lookup in an earlier generation walks back to its own rows, and needs no lock.

In a keyed table a row may be absent, and then its place is negative. An inserted row has a negative
number, so it is absent in its own place. A deleted one takes a spare place, with the sign bit set.
"""

import weakref
from collections import deque
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardbag import native
from shardbag.base.errors import Error
from shardbag.base.jagged import Integers
from shardbag_shards.kernels.interface import Job, Pooler, RowMoves, StoredPiece
from shardbag_shards.kernels.remap import reserve

Indices = NDArray[np.int64]

_DELETED = -(2**31)
_PLACE_BITS = 2**31 - 1


class RowChange(NamedTuple):
    """Distinct rows of one piece, counted from its start: some with packed values, some deleted."""

    ids: Indices
    rows: NDArray[np.uint8]
    deleted: Indices = np.empty(0, np.int64)


class OutOfSpareRows(Error):
    """A piece has too few spare places left. The update was not applied."""


class Overlay:
    """The row updates on one copy of the rows. No place is overwritten while it may be read.

    One thread applies updates, while any number call `places_of`.
    """

    def __init__(self, pooler: Pooler) -> None:
        self.pooler = pooler
        pieces = pooler.pieces
        self._generation = 0
        self.generation_on_gpu: int | None = None
        """The one that the pooler's own map has, if it keeps one and that is not being changed."""
        self._readers: list[tuple[int, weakref.ref[object]]] = []
        self._retired: deque[tuple[int, int, Integers]] = deque()
        """(generation, piece, the spare places that it replaced), oldest first."""

        # The arrays cover all pieces, so that one call serves a whole job. Zeros take no
        # memory until they are written, so the map holds a row's distance from its own place.
        self._negative_rows = [_negative_rows(piece) for piece in pieces]
        ends = np.cumsum(
            [0, *np.add([piece.rows for piece in pieces], self._negative_rows)], dtype=int
        )
        self._first_row = ends[:-1] + np.array(self._negative_rows, np.int64)
        self._moved_by = _zeros(ends[-1])
        self._is_moved = reserve(int(ends[-1]) // 8 + 1)
        """A bit for each row. Most never change, and their lookups need not touch the map."""
        self.row_counts = [piece.rows for piece in pieces]
        """How many rows each piece has in the newest generation."""
        first_spare = np.cumsum([0, *(len(piece.spare) for piece in pieces)])
        self._spare_shift = first_spare[:-1] - [piece.spare.start for piece in pieces]
        self._filled_in, self._replaced, stacks = _zeros(3 * first_spare[-1]).reshape(3, -1)
        self._free = [
            _FreePlaces(piece.spare, stacks[first:][: len(piece.spare)])
            for piece, first in zip(pieces, first_spare, strict=False)
        ]
        self._first_rows_of = lru_cache(256)(partial(_pick, self._first_row))

    @property
    def nbytes(self) -> int:
        """The pieces, and the spare places that have ever been filled."""
        return sum(piece.nbytes for piece in self.pooler.pieces) + self.spare_bytes

    @property
    def spare_bytes(self) -> int:
        pairs = zip(self.pooler.pieces, self._free, strict=True)
        return sum(free.most_used * piece.row_bytes for piece, free in pairs)

    def add_reader(self, reader: object) -> int:
        """The newest generation. Its places are not used again for as long as `reader` is alive."""
        if self._generation:  # Generation 0 reads no spare rows, and must not hold any back.
            self._readers.append((self._generation, weakref.ref(reader)))
        return self._generation

    def set_aside(self, piece: int, rows: NDArray[np.uint8]) -> int:
        """Before any update: keep rows in neighbouring spare places for good. Gives the first."""
        if len(places := self._free[piece].peek(len(rows))) < len(rows):
            raise self._out_of_spare_rows(piece)
        self.pooler.write(piece, places, rows)
        self._free[piece].take(len(rows))
        return int(places[0])

    def apply(self, changes: Mapping[int, RowChange]) -> None:
        """Change rows of some pieces: all of them, or on any error none."""
        self._reclaim()
        touched = {at: np.concatenate([ids, deleted]) for at, (ids, _, deleted) in changes.items()}
        places = {at: self._free[at].peek(len(ids)) for at, ids in touched.items()}
        for at, ids in touched.items():
            if len(places[at]) < len(ids) or -ids.min(initial=0) > self._negative_rows[at]:
                raise self._out_of_spare_rows(at)
        for at, change in changes.items():
            if len(change.ids):
                self.pooler.write(at, places[at][: len(change.ids)], change.rows)

        self._generation += 1  # Before the map changes: see `places_of`.
        self.generation_on_gpu, moves = None, {}
        for at, ids in touched.items():
            self._free[at].take(len(ids))
            rows, spare = self._first_row[at] + ids, self._spare_shift[at] + places[at]
            # A distance may not fit in int32. It wraps around, and so does the sum that undoes it.
            own, after, written = (
                ids.astype(np.int32),
                places[at].astype(np.int32),
                len(changes[at].ids),
            )
            before = own + self._moved_by[rows]
            after[written:] |= _DELETED
            self._filled_in[spare], self._replaced[spare] = self._generation, before
            moves[at] = RowMoves(ids, after - own)
            self._moved_by[rows] = moves[at].moved_by
            np.bitwise_or.at(self._is_moved, rows >> 3, (1 << (rows & 7)).astype(np.uint8))
            self._retired.append((self._generation, at, before[before != own] & _PLACE_BITS))
            self.row_counts[at] += written - int(np.count_nonzero(before >= 0))
        if self.pooler.map_rows(moves):
            self.generation_on_gpu = self._generation

    def _out_of_spare_rows(self, piece: int) -> OutOfSpareRows:
        return OutOfSpareRows(f"table {self.pooler.pieces[piece].table!r} has no spare rows left")

    def places_of(self, job: Job, generation: int) -> NDArray[np.int32]:
        """Where the job's rows lie in this generation."""
        bags, bounds = job.bags, np.ascontiguousarray(job.offsets[:: job.bags.batch_size])
        places, first_rows = np.empty(len(bags.ids), np.int32), self._first_rows_of(bags.pieces)
        native.find_places(bags.ids, bounds, first_rows, self._is_moved, self._moved_by, places)
        # Asked after the map was read, so that an update that began meanwhile is noticed.
        if generation == self._generation:
            return places

        # An earlier generation: step back from each place that was filled after it.
        moved = (places != bags.ids).nonzero()[0]
        shifts = _pick(self._spare_shift, bags.pieces)[bounds.searchsorted(moved, "right") - 1]
        while len(moved):
            spare = shifts + (places[moved] & _PLACE_BITS)
            too_new = self._filled_in[spare] > generation
            moved, shifts = moved[too_new], shifts[too_new]
            places[moved] = earlier = self._replaced[spare[too_new]]
            is_spare = earlier != bags.ids[moved]
            moved, shifts = moved[is_spare], shifts[is_spare]
        return places

    def filled_in(self, piece: int, spare_places: Integers) -> NDArray[np.int32]:
        """The generation that filled each of these places, which some reader must be keeping."""
        spare = self._spare_shift[piece] + (spare_places & _PLACE_BITS)
        generations: NDArray[np.int32] = self._filled_in[spare]
        return generations

    def _reclaim(self) -> None:
        """Frees places that nobody reads: only generations before g read one that g replaced."""
        self._readers = [(number, reader) for number, reader in self._readers if reader()]
        oldest = self._readers[0][0] if self._readers else self._generation
        while self._retired and self._retired[0][0] <= oldest:
            _, at, places = self._retired.popleft()
            self._free[at].give_back(places)


class _FreePlaces:
    """Hands out places that were used before first, since new ones cost memory."""

    def __init__(self, spare: range, stack: NDArray[np.int32]) -> None:
        self._spare = spare
        self.most_used = 0
        self._returned = stack
        self._count = 0

    def peek(self, count: int) -> Indices:
        """What `take` would take: fewer than `count`, if there are no more."""
        again = self._returned[max(self._count - count, 0) : self._count]
        new = self._spare[self.most_used :][: count - len(again)]
        return np.concatenate([again, np.arange(new.start, new.stop)])

    def take(self, count: int) -> None:
        self.most_used += max(count - self._count, 0)
        self._count = max(self._count - count, 0)

    def give_back(self, places: Integers) -> None:
        self._returned[self._count :][: len(places)] = places
        self._count += len(places)


def _negative_rows(piece: StoredPiece) -> int:
    """The row of unknown keys, and those for inserts. None may look like a deleted place."""
    return min(1 + len(piece.spare), 2**31 - piece.spare.stop) if piece.is_keyed else 0


def _zeros(count: int) -> NDArray[np.int32]:
    """np.zeros may clear memory of the heap, which is then taken although it is never used."""
    return reserve(4 * int(count)).view(np.int32)


def _pick(per_piece: Indices, pieces: tuple[int, ...]) -> Indices:
    return per_piece[list(pieces)]
