"""Reads rows of a model's tables into one process, from whichever ranks hold them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardbag.base.errors import InvalidModel
from shardbag.model.schema import Table
from shardbag.torch.ranks import Ask

RowIds = NDArray[np.int64]
RowValues = NDArray[np.float32]


class Rectangle(NamedTuple):
    """Some adjacent rows and columns of a table. Every way of sharding cuts a table into these."""

    row: int
    column: int
    height: int
    width: int

    def span(self, ids: RowIds) -> slice:
        """Where this rectangle's rows are among sorted ids."""
        return slice(*ids.searchsorted([self.row, self.row + self.height]).tolist())


class LocalTable(NamedTuple):
    """What one rank has of one table."""

    dtype: torch.dtype
    rects: tuple[Rectangle, ...]


class LocalRows:
    """This rank's rectangles of each table. They are views of the model's tensors."""

    def __init__(self) -> None:
        self.held: dict[str, LocalTable] = {}
        self.tensors: dict[tuple[str, Rectangle], Tensor] = {}

    def add(self, table: Table, weight: Any) -> None:
        shape = (table.num_embeddings, table.embedding_dim)
        size, dtype = _size_and_dtype(weight)
        if size != shape:
            raise InvalidModel(f"table {table.name!r} should have shape {shape}, but has {size}")
        rects = []
        for (row, column), tensor in _local_tensors(weight):
            if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
                raise InvalidModel(f"table {table.name!r} is not held as a tensor of floats")
            if tensor.is_meta:
                raise InvalidModel(f"table {table.name!r} is on the meta device, so it has no rows")
            if tensor.numel():
                rects.append(rect := Rectangle(row, column, *tensor.shape))
                self.tensors[table.name, rect] = tensor.detach()
        self.held[table.name] = LocalTable(dtype, tuple(rects))

    def answer(
        self, question: tuple[str, RowIds, Mapping[Rectangle, int]], rank: int
    ) -> dict[Rectangle, RowValues]:
        name, ids, owners = question
        parts = {}
        for rect in (rect for rect, owner in owners.items() if owner == rank):
            tensor = self.tensors[name, rect]
            index = torch.from_numpy(ids[rect.span(ids)] - rect.row).to(tensor.device)
            parts[rect] = tensor.index_select(0, index).float().cpu().numpy()
        return parts


class RowGatherer:
    """Puts rows together on the leading rank, from every rank's `LocalRows.answer`."""

    def __init__(self, tables: Sequence[Table], held: Sequence[Mapping[str, LocalTable]]) -> None:
        self._owners: dict[str, dict[Rectangle, int]] = {}
        for table in tables:
            owners = self._owners[table.name] = {}
            for rank, by_table in enumerate(held):
                for rect in by_table[table.name].rects:
                    owners.setdefault(rect, rank)  # Of replicas, the first.
            values = sum(rect.height * rect.width for rect in owners)
            if values != (size := table.num_embeddings * table.embedding_dim):
                raise InvalidModel(
                    f"table {table.name!r} has {size} values, but its ranks hold {values}"
                )

    def read(self, ask: Ask, table: Table, ids: RowIds) -> RowValues:
        """`ids` are sorted, and few enough for one message."""
        known = self._owners[table.name]
        owners = {rect: rank for rect, rank in known.items() if len(ids[rect.span(ids)])}
        # The store refuses NaN, so a gap between rectangles could never be served.
        rows = np.full((len(ids), table.embedding_dim), np.nan, np.float32)
        for parts in ask((table.name, ids, owners), owners.values()):
            for rect, part in parts.items():
                rows[rect.span(ids), rect.column : rect.column + rect.width] = part
        return rows


def _size_and_dtype(weight: Any) -> tuple[tuple[int, ...], torch.dtype]:
    if hasattr(weight, "metadata"):  # A ShardedTensor warns when it is asked directly.
        return tuple(weight.metadata().size), weight.metadata().tensor_properties.dtype
    return tuple(weight.shape), weight.dtype


def _local_tensors(weight: Any) -> list[tuple[Sequence[int], Any]]:
    """The parts of a tensor, a ShardedTensor or a DTensor that are here, each with its offsets."""
    if not hasattr(weight, "device_mesh"):
        if hasattr(weight, "local_shards"):
            return [(each.metadata.shard_offsets, each.tensor) for each in weight.local_shards()]
        return [((0, 0), weight)]
    local = weight._local_tensor
    if hasattr(local, "local_offsets"):  # TorchRec keeps several rectangles in one DTensor.
        return list(zip(local.local_offsets(), local.local_shards(), strict=False))
    return [(weight.__create_chunk_list__()[0].offsets, local)]
