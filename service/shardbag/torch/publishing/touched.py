"""Notes which rows of each table a module's batches read."""

from typing import Any

import numpy as np
import torch
from torch import nn

from shardbag.torch.collection import Collection
from shardbag.torch.remote.keyed import as_kjt
from shardbag.torch.remote.module import to_numpy
from shardbag.torch.remote.tracing import tracer_of
from shardbag.torch.rows import RowIds

_FEWEST_TO_MERGE = 2**16
# What an array costs beside its ids, counted in ids.
_ARRAY_OVERHEAD = 16


class RowSet:
    """Its memory follows the number of distinct rows, not the table's size or the batches'."""

    def __init__(self, num_embeddings: int) -> None:
        self._num_embeddings = num_embeddings
        self.clear()

    def clear(self) -> None:
        self._parts, self._unmerged = [np.empty(0, np.int64)], 0

    def add(self, ids: RowIds) -> None:
        # For an id outside the table, a sharded module trains row 0.
        self._parts.append(np.where((ids >= 0) & (ids < self._num_embeddings), ids, 0))
        self._unmerged += len(ids) + _ARRAY_OVERHEAD
        if self._unmerged > max(_FEWEST_TO_MERGE, len(self._parts[0])):
            self.sorted()

    def sorted(self) -> RowIds:
        self._parts, self._unmerged = [np.unique(np.concatenate(self._parts))], 0
        return self._parts[0]


class Watcher:
    """Sees a module's input, before any ranks exchange it, so ids are rows of the whole table.

    It passes over compiled and traced calls. The rows that those change are found by checksum.
    """

    def __init__(self, collection: Collection) -> None:
        self._collection = collection
        self.rows = [RowSet(table.num_embeddings) for table in collection.tables]
        # A function, since a deep copy of the model would copy the object of a bound method.
        self.hook = collection.module.register_forward_hook(
            lambda module, arguments, options, result: self._note(module, arguments, options),
            with_kwargs=True,
        )

    def _note(self, module: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        is_evaluating = not module.training and not torch.is_grad_enabled()
        if torch.compiler.is_compiling() or is_evaluating or module is not self._collection.module:
            return
        if tracer_of() or torch._C._are_functorch_transforms_active():
            return
        if self._collection.is_plain:
            self.rows[0].add(to_numpy(arguments[0] if arguments else options["input"]).ravel())
            return
        kjt = as_kjt(arguments[0] if arguments else options["features"])
        runs = np.split(to_numpy(kjt.values()), kjt.offset_per_key()[1:-1])
        ids = dict(zip(kjt.keys(), runs, strict=True))
        for table, rows in zip(self._collection.tables, self.rows, strict=True):
            for feature in table.feature_names:
                rows.add(ids[feature])
