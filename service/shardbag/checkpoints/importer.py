"""Streams a checkpoint's tables into the next version of a model directory."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, starmap
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import InvalidModel, error_prefix
from shardbag.checkpoints.config import load_config
from shardbag.checkpoints.formats.detect import open_sources, refuse_source_as_model
from shardbag.checkpoints.keys import ColumnKeys, SourceKeys, naming_rows
from shardbag.checkpoints.matching import array_sources, default_config, possible_tables, table_name
from shardbag.checkpoints.sample import read_sample
from shardbag.checkpoints.sources import Defaults, find_sources
from shardbag.checkpoints.tensors import Tensor
from shardbag.model.id_map import IdMap
from shardbag.model.keyed import UnknownPolicy
from shardbag.model.keys import mix
from shardbag.model.schema import Dtype, Pooling, Schema, Table
from shardbag.planner.traffic import with_traffic
from shardbag.store.directory import ModelDirectory
from shardbag.store.keyed.sorting import Chunk, DuplicateKey, KeySorter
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
    """A table as it was written, with the tensor that it came from."""

    table: Table
    source: Tensor
    loss: Loss
    keys: SourceKeys | None = None


@dataclass(frozen=True)
class ImportReport:
    """What an import took from the checkpoint, and what it left."""

    manifest: Manifest
    tables: tuple[ImportedTable, ...]
    skipped_tables: tuple[Tensor, ...]
    """Tables that the config leaves out, and weights that may be tables."""
    skipped_others: tuple[Tensor, ...]
    """Dense layers, optimizer state and the like."""
    notes: tuple[str, ...]
    """What was left or assumed in reading the checkpoint."""


def import_checkpoint(
    checkpoint: str | Path | Sequence[str | Path],
    model_dir: str | Path,
    *,
    config: str | Path | None = None,
    pooling: Pooling | None = None,
    dtype: Dtype | None = None,
    unknown: UnknownPolicy | None = None,
    input_hash_size: int | None = None,
    requests: str | Path | None = None,
    trust_pickle: bool = False,
    short_updates: bool = False,
    progress: Progress | None = None,
) -> ImportReport:
    """Add a version, or raise an Error and add nothing. A table's own settings win."""
    directory = ModelDirectory(model_dir)
    settings = None if config is None else load_config(config)
    sample = None if requests is None else read_sample(requests)
    paths = [checkpoint] if isinstance(checkpoint, str | Path) else checkpoint
    tensors, notes = open_sources(list(map(Path, paths)), trust_pickle=trust_pickle)
    # Release 0.1.0 imports one checkpoint into any folder, so that has to keep working.
    if len(paths) > 1 or any(tensor.origin for tensor in tensors):
        refuse_source_as_model(Path(model_dir))
    defaults = Defaults(pooling, dtype, unknown, input_hash_size)
    sources = find_sources(settings or default_config(tensors), tensors, defaults)
    if unknown and not any(isinstance(source.keys, ColumnKeys) for source in sources):
        raise InvalidModel("--unknown is for tables with a column of keys, and there is none")
    schema = Schema(tuple(source.table for source in sources))
    if sample:
        schema = with_traffic(schema, sample)
    imported = [
        ImportedTable(table, source.rows, Loss(), source.keys)
        for table, source in zip(schema.tables, sources, strict=True)
    ]
    id_maps = {source.table.name: source.id_map for source in sources if source.id_map}
    manifest = _publish(directory, schema, imported, id_maps, progress, short_updates)

    used = {name for source in sources for name in source.tensor_names}
    tables = {tensor.name for tensor in [*filter(table_name, tensors), *possible_tables(tensors)]}
    tables |= {rows.name for columns in array_sources(tensors) for rows in columns.rows}
    skipped = [tensor for tensor in tensors if tensor.name not in used]
    return ImportReport(
        manifest,
        tuple(imported),
        tuple(tensor for tensor in skipped if tensor.name in tables),
        tuple(tensor for tensor in skipped if tensor.name not in tables),
        (*notes, *_unapplied_state(imported, skipped)),
    )


def _unapplied_state(imported: list[ImportedTable], skipped: list[Tensor]) -> Iterator[str]:
    """A plain embedding saves only its weight, so one that saves more may compute other rows."""
    tables = {
        item.source.name.removesuffix(".weight"): item.table.name
        for item in imported
        if item.source.name.endswith(".weight")
    }
    for tensor in skipped:
        for module in accumulate(tensor.name.split(".")[:-1], "{}.{}".format):
            if table := tables.pop(module, None):
                yield (
                    f"the module of table {table!r} saved more than its weight, such as "
                    f"{tensor.name!r}; only the weight is served"
                )


def _publish(
    directory: ModelDirectory,
    schema: Schema,
    imported: list[ImportedTable],
    id_maps: Mapping[str, IdMap],
    progress: Progress | None,
    short_updates: bool,
) -> Manifest:
    by_name = {item.table.name: item for item in imported}
    done, total = 0, sum(item.source.shape[0] * item.table.row_bytes for item in imported)

    def rows(table: Table) -> Iterator[NDArray[np.uint8]]:
        nonlocal done
        for packed in _pack(by_name[table.name]):
            yield packed
            done += packed.nbytes
            if progress:
                progress(done, total)

    def rows_with_keys(table: Table, keys: SourceKeys) -> Iterator[Chunk]:
        ranges, read_keys = chunk_ranges(table, by_name[table.name].source.shape[0]), keys.open()
        for (start, stop), packed in zip(ranges, rows(table), strict=True):
            with error_prefix(f"table {table.name!r}:"):
                own, keyed_rows = read_keys(start, stop)
            yield mix(own), packed[keyed_rows]

    keyed = {
        table.name: KeySorter(
            table.name, keys.count, table.row_bytes, partial(rows_with_keys, table, keys)
        )
        for table in schema.tables
        if (keys := by_name[table.name].keys)
    }
    try:
        return directory.publish(schema, rows, id_maps, keyed, short_updates)
    except DuplicateKey as error:
        keys = by_name[error.table].keys
        assert isinstance(keys, ColumnKeys), "each id of a ZCH map goes to one rank"
        raise InvalidModel(f"table {error.table!r}: {keys.describe_repeat(error.key)}") from None


def _pack(item: ImportedTable) -> Iterator[NDArray[np.uint8]]:
    table, quantized = item.table, item.source.packed
    ranges = chunk_ranges(table, item.source.shape[0])
    if quantized and quantized.dtype == table.dtype:
        yield from starmap(quantized.open(), ranges)
        return
    read, name_row = (
        item.source.open(),
        item.keys.name_row if item.keys else _row_namer(item.source),
    )
    for start, stop in ranges:
        with naming_rows(lambda row: f"table {table.name!r}: {name_row(row)}"):
            rows = read(start, stop)
        packed = pack_rows(rows, table.dtype, table=table.name, first_row=start, name_row=name_row)
        if (rows.itemsize, table.dtype) not in ((4, "fp32"), (2, "fp32"), (2, "fp16")):
            item.loss.add(rows, unpack_rows(packed, table.dtype, table.embedding_dim))
        yield packed


def _row_namer(tensor: Tensor) -> Callable[[int], str]:
    return lambda row: f"row {row} of {tensor.origin.path}" if tensor.origin else f"row {row}"
