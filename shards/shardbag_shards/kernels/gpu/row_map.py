"""The GPU's copy of the map from rows to the places of their newest values."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from shardbag_shards.kernels.interface import RowMoves, StoredPiece


class RowMap:
    """Four bytes for each row: its distance from its own place. Keyed pieces are left out.

    It may be changed while lookups read it. They then get each row's old place or its new one.
    """

    def __init__(self, pieces: Sequence[StoredPiece], device: torch.device) -> None:
        self._pieces, self._device = pieces, device
        self._first_rows = [0, *accumulate(0 if each.is_keyed else each.rows for each in pieces)]
        self._moved_by: Tensor | None = None
        """Made at the first update, so that a model without any does not pay for it."""

    def move(self, moves: Mapping[int, RowMoves]) -> None:
        if self._moved_by is None:
            size = self._first_rows[-1]
            self._moved_by = torch.zeros(size, dtype=torch.int32, device=self._device)
        for piece, (rows, moved_by) in moves.items():
            if not self._pieces[piece].is_keyed:
                index = torch.tensor(rows + self._first_rows[piece], device=self._device)
                self._moved_by.index_copy_(0, index, torch.tensor(moved_by, device=self._device))

    def first_rows(self, pieces: tuple[int, ...]) -> Tensor:
        chosen = [self._first_rows[piece] for piece in pieces]
        return torch.tensor(chosen, dtype=torch.int64, device=self._device)

    def places(self, first_rows: Tensor, ids: Tensor, offsets: Tensor) -> Tensor:
        """Only queues work. Told the output's size, torch does not wait to learn it."""
        assert self._moved_by is not None
        counts = offsets[:: (len(offsets) - 1) // len(first_rows)].diff()
        rows = first_rows.repeat_interleave(counts, output_size=len(ids)).add_(ids)
        return self._moved_by.index_select(0, rows).add_(ids)
