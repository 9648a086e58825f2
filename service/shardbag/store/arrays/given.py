"""The keys and rows that a caller gives to `publish` or `publish_update`, checked."""

from collections.abc import Iterable, Iterator, MappingView, Set
from contextlib import contextmanager
from operator import length_hint
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import InvalidModel, InvalidRequest
from shardbag.base.numbers import as_array, as_integers, as_strings
from shardbag.model.keyed import KeyType
from shardbag.model.keys import hash_strings, show_key


class GivenKeys:
    """Integers or strings, as a list, array, tensor or column, or unless `in_order`, a set."""

    def __init__(self, table: str, given: Any, in_order: bool = True) -> None:
        self._table, what = table, f"the keys of table {table!r}"
        given = list(given) if isinstance(given, Set) and not in_order else _listed(given)
        with _as_invalid_model(f"{what}: "):
            self._strings = as_strings(given)
            if self._strings is not None:
                self.values = hash_strings(self._strings)
                return
        with _as_invalid_model():
            self.values = as_integers(given, what).astype(np.int64, copy=False)

    @property
    def key_type(self) -> KeyType:
        return "int64" if self._strings is None else "string"

    def check_type(self, wanted: KeyType) -> None:
        if len(self.values) and self.key_type != wanted:
            raise InvalidModel(
                f"table {self._table!r} has {wanted} keys, but was given {self.name(0)}; "
                "a table's key_type is fixed when it is published"
            )

    def name(self, position: int) -> str:
        if self._strings is None:
            return f"key {show_key(int(self.values[position]), is_hash=False)}"
        return f"key {str(self._strings[position])!r:.200}"

    def repeated(self, key: int) -> InvalidModel:
        first, second = map(self.name, np.flatnonzero(self.values == key)[:2].tolist())
        if first != second:
            return InvalidModel(f"table {self._table!r}: {first} and {second} have one hash")
        return InvalidModel(f"table {self._table!r}: {first} is given twice")


def given_row_ids(table: str, count: int, given: Any) -> NDArray[np.int64]:
    given, what = _listed(given), f"the row ids of table {table!r}"
    with _as_invalid_model():
        ids = as_integers(given, what).astype(np.int64)
    if len(outside := np.flatnonzero((ids < 0) | (ids >= count))):
        # `ids` has lost the sign of a huge id, and a pandas Series is indexed by label.
        written = given if isinstance(given, list | tuple) else as_array(given, what)
        raise InvalidModel(
            f"row {int(written[outside[0]])} is outside table {table!r}, which has {count} rows"
        )
    return ids


def given_rows(table: str, given: Any) -> NDArray[Any]:
    subject = f"the rows of table {table!r}"
    with _as_invalid_model():
        rows = as_array(_listed(given), subject)
        # A dataframe's column of lists comes as one object for each row.
        if rows.dtype == object and rows.ndim:
            rows = as_array(_of_one_length(rows.tolist(), subject), subject)
    # Bytes are most likely rows that are quantized already.
    if rows.dtype.kind not in "fi":
        raise InvalidModel(f"{subject} must be floats, not {rows.dtype}")
    return rows


def _listed(given: Any) -> Any:
    """NumPy takes a dict's keys or values for one object."""
    return list(cast(Iterable[Any], given)) if isinstance(given, MappingView) else given


def _of_one_length(rows: list[Any], subject: str) -> list[Any]:
    lengths = [length_hint(row) for row in rows]
    for at, length in enumerate(lengths):
        if length != lengths[0]:
            raise InvalidModel(
                f"{subject} differ in length: row 0 has {lengths[0]} values, "
                f"and row {at} has {length}"
            )
    return rows


@contextmanager
def _as_invalid_model(prefix: str = "") -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        raise InvalidModel(f"{prefix}{error}") from None
