"""Writes a model of random rows, a chunk at a time, so it may be larger than memory."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shardbag.model.schema import Schema, Table
from shardbag.store.directory import ModelDirectory
from shardbag.store.packing import chunk_ranges, pack_rows


def write_random_model(path: Path, schema: Schema, seed: int = 0) -> int:
    """Add a version whose values are uniform in [-0.5, 0.5), and return its number."""

    def packed(table: Table) -> Iterator[NDArray[np.uint8]]:
        rng = np.random.default_rng([seed, *table.name.encode()])
        for start, stop in chunk_ranges(table):
            rows = rng.random((stop - start, table.embedding_dim), dtype=np.float32)
            rows -= 0.5
            yield pack_rows(rows, table.dtype)

    return ModelDirectory(path).publish(schema, packed).version
