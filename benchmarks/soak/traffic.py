"""The soak's model, its requests, and the check of each answer."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardbag import AsyncClient, JaggedBatch
from shardbag.model.schema import Schema, Table
from shardbag.store.write import write_model

_ROWS, _DIM = 10_000, 64
TABLES = (
    *(Table(name, _ROWS, _DIM, (name,), "sum", sharding="table_wise") for name in "abcdef"),
    Table("cut", _ROWS, _DIM, ("cut",), "mean", sharding="row_wise"),
    Table("copied", 100, _DIM, ("copied",), "sum", sharding="data_parallel"),
)


class Case(NamedTuple):
    batch: JaggedBatch
    expected: NDArray[np.float32]


class Reference:
    """Rows hold small whole numbers, so sums are exact and a check is one comparison."""

    def __init__(self, path: Path, seed: int) -> None:
        self.path, self._random = path, np.random.default_rng(seed)
        self._rows = {
            table.name: self._random.integers(-999, 999, (table.num_embeddings, _DIM)).astype("f")
            for table in TABLES
        }
        write_model(path, Schema(TABLES), self._rows)
        self.checked = self.wrong = 0

    def case(self, samples: int, longest_bag: int, tables: Sequence[Table] = TABLES) -> Case:
        lengths = self._random.integers(longest_bag + 1, size=(len(tables), samples))
        ids, columns = [], []
        for table, counts in zip(tables, lengths, strict=True):
            ids.append(self._random.integers(table.num_embeddings, size=counts.sum()))
            sums = np.zeros((samples, _DIM), np.float32)
            np.add.at(sums, np.arange(samples).repeat(counts), self._rows[table.name][ids[-1]])
            if table.pooling == "mean":
                sums /= np.maximum(counts, 1)[:, None].astype(np.float32)
            columns.append(sums)
        keys = [table.name for table in tables]
        values = np.concatenate(ids).astype(np.int32)
        return Case(JaggedBatch(keys, values, lengths.ravel().astype(np.int32)), np.hstack(columns))

    async def look_up(self, client: AsyncClient, case: Case) -> None:
        pooled = await client.lookup(case.batch)
        self.checked += 1
        if tuple(pooled.keys) != case.batch.keys or not np.array_equal(
            pooled.values, case.expected
        ):
            self.wrong += 1
