"""A benchmark model's rows again, under sparse 64-bit keys."""

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.model import Model
from shardbag.loadgen.workload import Arrays
from shardbag.model.keyed import Keyed
from shardbag.model.keys import mix
from shardbag.model.schema import Schema, Table
from shardbag.store.directory import ModelDirectory
from shardbag.store.keyed.sorting import Chunk, KeySorter

# Odd, so that each row has a key of its own, and each key leads back to its row.
_FACTOR = 0xD1342543DE82EF95


def keys_of(rows: NDArray[np.int64]) -> NDArray[np.int64]:
    return (rows.view(np.uint64) * np.uint64(_FACTOR)).view(np.int64)


class KeyedModel(Model):
    """Its requests and answers are those of `exact`, with a key in place of each row number."""

    def __init__(self, exact: Model, path: Path) -> None:
        def chunks(table: Table) -> list[Chunk]:
            return [(mix(keys_of(np.arange(table.num_embeddings))), exact.stored_rows(table))]

        tables = [
            replace(table, ids="keyed", keyed=Keyed(is_size_stated=True))
            for table in exact.schema.tables
        ]
        keyed = {
            t.name: KeySorter(t.name, t.num_embeddings, t.row_bytes, partial(chunks, t))
            for t in tables
        }
        shutil.rmtree(path, ignore_errors=True)
        ModelDirectory(path).publish(Schema(tuple(tables)), lambda table: (), keyed=keyed)
        super().__init__(path)
        self.exact = exact

    def requests(self, batch_size: int, ids_per_bag: int | None = None) -> list[Arrays]:
        requests = self.exact.requests(batch_size, ids_per_bag)
        return [request._replace(values=keys_of(request.values)) for request in requests]

    def expected(self, request: Arrays) -> NDArray[np.float64]:
        rows = request.values.view(np.uint64) * np.uint64(pow(_FACTOR, -1, 2**64))
        return self.exact.expected(request._replace(values=rows.view(np.int64)))
