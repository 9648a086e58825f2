"""The keys of a source's rows: from a column beside them, or from a sharded ZCH map."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import InvalidModel, InvalidRequest
from shardbag.checkpoints.tensors import BadRow, Tensor
from shardbag.model.id_map import KeysByRow
from shardbag.model.keyed import KeyType
from shardbag.model.keys import hash_strings, show_key

KeyReader = Callable[[int, int], tuple[NDArray[np.int64], Any]]
"""For a range of the source's rows: the keys of those that have one, and an index of those rows."""

_KEYS_AT_ONCE = 2**16


class SourceKeys(Protocol):
    """Says which key each of a source's rows is stored under."""

    key_type: KeyType
    count: int

    def open(self) -> KeyReader: ...

    def name_row(self, row: int) -> str:
        """For an error: its key, and where it is."""


class ColumnKeys:
    """SourceKeys from a vector with an integer or a string for each row."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self.name, self.count = tensor, tensor.name, tensor.shape[0]
        self.key_type: KeyType = "string" if tensor.dtype == "string" else "int64"

    def open(self) -> KeyReader:
        read = self._tensor.open()

        def read_keys(start: int, stop: int) -> tuple[NDArray[np.int64], Any]:
            with naming_rows(self._locate):
                keys = read(start, stop)[:, 0]
            if self.key_type == "int64":
                return keys.astype(np.int64, copy=False), slice(None)
            try:
                return hash_strings(keys.tolist()), slice(None)
            except InvalidRequest as error:
                raise InvalidModel(f"{self._tensor.name!r}: {error}") from None

        return read_keys

    def name_row(self, row: int) -> str:
        return f"key {self._show(row)} ({self._locate(row)})"

    def _show(self, row: int) -> str:
        with naming_rows(self._locate):
            key = self._tensor.open()(row, row + 1).item()
        return f"{key!r:.200}" if isinstance(key, str) else show_key(key, is_hash=False)

    def _locate(self, row: int) -> str:
        if (origin := self._tensor.origin) is None:
            return f"row {row} of {self._tensor.name!r}"
        return origin.locate(row) if origin.locate else f"row {row} of {origin.path}"

    def describe_repeat(self, key: int) -> str:
        """Sorting has forgotten where rows came from, so this reads the keys again."""
        read, rows = self.open(), list[int]()
        for start in range(0, self.count, _KEYS_AT_ONCE):
            keys, _ = read(start, min(start + _KEYS_AT_ONCE, self.count))
            rows += (start + np.flatnonzero(keys == key)[:2]).tolist()
            if len(rows) > 1:
                break
        first, second = rows[:2]
        if self._show(first) != self._show(second):
            return f"{self.name_row(first)} and {self.name_row(second)} have one hash"
        return f"{self.name_row(first)} is repeated in {self._locate(second)}"


class ZchKeys:
    """SourceKeys from the map of a ZCH table that was sharded. Unused rows have none."""

    key_type: KeyType = "int64"

    def __init__(self, by_row: KeysByRow) -> None:
        self.by_row, self.count = by_row, by_row.total

    def open(self) -> KeyReader:
        return self.by_row.in_rows

    def name_row(self, row: int) -> str:
        return f"row {row}"


@contextmanager
def naming_rows(name_row: Callable[[int], str]) -> Iterator[None]:
    try:
        yield
    except BadRow as bad:
        raise InvalidModel(f"{name_row(bad.row)} {bad.problem}") from None
