"""Streams a checkpoint's tables into the next version of a model directory."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardbag.checkpoints.config import load_config
from shardbag.checkpoints.formats import read_checkpoint
from shardbag.checkpoints.matching import (
    default_config,
    find_tensor,
    possible_tables,
    refuse_unsupported,
    table_name,
)
from shardbag.checkpoints.tensors import Tensor
from shardbag.core.schema import Dtype, Pooling, Schema, Table
from shardbag.store.directory import ModelDirectory
from shardbag.store.manifest import Manifest
from shardbag.store.packing import chunk_ranges, pack_rows, unpack_rows

Progress = Callable[[int, int], None]
"""Told the bytes of rows written so far, and their total."""


@dataclass
class Loss:
    """How far a table's stored values are from the checkpoint's."""

    max_error: float = 0.0
    _squared_error: float = 0.0
    _squared_values: float = 0.0

    @property
    def relative_error(self) -> float:
        """The errors' root mean square, as a fraction of the values'."""
        return math.sqrt(self._squared_error / (self._squared_values or 1))

    def add(self, source: NDArray[Any], stored: NDArray[np.float32]) -> None:
        error = stored - source
        self.max_error = max(self.max_error, float(np.abs(error).max()))
        self._squared_error += float(np.square(error, dtype=np.float64).sum())
        self._squared_values += float(np.square(source, dtype=np.float64).sum())


@dataclass(frozen=True)
class ImportedTable:
    table: Table
    source: Tensor
    loss: Loss


@dataclass(frozen=True)
class ImportReport:
    manifest: Manifest
    tables: tuple[ImportedTable, ...]
    skipped_tables: tuple[Tensor, ...]
    """Tables that the config leaves out, and weights that may be tables."""
    skipped_others: tuple[Tensor, ...]
    """Dense layers, optimizer state and the like."""


def import_checkpoint(
    checkpoint: str | Path,
    model_dir: str | Path,
    *,
    config: str | Path | None = None,
    pooling: Pooling | None = None,
    dtype: Dtype | None = None,
    progress: Progress | None = None,
) -> ImportReport:
    """Add a version, or raise InvalidModel and add nothing. A table's own settings win."""
    directory = ModelDirectory(model_dir)
    settings = None if config is None else load_config(config)
    tensors = read_checkpoint(Path(checkpoint))
    refuse_unsupported(tensors)
    settings = settings or default_config(tensors)

    imported = []
    for entry in settings.tables:
        source = find_tensor(entry, tensors)
        kept: Dtype = "fp16" if source.dtype == "float16" else "fp32"
        table = settings.table(entry, (source.shape[0], source.shape[1]), pooling, dtype or kept)
        imported.append(ImportedTable(table, source, Loss()))
    manifest = _publish(directory, imported, progress)

    used = {item.source.name for item in imported}
    tables = {tensor.name for tensor in [*filter(table_name, tensors), *possible_tables(tensors)]}
    skipped = [tensor for tensor in tensors if tensor.name not in used]
    return ImportReport(
        manifest,
        tuple(imported),
        tuple(tensor for tensor in skipped if tensor.name in tables),
        tuple(tensor for tensor in skipped if tensor.name not in tables),
    )


def _publish(
    directory: ModelDirectory, imported: list[ImportedTable], progress: Progress | None
) -> Manifest:
    schema = Schema(tuple(item.table for item in imported))
    by_name = {item.table.name: item for item in imported}
    done, total = 0, sum(table.nbytes for table in schema.tables)

    def rows(table: Table) -> Iterator[NDArray[np.uint8]]:
        nonlocal done
        for packed in _pack(by_name[table.name]):
            yield packed
            done += packed.nbytes
            if progress:
                progress(done, total)

    return directory.publish(schema, rows)


def _pack(item: ImportedTable) -> Iterator[NDArray[np.uint8]]:
    table, read = item.table, item.source.open()
    for start, stop in chunk_ranges(table):
        rows = read(start, stop)
        packed = pack_rows(rows, table.dtype, table=table.name, first_row=start)
        if (rows.itemsize, table.dtype) not in ((4, "fp32"), (2, "fp32"), (2, "fp16")):
            item.loss.add(rows, unpack_rows(packed, table.dtype, table.embedding_dim))
        yield packed
