"""Reads a tensor that was saved in tiles, such as one for each rank, as if it were whole."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import InvalidModel
from shardbag.checkpoints.tensors import MatrixReader, Tensor, unreadable

PART_IS_MISSING = "a rank's part is missing"


class Tile(NamedTuple):
    """A rectangle cut from a larger tensor. `offsets` is where its first value belongs."""

    offsets: tuple[int, ...]
    tensor: Tensor


class _Box(NamedTuple):
    top: int
    left: int
    bottom: int
    right: int


def assemble(name: str, shape: tuple[int, ...], dtype: str, tiles: Sequence[Tile]) -> Tensor:
    """The tiles must cover the tensor exactly. Copies of one tile must be equal."""
    tiles = [tile for tile in tiles if all(tile.tensor.shape)]
    problem = next((tile.tensor.problem for tile in tiles if tile.tensor.problem), None)
    # Counting is cheap enough for every tensor, and lets `inspect` see that a part is missing.
    held = sum(math.prod(size) for _, size in {(at, tensor.shape) for at, tensor in tiles})
    if not problem and len(shape) in (1, 2) and held != math.prod(shape):
        problem = _cover_problem(shape, list(_copies(tiles)))
    if problem:
        return unreadable(name, shape, dtype, problem)
    return Tensor(name, shape, dtype, lambda: _open(name, shape, dtype, tiles))


def _copies(tiles: Sequence[Tile]) -> dict[_Box, list[Tensor]]:
    copies: dict[_Box, list[Tensor]] = {}
    for offsets, tensor in tiles:
        (top, left), (rows, columns) = (*offsets, 0, 0)[:2], (*tensor.shape, 1, 1)[:2]
        copies.setdefault(_Box(top, left, top + rows, left + columns), []).append(tensor)
    return copies


def _open(name: str, shape: tuple[int, ...], dtype: str, tiles: Sequence[Tile]) -> MatrixReader:
    for offsets, tensor in tiles:
        if tensor.dtype != dtype or not len(offsets) == len(tensor.shape) == len(shape):
            raise InvalidModel(f"the saved parts of {name!r} differ in dtype or dimensions")
    width, copies = (*shape, 1)[1], _copies(tiles)
    if problem := _cover_problem(shape, list(copies)):
        raise InvalidModel(f"{name!r} {problem}")
    readers = {box: [tensor.open() for tensor in tensors] for box, tensors in copies.items()}

    def read(start: int, stop: int) -> NDArray[Any]:
        rows = None
        for box, (first, *others) in readers.items():
            low, high = max(start, box.top), min(stop, box.bottom)
            if low >= high:
                continue
            span = low - box.top, high - box.top
            part = first(*span)
            if any(other(*span).tobytes() != part.tobytes() for other in others):
                raise InvalidModel(
                    f"the files hold different copies of {name!r}; "
                    "they must be from one step of one model"
                )
            rows = np.empty((stop - start, width), part.dtype) if rows is None else rows
            rows[low - start : high - start, box.left : box.right] = part
        assert rows is not None, "the tiles cover every row"
        return rows

    return read


def _cover_problem(shape: tuple[int, ...], boxes: list[_Box]) -> str | None:
    height, width = (*shape, 1)[:2]
    top, left, bottom, right = np.array(boxes).reshape(-1, 4).T
    for box in boxes:
        meets = (top < box.bottom) & (box.top < bottom) & (left < box.right) & (box.left < right)
        if meets.sum() > 1 or box.bottom > height or box.right > width:
            return (
                f"was saved in parts that overlap, or lie outside it, at row {box.top}; "
                "the files must be from one checkpoint"
            )
    held = sum((box.bottom - box.top) * (box.right - box.left) for box in boxes)
    if held != height * width:
        return (
            f"has only {held:,} of its {height * width:,} values in the checkpoint; "
            f"{PART_IS_MISSING}"
        )
    return None
