"""Copying a shard's pieces, and nothing else of the file, to a GPU."""

import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray

from shardbag.base.sizes import format_bytes
from shardbag_shards.kernels.gpu.watchdog import PATIENCE_TICKS, WATCHDOG
from shardbag_shards.kernels.interface import DoesNotFit, StoredPiece

log = logging.getLogger(__name__)

PIECE_ALIGNMENT = 128
PADDING_BYTES = 128
CHUNK_BYTES = 64 * 2**20
_SECONDS_BETWEEN_REPORTS = 2.0
_staging_lock = threading.Lock()


def lay_out(pieces: Sequence[StoredPiece]) -> tuple[list[StoredPiece], int]:
    """The pieces at their offsets in one allocation, and its size."""
    placed, end = [], 0
    for piece in pieces:
        placed.append(replace(piece, offset=end))
        end += -(-piece.nbytes_with_spare // PIECE_ALIGNMENT) * PIECE_ALIGNMENT
    return placed, end + PADDING_BYTES


def upload(
    buffer: NDArray[np.uint8],
    pieces: Sequence[StoredPiece],
    device: torch.device,
    chunk_bytes: int = CHUNK_BYTES,
) -> tuple[torch.Tensor, list[StoredPiece]]:
    """The rows on `device`, and where each piece now lies. Returns once they have arrived."""
    placed, size = lay_out(pieces)
    rows = _allocate(size, device)
    total = sum(piece.nbytes for piece in pieces)
    copied, reported = 0, time.monotonic()
    for source, target in zip(pieces, placed, strict=True):
        for start in range(0, source.nbytes, chunk_bytes):
            count = min(chunk_bytes, source.nbytes - start)
            with _staging_lock:
                chunk = _staging(chunk_bytes, rows.is_cuda)[:count]
                chunk.numpy()[:] = buffer[source.offset + start :][:count]
                with WATCHDOG.watching(PATIENCE_TICKS):
                    rows[target.offset + start :][:count].copy_(chunk)  # It blocks.
            copied += count
            if copied == total or time.monotonic() - reported >= _SECONDS_BETWEEN_REPORTS:
                log.info("copied %s of %s to %s", format_bytes(copied), format_bytes(total), device)
                reported = time.monotonic()
    return rows, placed


@cache
def _staging(size: int, is_pinned: bool) -> torch.Tensor:
    """All uploads share one, since torch keeps pinned memory for good."""
    return torch.empty(size, dtype=torch.uint8, pin_memory=is_pinned)


def _allocate(size: int, device: torch.device) -> torch.Tensor:
    torch.cuda.empty_cache()  # Or a version that has just gone would count as used.
    try:
        return torch.empty(size, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError:
        free, total = torch.cuda.mem_get_info(device)
        raise DoesNotFit(
            f"this shard's rows need {format_bytes(size)} on {device}, which has "
            f"{format_bytes(free)} free of {format_bytes(total)}; use more shards on more GPUs, "
            "a smaller --update-room or a smaller dtype, or set a --gpu-memory that fits"
        ) from None
