"""Which arrays of a NumPy file, or columns of a Parquet table, are rows, and which are keys."""

import re
from collections.abc import Sequence

from shardbag.base.errors import InvalidModel
from shardbag.checkpoints.config import TableConfig
from shardbag.checkpoints.tensors import FLOAT_LAYOUTS, Origin, Tensor

# What pandas calls an index that has no name. After a filter or a sort, that is old row numbers.
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")


def holds_keys(tensor: Tensor) -> bool:
    return len(tensor.shape) == 1 and bool(re.fullmatch(r"u?int\d+|string|object", tensor.dtype))


def column_name(tensor: Tensor) -> str:
    """Its name within its file."""
    return tensor.name.removeprefix(f"{tensor.origin.name}.") if tensor.origin else tensor.name


class Columns:
    """The arrays of one source."""

    def __init__(self, origin: Origin, tensors: Sequence[Tensor]) -> None:
        self.origin, self.all = origin, [tensor for tensor in tensors if tensor.origin is origin]
        self.rows = [t for t in self.all if len(t.shape) == 2 and t.dtype in FLOAT_LAYOUTS]
        keys = list(filter(holds_keys, self.all))
        self.keys = [t for t in keys if not _UNNAMED_INDEX.fullmatch(column_name(t))] or keys

    def entries(self) -> list[TableConfig]:
        """Its tables, if no config says otherwise."""
        if len(self.rows) > 1 and not self.keys and not self.origin.is_parquet:
            return [TableConfig(name=column_name(rows), tensor=rows.name) for rows in self.rows]
        keys = self.keys_of(rows := self.only_rows())
        named = keys.name if keys else None
        return [TableConfig(name=self.origin.name, tensor=rows.name, keys=named)]

    def only_rows(self) -> Tensor:
        if len(self.rows) != 1:
            raise self._unclear()
        return self.rows[0]

    def keys_of(self, rows: Tensor) -> Tensor | None:
        """None for a plain table. Parquet has none, as the order of its rows means nothing."""
        if not self.keys and not self.origin.is_parquet:
            return None
        # An archive may have several tables, and the keys of only one of them.
        if len(self.keys) != 1 or (self.rows != [rows] and not self.origin.is_parquet):
            raise self._unclear()
        return self.keys[0]

    def _unclear(self) -> InvalidModel:
        noun = "columns" if self.origin.is_parquet else "arrays"
        listed = ", ".join(map(_describe, self.all[:40])) or "none"
        keys, rows = (
            repr(column_name(found[0])) if found else "..." for found in (self.keys, self.rows)
        )
        return InvalidModel(
            f"{self.origin.path} does not show which of its {noun} has the keys, as integers or "
            f"strings, and which the rows, as floats. Its {noun} are {listed}. Choose them in a "
            f"config: tables: [{{name: {self.origin.name!r}, keys: {keys}, tensor: {rows}}}]"
        )


def columns_of(tensors: Sequence[Tensor]) -> list[Columns]:
    origins = dict.fromkeys(tensor.origin for tensor in tensors if tensor.origin)
    return [Columns(origin, tensors) for origin in origins]


def _describe(tensor: Tensor) -> str:
    is_parquet = tensor.origin is not None and tensor.origin.is_parquet
    shape = list(tensor.shape[is_parquet:]) or ""
    problem = f"; it {tensor.problem}" if tensor.problem else ""
    return f"{column_name(tensor)!r} ({tensor.dtype}{shape}{problem})"
