"""Which arrays of a NumPy file, or columns of a Parquet table, are rows, and which are keys."""

import re
from collections.abc import Sequence

from shardbag.base.errors import InvalidModel
from shardbag.checkpoints.config import TableConfig
from shardbag.checkpoints.name_index import NameIndex
from shardbag.checkpoints.tensors import FLOAT_LAYOUTS, PARTITION, Origin, Tensor


def holds_keys(tensor: Tensor) -> bool:
    return len(tensor.shape) == 1 and bool(re.fullmatch(r"u?int\d+|string|object", tensor.dtype))


def _holds_rows(tensor: Tensor) -> bool:
    return len(tensor.shape) == 2 and tensor.dtype in FLOAT_LAYOUTS


def column_name(tensor: Tensor) -> str:
    """Its name within its file."""
    return tensor.name.removeprefix(f"{tensor.origin.name}.") if tensor.origin else tensor.name


class Columns:
    """The arrays of one source."""

    def __init__(self, origin: Origin, tensors: Sequence[Tensor]) -> None:
        self.origin, self.all = origin, list(tensors)
        self.names = NameIndex((tensor.name, tensor) for tensor in tensors)
        self.rows = list(filter(_holds_rows, self.all))
        self._wide_heights = {rows.shape[0] for rows in self.rows if rows.shape[1] > 1}
        self.keys = list(filter(holds_keys, self.all))
        self._candidates = list(filter(self._may_be_keys, self.all))

    @property
    def has_clear_keys(self) -> bool:
        """Float ids or UUIDs cannot be keys, but a count beside them must not take their place."""
        return len(self.keys) == 1 and self._candidates == self.keys

    def entries(self) -> list[TableConfig]:
        """Its tables, if no config says otherwise."""
        if len(self.rows) > 1 and not self._candidates and not self.origin.is_parquet:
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
        if not self._candidates and not self.origin.is_parquet:
            return None
        # An archive may have several tables, and the keys of only one of them.
        if not self.has_clear_keys or (self.rows != [rows] and not self.origin.is_parquet):
            raise self._unclear()
        return self.keys[0]

    def _may_be_keys(self, tensor: Tensor) -> bool:
        """Whether its writer may have meant it as the keys, usable or not."""
        if not _holds_rows(tensor):
            # One object may be a whole vocabulary.
            return tensor.dtype != PARTITION and (bool(tensor.shape) or tensor.dtype == "object")
        is_beside = tensor.shape[1] == 1 and tensor.shape[0] in self._wide_heights
        return is_beside and not self.origin.is_parquet

    def _unclear(self) -> InvalidModel:
        noun = "columns" if self.origin.is_parquet else "arrays"
        listed = ", ".join(map(_describe, self.all[:40])) or "none"
        return InvalidModel(
            f"{self.origin.path} does not show which of its {noun} has the keys, as integers or "
            f"strings, and which the rows, as floats. Its {noun} are {listed}. {self._advice()}"
        )

    def _advice(self) -> str:
        if [tensor.name for tensor in self.all] == [self.origin.name]:
            return (
                "Each .npy file is a table of its own, so save keys and their rows in one .npz: "
                "np.savez('item.npz', ids=ids, rows=rows)"
            )
        keys = repr(column_name(self.keys[0])) if self.has_clear_keys else "..."
        rows = repr(column_name(self.rows[0])) if len(self.rows) == 1 else "..."
        advice = (
            "Choose them in a config: "
            f"tables: [{{name: {self.origin.name!r}, keys: {keys}, tensor: {rows}}}]"
        )
        if not all(holds_keys(each) or each.problem for each in self._candidates):
            advice += (
                ". Keys of another type or shape must be saved again, as flat integers or strings"
            )
        if not self.origin.is_parquet:
            advice += ". For a plain table, write 'ids: exact' in place of 'keys'"
        return advice


def columns_of(tensors: Sequence[Tensor]) -> list[Columns]:
    by_origin: dict[Origin, list[Tensor]] = {}
    for tensor in tensors:
        if tensor.origin:
            by_origin.setdefault(tensor.origin, []).append(tensor)
    return [Columns(origin, own) for origin, own in by_origin.items()]


def _describe(tensor: Tensor) -> str:
    is_parquet = tensor.origin is not None and tensor.origin.is_parquet
    shape = list(tensor.shape[is_parquet:]) or ""
    problem = f"; it {tensor.problem}" if tensor.problem else ""
    return f"{column_name(tensor)!r} ({tensor.dtype}{shape}{problem})"
