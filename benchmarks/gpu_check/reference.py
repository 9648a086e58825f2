"""Rows that every kernel should sum exactly, and their sums in plain NumPy."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.gpu_check.part import Failed
from shardbag.model.schema import Table


class Request(NamedTuple):
    """Key-major, with one feature for each table."""

    values: NDArray[np.int64]
    lengths: NDArray[np.int32]

    def by_table(self, count: int) -> list[tuple[NDArray[np.int64], NDArray[np.int32]]]:
        lengths = self.lengths.reshape(count, -1)
        ids = np.split(self.values, lengths.sum(axis=1).cumsum()[:-1])
        return list(zip(ids, lengths, strict=True))


def keys_of(tables: Sequence[Table]) -> tuple[str, ...]:
    return tuple(table.feature_names[0] for table in tables)


def whole_numbers(random: np.random.Generator, table: Table, count: int) -> NDArray[np.uint8]:
    """Each row spans all codes, so it is quantized with scale 1 and no loss, even in fp16."""
    top = 15 if table.dtype == "int4" else 255
    rows = random.integers(top, size=(count, table.embedding_dim), dtype=np.uint8, endpoint=True)
    rows[:, :2] = 0, top
    return rows


def random_request(
    random: np.random.Generator, tables: Sequence[Table], lengths: NDArray[np.integer]
) -> Request:
    """Uniform ids for `lengths`, which has a row for each table."""
    counts = zip(tables, lengths.sum(axis=1), strict=True)
    ids = [random.integers(table.num_embeddings, size=count) for table, count in counts]
    return Request(np.concatenate(ids), lengths.ravel().astype(np.int32))


def sums(
    tables: Sequence[Table], rows: Mapping[str, NDArray[np.uint8]], request: Request
) -> NDArray[np.float32]:
    columns = []
    for table, (ids, lengths) in zip(tables, request.by_table(len(tables)), strict=True):
        total = np.zeros((len(lengths), table.embedding_dim), np.float32)
        starts = lengths.cumsum() - lengths
        for position in range(lengths.max()):
            bags = np.flatnonzero(lengths > position)
            total[bags] += rows[table.name][ids[starts[bags] + position]]
        columns.append(total)
    return np.hstack(columns)


def require_equal(answer: NDArray[np.floating], expected: NDArray[np.floating], what: str) -> None:
    if answer.shape != expected.shape:
        raise Failed(f"{what} has the shape {answer.shape}, not {expected.shape}")
    if not np.array_equal(answer, expected):
        sample, column = at = tuple(np.argwhere(answer != expected)[0])
        raise Failed(
            f"{what} is wrong: sample {sample} has {answer[at]:g} in column {column}, "
            f"not {expected[at]:g}"
        )
