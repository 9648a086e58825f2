"""Reads a tensor that was saved in blocks, as if it were whole."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import InvalidModel
from shardbag.checkpoints.tensors import MatrixReader, Tensor, unreadable


class TensorBlock(NamedTuple):
    """A rectangle cut from a larger tensor. `offsets` is where its first value belongs."""

    offsets: tuple[int, ...]
    tensor: Tensor


class _Box(NamedTuple):
    top: int
    left: int
    bottom: int
    right: int


def assemble(
    name: str, shape: tuple[int, ...], dtype: str, blocks: Sequence[TensorBlock]
) -> Tensor:
    """The blocks must cover the tensor exactly. Copies of one block must be equal."""
    blocks = [block for block in blocks if all(block.tensor.shape)]
    problem = next((block.tensor.problem for block in blocks if block.tensor.problem), None)
    # Counting is cheap enough for every tensor, and lets `inspect` see that a part is missing.
    held = sum(math.prod(size) for _, size in {(at, tensor.shape) for at, tensor in blocks})
    if not problem and len(shape) in (1, 2) and held != math.prod(shape):
        problem = _cover_problem(shape, list(_copies(blocks)))
    if problem:
        return unreadable(name, shape, dtype, problem)
    return Tensor(name, shape, dtype, lambda: _open(name, shape, dtype, blocks))


def _copies(blocks: Sequence[TensorBlock]) -> dict[_Box, list[Tensor]]:
    copies: dict[_Box, list[Tensor]] = {}
    for offsets, tensor in blocks:
        (top, left), (rows, columns) = (*offsets, 0, 0)[:2], (*tensor.shape, 1, 1)[:2]
        copies.setdefault(_Box(top, left, top + rows, left + columns), []).append(tensor)
    return copies


def _open(
    name: str, shape: tuple[int, ...], dtype: str, blocks: Sequence[TensorBlock]
) -> MatrixReader:
    for offsets, tensor in blocks:
        if tensor.dtype != dtype or not len(offsets) == len(tensor.shape) == len(shape):
            raise InvalidModel(f"the saved parts of {name!r} differ in dtype or dimensions")
    width, copies = (*shape, 1)[1], _copies(blocks)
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
        assert rows is not None, "the blocks cover every row"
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
            "a rank's part is missing"
        )
    return None
