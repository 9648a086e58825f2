"""Stored rows, jobs, and the sums that they should give."""

from dataclasses import dataclass

import numpy as np

from shardbag.routing.bags import Bags
from shardbag.store.packing import pack_rows, unpack_rows
from shardbag_shards.kernels.interface import Job, StoredPiece

DTYPES = ("fp32", "fp16", "int8", "int4")


@dataclass
class Stored:
    buffer: np.ndarray
    pieces: list[StoredPiece]
    values: list[np.ndarray]

    def sums(self, job):
        """In fp64, one id at a time."""
        bags = job.bags
        blocks = [np.zeros((bags.batch_size, self.pieces[piece].dim)) for piece in bags.pieces]
        for bag in range(len(bags.lengths)):
            position, sample = divmod(bag, bags.batch_size)
            for at in range(job.offsets[bag], job.offsets[bag + 1]):
                weight = 1.0 if bags.weights is None else float(bags.weights[at])
                row = self.values[bags.pieces[position]][bags.ids[at]]
                blocks[position][sample] += weight * row.astype(np.float64)
        return np.hstack(blocks)

    def random_job(self, random, pieces, batch_size, weighted=False, half=False, longest=6):
        lengths = random.integers(0, longest + 1, (len(pieces), batch_size))
        counts = zip(pieces, lengths.sum(axis=1), strict=True)
        ids = np.concatenate([random.integers(0, self.pieces[at].rows, n) for at, n in counts])
        weights = random.normal(size=len(ids)) if weighted else None
        return job(pieces, lengths.ravel(), ids, weights, half)


def store(directory, tables):
    """Map `(dtype, rows)` tables read-only, each as a piece from the middle of a larger table."""
    data, pieces, values = b"", [], []
    for index, (dtype, rows) in enumerate(tables):
        rows = np.asarray(rows, np.float32)
        packed = pack_rows(rows, dtype)
        # NaN in every dtype, so that reading a neighbouring row cannot go unseen.
        other_row = b"\xff" * packed.shape[1]
        data += other_row
        pieces.append(StoredPiece(f"t{index}", len(data), *rows.shape, dtype))
        values.append(unpack_rows(packed, dtype, rows.shape[1]))
        data += packed.tobytes() + other_row
    path = directory / "rows"
    path.write_bytes(data + bytes(128))
    return Stored(np.memmap(path, mode="r"), pieces, values)


def counting(rows, dim):
    """Every column of row i holds i + 1."""
    return np.repeat(np.arange(1.0, rows + 1)[:, None], dim, axis=1)


def job(pieces, lengths, ids, weights=None, half=False):
    """Read-only, as arrays from the wire are."""

    def frozen(values, dtype):
        return np.frombuffer(np.asarray(values, dtype).tobytes(), dtype)

    weights = None if weights is None else frozen(weights, np.float32)
    bags = Bags(tuple(pieces), frozen(lengths, np.int32), frozen(ids, np.int32), weights, half)
    return Job(bags, frozen(np.cumsum([0, *lengths]), np.int32))
