"""A benchmark's model: written once, and read by the peers and by the check of answers."""

import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.processes import ROOT
from shardbag.base.errors import InvalidModel
from shardbag.loadgen.random_model import write_random_model
from shardbag.loadgen.shapes import DLRM, HISTORY, Shape
from shardbag.loadgen.workload import Arrays, features_of, synthesize
from shardbag.model.schema import Table
from shardbag.store.directory import ModelDirectory
from shardbag.store.packing import unpack_rows

CACHE = ROOT / "build" / "models"

# A [batch, sum of dims] array or, for sequence tables, each feature's rows.
Answer = NDArray[Any] | list[NDArray[Any]]


class Model:
    """Unweighted tables with one feature each, so a request is a single `Arrays`."""

    def __init__(self, path: Path) -> None:
        manifest = ModelDirectory(path).newest()
        self.path = path
        self.schema = manifest.schema
        self.keys = tuple(self.schema.tables_of)
        self.width = sum(table.embedding_dim for table in self.schema.tables)
        self.offsets = {name: extent.offset for name, extent in manifest.data.extents.items()}
        # Copy-on-write only because torch wants a writable array.
        file = path / str(manifest.version) / manifest.data.name
        self.data = np.asarray(np.memmap(file, np.uint8, mode="c"))

    @classmethod
    def of(cls, shape: Shape, path: Path) -> "Model":
        """A model of this shape: the one at `path` if it fits, or else a new one there."""
        schema = shape.schema()
        with suppress(InvalidModel, OSError):
            if (model := cls(path)).schema == schema:
                return model
        shutil.rmtree(path, ignore_errors=True)
        write_random_model(path, schema)
        return cls(path)

    def stored_rows(self, table: Table) -> NDArray[np.uint8]:
        start = self.offsets[table.name]
        return self.data[start : start + table.nbytes].reshape(-1, table.row_bytes)

    def requests(self, batch_size: int, ids_per_bag: int | None = None) -> list[Arrays]:
        """Uniform ids, the same ones every time."""
        features = features_of(self.schema, [ids_per_bag] if ids_per_bag else [])
        return [arrays for (arrays,) in synthesize(features, batch_size)]

    def as_answer(self, request: Arrays, values: NDArray[Any]) -> Answer:
        """Views of a peer's one array of results."""
        first = self.schema.tables[0]
        if first.pooling != "none":
            return values.reshape(-1, self.width)
        if len(self.keys) == 1:  # Splitting would be a visible part of a small request's cost.
            return [values.reshape(-1, first.embedding_dim)]
        counts = request.lengths.reshape(len(self.keys), -1).sum(axis=1)
        return np.split(values.reshape(-1, first.embedding_dim), counts.cumsum()[:-1])

    def expected(self, request: Arrays) -> NDArray[np.float64]:
        """The answer, in plain NumPy. A sample's sequence lies side by side, as if pooled."""
        lengths = request.lengths.reshape(len(self.keys), -1)
        by_table = np.split(request.values, np.cumsum(lengths.sum(axis=1))[:-1])
        columns = []
        for table, bags, ids in zip(self.schema.tables, lengths, by_table, strict=True):
            rows = unpack_rows(self.stored_rows(table)[ids], table.dtype, table.embedding_dim)
            if table.pooling == "none":
                columns.append(rows.reshape(len(bags), -1).astype(np.float64))
                continue
            running = np.zeros((len(ids) + 1, table.embedding_dim))
            np.cumsum(rows, axis=0, dtype=np.float64, out=running[1:])
            ends = np.cumsum(bags)
            columns.append(running[ends] - running[ends - bags])
        return np.hstack(columns)


def dlrm(max_rows: int) -> Model:
    return Model.of(DLRM.capped(max_rows), CACHE / f"dlrm-{max_rows}")


def history(max_rows: int) -> Model:
    """With `max_rows` items, and half as many users."""
    items, users, categories = HISTORY.capped(max_rows).rows
    shape = replace(HISTORY, rows=(items, max(1, users // 2), categories))
    return Model.of(shape, CACHE / f"history-{max_rows}")
