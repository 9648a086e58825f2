"""Taking jobs apart, and the order of the rows in their blocks. None of this needs torch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardbag import native
from shardbag.routing.bags import Bags
from shardbag.transport.outbox import Allocate
from shardbag_shards.kernels.interface import Job, StoredPiece


class RowOutsidePiece(Exception):
    """An id was not below its piece's limit."""


def part_of(
    job: Job,
    samples: range,
    allocate: Allocate,
    positions: Sequence[int] | None = None,
    limits: NDArray[np.uint64] | None = None,
) -> Job:
    """A copy of some samples' bags, for all of the job's pieces or those at `positions`.

    Given a limit for each of those pieces, it checks the ids as it copies them.
    """
    bags, size = job.bags, job.bags.batch_size
    chosen = np.arange(len(bags.pieces)) if positions is None else np.array(positions)
    starts, stops = (job.offsets[chosen * size + at] for at in (samples.start, samples.stop))
    lengths = bags.lengths.reshape(-1, size)[chosen, samples.start : samples.stop].ravel()
    count, edge = int((stops - starts).sum()), len(lengths) + 1
    arrays = 1 if bags.weights is None else 2
    words = np.frombuffer(allocate(4 * (edge + arrays * count)), np.int32)
    offsets, ids, weights = words[:edge], words[edge : edge + count], words[edge + count :]
    if not native.copy_runs(bags.ids, starts, stops, limits, ids):
        raise RowOutsidePiece
    native.check_bags(ids, lengths, None, offsets)
    if bags.weights is not None:
        native.copy_runs(bags.weights.view(np.int32), starts, stops, None, weights)
    part = bags._replace(
        pieces=bags.pieces if positions is None else tuple(bags.pieces[at] for at in positions),
        lengths=lengths,
        ids=ids,
        weights=None if bags.weights is None else weights.view(np.float32),
    )
    return Job(part, offsets)


def bags_with_ids(bags: Bags) -> NDArray[np.intp]:
    """Which rows of the sums, taken as `[samples * pieces, dim]`, make the sparse block."""
    return bags.lengths.reshape(len(bags.pieces), -1).T.ravel().nonzero()[0]


class StoredRows(NamedTuple):
    """Where some pieces start in a pooler's buffer, for bags that ask for stored rows."""

    starts: NDArray[np.int64]
    """In 8-byte words, as which rows are copied."""
    row_bytes: int

    @classmethod
    def of(cls, held: Sequence[StoredPiece], pieces: tuple[int, ...]) -> "StoredRows":
        starts = np.array([held[piece].offset // 8 for piece in pieces], np.int64)
        return cls(starts, held[pieces[0]].row_bytes)

    def first_words(self, job: Job) -> NDArray[np.int64]:
        """Of the row of each bag that has an id, sample-major."""
        bags, step = job.bags, np.int64(self.row_bytes // 8)
        places, starts = bags.ids, self.starts
        if len(bags.pieces) > 1:
            samples, pieces = bags.lengths.reshape(len(bags.pieces), -1).T.nonzero()
            places, starts = places[job.offsets[pieces * bags.batch_size + samples]], starts[pieces]
        return np.asarray(places * step + starts, np.int64)
