"""Laying a mapped file's pieces out again, each followed by writable rows, without a copy.

A kernel call reads one buffer, and reaches a row only as an index from its piece's start. So one
range of addresses is reserved, and each piece's pages of the file are mapped into it a second time.
"""

import ctypes
import mmap
import os
import sys
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from shardbag.base.sizes import format_bytes
from shardbag_shards.kernels.interface import DoesNotFit, StoredPiece

_PAGE = mmap.PAGESIZE
_HUGE_PAGE = 2 * 2**20
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0
_MAY_MOVE, _FIXED = 1, 2
_FAILED = ctypes.c_void_p(-1).value
_libc = ctypes.CDLL(None, use_errno=True)


def with_spare_rows(
    buffer: NDArray[np.uint8], pieces: Sequence[StoredPiece], counts: Sequence[int]
) -> tuple[NDArray[np.uint8], list[StoredPiece]]:
    """The new buffer, and where each piece lies in it. Spare rows take memory once written."""
    source = buffer.ctypes.data
    placed, end = [], 0
    for piece, count in zip(pieces, counts, strict=True):
        # A large piece keeps its place within a huge page, in case the file is mapped with those.
        unit = _HUGE_PAGE if piece.nbytes >= _HUGE_PAGE else _PAGE
        offset = _round_up(end, unit) + (source + piece.offset) % unit
        first_spare = -(-(_round_up(offset + piece.nbytes, _PAGE) - offset) // piece.row_bytes)
        placed.append(replace(piece, offset=offset).with_spare(first_spare, count))
        end = offset + placed[-1].nbytes_with_spare

    rows = reserve(end + _PAGE)  # Kernels read a little past a row.
    is_shared = bool(pieces) and _can_map_again(source + pieces[0].offset)
    for old, new in zip(pieces, placed, strict=True):
        target = rows[new.offset :][: new.nbytes]
        if is_shared and new.rows:
            _map_again(source + old.offset, target)
            target[::_PAGE].max()  # Or the first lookups would each fault in their pages.
        else:
            target[:] = buffer[old.offset :][: old.nbytes]
    return rows, placed


def reserve(size: int) -> NDArray[np.uint8]:
    """Zeros, from the start of a huge page. Freeing them unmaps whatever was mapped among them."""
    try:
        space = mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    except OSError as error:
        raise DoesNotFit(
            f"cannot reserve {format_bytes(size)} of address space: {error.strerror}"
        ) from None
    whole = np.frombuffer(space, np.uint8)
    return whole[-whole.ctypes.data % _HUGE_PAGE :][:size]


def _can_map_again(address: int) -> bool:
    """Only Linux can, and only for a shared mapping."""
    if sys.platform != "linux" or (copy := _mremap(address, 1, _MAY_MOVE, 0)) == _FAILED:
        return False
    _libc.munmap(ctypes.c_void_p(copy), ctypes.c_size_t(_PAGE))
    return True


def _map_again(address: int, target: NDArray[np.uint8]) -> None:
    if _mremap(address, len(target), _MAY_MOVE | _FIXED, target.ctypes.data) == _FAILED:
        raise DoesNotFit(f"cannot map this shard's rows: {os.strerror(ctypes.get_errno())}")


def _mremap(address: int, size: int, flags: int, target: int) -> int | None:
    """With an old size of 0, mremap leaves the old mapping in place."""
    _libc.mremap.restype = ctypes.c_void_p
    lead = address % _PAGE
    mapped: int | None = _libc.mremap(
        ctypes.c_void_p(address - lead),
        ctypes.c_size_t(0),
        ctypes.c_size_t(_round_up(lead + size, _PAGE)),
        flags,
        ctypes.c_void_p(target - target % _PAGE),
    )
    return mapped


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
