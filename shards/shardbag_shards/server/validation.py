"""The shard's own check of all work. The kernels check nothing, and a caller may be anyone."""

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import InvalidRequest
from shardbag.base.jagged import as_unsigned, first_outside, offsets_of
from shardbag.model.id_map import IdMap
from shardbag.model.schema import row_bytes
from shardbag.routing.bags import Bags
from shardbag_shards.kernels.interface import Job, StoredPiece

MAX_PIECES_PER_CALL = 65_536


class CheckedJob(NamedTuple):
    job: Job
    result_bytes: int
    work_bytes: int
    """About how many bytes pooling it reads and writes."""


class _Selection(NamedTuple):
    rows: NDArray[np.uint64]
    width: int
    has_one_dim: bool
    largest_row_bytes: int
    id_maps: list[IdMap]


class Validator:
    def __init__(self, pieces: Sequence[StoredPiece], id_maps: Mapping[str, IdMap]) -> None:
        self._pieces = pieces
        self._select = lru_cache(256)(partial(_select, pieces, id_maps))

    def check(self, bags: Bags) -> CheckedJob:
        selection = self._select(bags.pieces)
        lengths, count, size = bags.lengths, len(bags.ids), bags.batch_size
        if not size or len(lengths) != size * len(bags.pieces):
            raise InvalidRequest(f"{len(lengths)} lengths do not fit {len(bags.pieces)} pieces")
        offsets = offsets_of(lengths)
        if offsets[-1] != count or np.maximum.reduce(as_unsigned(lengths)) > count:
            raise InvalidRequest(f"the lengths are negative, or do not sum to the {count} ids")
        bounds = offsets[::size]
        if count and len(selection.id_maps) != (len(bags.pieces) if bags.is_raw else 0):
            raise InvalidRequest("ZCH tables take raw_ids, and all other tables take ids")
        if bags.is_raw:
            runs = zip(selection.id_maps, np.split(bags.ids, bounds[1:-1]), strict=True)
            rows = np.concatenate([id_map.rows_of(ids) for id_map, ids in runs], dtype=np.int32)
            bags = bags._replace(ids=rows, is_raw=False)
        if (position := first_outside(bags.ids, bounds, selection.rows)) is not None:
            piece = self._pieces[bags.pieces[int(bounds.searchsorted(position, "right")) - 1]]
            raise InvalidRequest(
                f"row {bags.ids[position]} is outside this shard's piece of table "
                f"{piece.table!r}, which has {piece.rows} rows"
            )
        if (weights := bags.weights) is not None and (
            len(weights) != count or not np.isfinite(weights).all()
        ):
            raise InvalidRequest(f"each of the {count} ids needs one finite weight")
        if bags.sparse and (bags.half or not selection.has_one_dim):
            raise InvalidRequest("a sparse block is float32, and its pieces share one dim")
        result_bytes = size * selection.width * (2 if bags.half else 4)
        work_bytes = result_bytes + count * selection.largest_row_bytes
        return CheckedJob(Job(bags, offsets.astype(np.int32)), result_bytes, work_bytes)


def _select(
    held: Sequence[StoredPiece], id_maps: Mapping[str, IdMap], positions: tuple[int, ...]
) -> _Selection:
    if not 0 < len(positions) <= MAX_PIECES_PER_CALL:
        raise InvalidRequest(f"bags name 1 to {MAX_PIECES_PER_CALL} pieces, not {len(positions)}")
    for position in positions:
        if not 0 <= position < len(held):
            raise InvalidRequest(f"there is no piece {position}; this shard holds {len(held)}")
    pieces = [held[position] for position in positions]
    return _Selection(
        np.array([piece.rows for piece in pieces], np.uint64),
        sum(piece.dim for piece in pieces),
        len({piece.dim for piece in pieces}) == 1,
        max(row_bytes(piece.dtype, piece.dim) for piece in pieces),
        [id_maps[piece.table] for piece in pieces if piece.table in id_maps],
    )
