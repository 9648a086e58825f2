"""The soak's model, its requests, and the check of each answer."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardbag import AsyncClient, JaggedBatch, publish_update
from shardbag.model.schema import Schema, Table
from shardbag.store.compact import compact
from shardbag.store.directory import ModelDirectory
from shardbag.store.write import write_model

_ROWS, _DIM, _UPDATED_ROWS = 10_000, 64, 20
# Each takes 1.3 MB. An answer from an older one fails the soak, as far too stale.
_REMEMBERED_VERSIONS = 500
_VERSIONS_PER_CASE = 8
# These fit in the default room for local tables.
SMALL_TABLES = (
    Table("small", 1000, _DIM, ("small",), "mean", sharding="row_wise"),
    Table("copied", 100, _DIM, ("copied",), "sum", sharding="data_parallel"),
)
TABLES = (
    *(Table(name, _ROWS, _DIM, (name,), "sum", sharding="table_wise") for name in "abcdef"),
    Table("cut", _ROWS, _DIM, ("cut",), "mean", sharding="row_wise"),
    *SMALL_TABLES,
)


class Case(NamedTuple):
    batch: JaggedBatch
    expected: dict[int, NDArray[np.float32]]
    """By version, filled in when that version first answers."""


class Reference:
    """Rows hold small whole numbers, so sums are exact and a check is one comparison."""

    def __init__(self, path: Path | str, seed: int) -> None:
        """`path` may be a bucket's URL."""
        self.path, self._random = Path(path), np.random.default_rng(seed)
        self._versions: dict[int, dict[str, NDArray[np.int16]]] = {}
        self.checked = self.wrong = self.newest = 0
        self.swap()

    def swap(self) -> None:
        rows = {table.name: self._rows(table.num_embeddings) for table in TABLES}
        self._add(rows)
        write_model(self.path, Schema(TABLES), {name: r.astype("f") for name, r in rows.items()})

    def update(self) -> None:
        """Of one big table, so that a stale copy would not match it, and some small ones."""
        rows, update = dict(self._versions[self.newest]), {}
        for table in (TABLES[0], *[t for t in SMALL_TABLES if self._random.random() < 0.7]):
            ids = self._random.choice(table.num_embeddings, _UPDATED_ROWS, replace=False)
            rows[table.name] = changed = rows[table.name].copy()
            changed[ids] = self._rows(_UPDATED_ROWS)
            update[table.name] = ids, changed[ids].astype("f")
        self._add(rows)
        publish_update(self.path, update)

    def compact(self) -> None:
        self._add(self._versions[self.newest])
        compact(ModelDirectory(self.path))

    def case(self, samples: int, longest_bag: int, tables: Sequence[Table] = TABLES) -> Case:
        lengths = self._random.integers(longest_bag + 1, size=(len(tables), samples))
        pairs = zip(tables, lengths, strict=True)
        ids = [self._random.integers(t.num_embeddings, size=n.sum()) for t, n in pairs]
        keys, values = [table.name for table in tables], np.concatenate(ids).astype(np.int32)
        batch = JaggedBatch(keys, values, lengths.ravel().astype(np.int32))
        return Case(batch, {self.newest: self._pooled(batch, self.newest)})

    async def look_up(self, client: AsyncClient, case: Case, version: int | None = None) -> int:
        """Returns the version that answered."""
        pooled = await client.lookup(case.batch, version=version)
        self.checked += 1
        if pooled.version not in self._versions:
            self.wrong += 1
            return pooled.version
        if pooled.version not in case.expected:
            for forgotten in sorted(case.expected)[:-_VERSIONS_PER_CASE]:
                del case.expected[forgotten]
            case.expected[pooled.version] = self._pooled(case.batch, pooled.version)
        is_right = np.array_equal(pooled.values, case.expected[pooled.version])
        if tuple(pooled.keys) != case.batch.keys or version not in (None, pooled.version):
            is_right = False
        self.wrong += not is_right
        return pooled.version

    def _rows(self, count: int) -> NDArray[np.int16]:
        return self._random.integers(-999, 999, (count, _DIM), np.int16)

    def _add(self, rows: dict[str, NDArray[np.int16]]) -> None:
        self._versions[self.newest + 1] = rows
        self.newest += 1
        self._versions.pop(self.newest - _REMEMBERED_VERSIONS, None)

    def _pooled(self, batch: JaggedBatch, version: int) -> NDArray[np.float32]:
        lengths = batch.lengths.reshape(len(batch.keys), -1)
        ids_by_key = np.split(batch.values, lengths.sum(axis=1).cumsum()[:-1])
        means, columns = {table.name for table in TABLES if table.pooling == "mean"}, []
        for key, counts, ids in zip(batch.keys, lengths, ids_by_key, strict=True):
            sums = np.zeros((len(counts), _DIM), np.float32)
            rows = self._versions[version][key][ids].astype(np.float32)
            np.add.at(sums, np.arange(len(counts)).repeat(counts), rows)
            if key in means:
                sums /= np.maximum(counts, 1)[:, None].astype(np.float32)
            columns.append(sums)
        return np.hstack(columns)
