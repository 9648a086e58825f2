"""Reading and writing single stored rows, on any device."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardbag_shards.kernels.kernel import Kernel


def read_rows(kernel: Kernel, piece: int, places: NDArray[np.int64]) -> NDArray[np.uint8]:
    table = _table(kernel, piece)
    found = table.index_select(0, torch.tensor(places, device=table.device))
    return found.cpu().numpy().view(np.uint8)


def as_windows(kernel: Kernel, row_bytes: int) -> Tensor:
    """Row i of this view starts at word i, so one call gathers from pieces that lie anywhere."""
    words = kernel.rows[: len(kernel.rows) // 8 * 8].view(torch.int64)
    return words.unfold(0, row_bytes // 8, 1)


def write_rows(
    kernel: Kernel, piece: int, places: NDArray[np.int64], rows: NDArray[np.uint8]
) -> None:
    table = _table(kernel, piece)
    arrived = torch.from_numpy(np.require(rows, requirements=["C", "A", "W"])).to(table.device)
    kernel.check_rows(piece, arrived)
    table.index_copy_(0, torch.tensor(places, device=table.device), arrived.view(torch.int64))


def _table(kernel: Kernel, piece: int) -> Tensor:
    """The piece and its spare rows, as words: torch copies an element at a time."""
    placed = kernel.pieces[piece]
    stored = kernel.rows[placed.offset :][: placed.nbytes_with_spare]
    return stored.view(torch.int64).view(-1, placed.row_bytes // 8)
