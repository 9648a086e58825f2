"""A pooler's proof, before it serves, that it gives the stored rows on this very machine."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import Error
from shardbag.routing.bags import Bags
from shardbag.store.packing import pack_rows, unpack_rows
from shardbag_shards.kernels.interface import Job, Pooler, StoredPiece

# The first row, the last row, nothing, and more random rows than a kernel has in flight.
_LENGTHS = (1, 1, 0, 5)
_IDS_PER_PIECE = sum(_LENGTHS)
_SMALLEST_NORMAL_FP16 = 2.0**-14


def self_check(
    pooler: Pooler,
    buffer: NDArray[np.uint8],
    pieces: Sequence[StoredPiece],
    tolerance: float,
) -> None:
    """Compare a few bags of every piece with NumPy, which also warms up each kernel variant."""
    _check_stored_rows(pooler, buffer, {at: p for at, p in enumerate(pieces) if p.rows}, tolerance)
    _check_spare_rows(pooler)


def _check_stored_rows(
    pooler: Pooler, buffer: NDArray[np.uint8], by_position: dict[int, StoredPiece], tolerance: float
) -> None:
    if not (pieces := list(by_position.values())):
        return
    random = np.random.default_rng(0)
    ids = random.integers(0, [[piece.rows] for piece in pieces], (len(pieces), _IDS_PER_PIECE))
    ids[:, :2] = [(0, piece.rows - 1) for piece in pieces]
    weights = random.uniform(0.25, 1, ids.shape).astype(np.float32)
    lengths = np.tile(np.array(_LENGTHS, np.int32), len(pieces))
    offsets = np.cumsum(np.r_[0, lengths], dtype=np.int32)
    plain = Bags(tuple(by_position), lengths, ids.ravel().astype(np.int32))
    edges = np.cumsum([piece.dim for piece in pieces])[:-1]

    for bags, factors in (
        (plain, np.ones_like(weights)),
        (plain._replace(weights=weights.ravel()), weights),
    ):
        full, half = pooler.pool([Job(bags, offsets), Job(bags._replace(half=True), offsets)])
        results = zip(np.split(full, edges, axis=1), np.split(half, edges, axis=1), strict=True)
        for at, (piece, (sums, narrowed)) in enumerate(zip(pieces, results, strict=True)):
            with np.errstate(over="ignore", invalid="ignore"):
                expected, magnitude = _reference(buffer, piece, ids[at], factors[at])
                problem = _mismatch(sums, expected, tolerance * magnitude, ids[at]) or _mismatch(
                    narrowed, sums.astype(np.float16), 0 * magnitude, ids[at]
                )
            if problem:
                raise Error(
                    f"the {pooler.kernel} kernel failed its self-check on {pooler.device}: "
                    f"table {piece.table!r} ({piece.dtype}, dim {piece.dim}): {problem}"
                )


def _check_spare_rows(pooler: Pooler) -> None:
    """A row of ones, put in a piece's last spare place, must pool to ones."""
    last = {at: piece.spare[-1] for at, piece in enumerate(pooler.pieces) if piece.spare}
    if not last:
        return
    for at, place in last.items():
        piece = pooler.pieces[at]
        pooler.write(at, np.array([place]), pack_rows(np.ones((1, piece.dim)), piece.dtype))
    ids = np.array(list(last.values()), np.int32)
    bags = Bags(tuple(last), np.ones_like(ids), ids)
    (sums,) = pooler.pool([Job(bags, np.arange(len(ids) + 1, dtype=np.int32))])
    if not (sums == 1).all():
        raise Error(
            f"the {pooler.kernel} kernel failed its self-check on {pooler.device}: "
            "a row that was written as an update did not pool to its values"
        )


def _reference(
    buffer: NDArray[np.uint8],
    piece: StoredPiece,
    ids: NDArray[np.int64],
    weights: NDArray[np.float32],
) -> tuple[NDArray[np.float32], NDArray[np.float64]]:
    """Each bag's sum, and the sum of its rows' largest values, to which errors are relative."""
    stored = buffer[piece.offset :][: piece.nbytes].reshape(piece.rows, -1)
    rows = unpack_rows(stored[ids], piece.dtype, piece.dim)
    largest = np.maximum(np.abs(rows).max(axis=1, keepdims=True), _SMALLEST_NORMAL_FP16)
    return (
        np.stack([bag.sum(axis=0) for bag in _by_bag(rows * weights[:, None])]),
        np.stack([bag.sum(axis=0, dtype=np.float64) for bag in _by_bag(largest)]),
    )


def _by_bag(per_id: NDArray[np.generic]) -> list[NDArray[np.generic]]:
    return np.split(per_id, np.cumsum(_LENGTHS)[:-1])


def _mismatch(
    got: NDArray[np.floating],
    expected: NDArray[np.floating],
    allowed: NDArray[np.float64],
    ids: NDArray[np.int64],
) -> str | None:
    # Written so that a NaN is wrong, and equal infinities are right.
    wrong = ~((got == expected) | (np.abs(got - expected) <= allowed))
    if not wrong.any():
        return None
    bag, column = np.argwhere(wrong)[0]
    return (
        f"rows {_by_bag(ids)[bag].tolist()} of the piece gave {got[bag, column]:.7g} "
        f"in column {column} as {got.dtype}, not {expected[bag, column]:.7g}"
    )
