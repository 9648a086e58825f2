"""Callers' numbers as arrays, refusing every conversion that would change an id."""

import operator
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import InvalidRequest
from shardbag.base.jagged import Integers

MAX_TIMEOUT_SECONDS = 3600.0

_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)


def as_count(value: Any, what: str) -> int:
    if not _is_integer(value, 2**63) or value < 0:
        raise InvalidRequest(f"{what} must be a whole number, 0 or more, not {value!r:.80}")
    return operator.index(value)


def as_timeout(seconds: Any) -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds > 0:
        raise InvalidRequest(f"timeout must be a number of seconds above 0, not {seconds!r:.80}")
    return min(seconds, MAX_TIMEOUT_SECONDS)


def as_integers(given: Any, what: str) -> Integers:
    """A contiguous int32 or int64 vector, which is `given` itself when it is one.

    Unsigned 64-bit numbers, such as hashes, keep their bits: from 2^63 on they turn negative.
    """
    if isinstance(given, list | tuple):
        return _integers_from_list(given, what)
    array = _as_vector(given, what)
    if array.dtype in (_INT64, _INT32):
        return np.ascontiguousarray(array)
    if array.dtype == object:
        return _integers_from_list(array.tolist(), what)
    # An empty KeyedJaggedTensor has float values, so the dtype counts only when there are some.
    if len(array) and array.dtype.kind not in "iu":
        raise InvalidRequest(f"{what} must be 64-bit or 32-bit integers, not {array.dtype}")
    return array.astype(np.int64)


def as_strings(given: Any) -> Sequence[str] | None:
    """A flat list or array as a list, if it starts with a string, or is of strings and empty."""
    if isinstance(given, list | tuple):
        return given if given and isinstance(given[0], str) else None
    if not hasattr(given, "ndim"):
        return _strings_of_column(given) if hasattr(given, "__array__") else None
    if given.ndim != 1 or (kind := getattr(given.dtype, "kind", "i")) not in "UTOS":
        return None
    items: list[Any] = given.tolist()
    if kind == "S":
        return list(map(_decoded, items))
    return items if not items or isinstance(items[0], str) else None


def as_weights(given: Any, what: str) -> NDArray[np.float32]:
    """A contiguous float32 vector. What float32 cannot hold becomes infinite."""
    if isinstance(given, list | tuple) and not set(map(type, given)) <= {float}:
        given = [_as_float(weight, what) for weight in given]
    array = _as_vector(given, what)
    if array.dtype == np.float32:
        return np.ascontiguousarray(array)
    if array.dtype.kind not in "fiu":
        raise InvalidRequest(f"{what} must be numbers, not {array.dtype}")
    with np.errstate(over="ignore"):
        return array.astype(np.float32)


def flat_rows(matrix: Any, what: str) -> Any:
    """A 2-D array or tensor, row after row."""
    try:
        return matrix.reshape(-1)
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise InvalidRequest(
            f"{what} must be lists or a dense array, but this {type(matrix).__name__} is neither"
        ) from None


def as_array(given: Any, what: str) -> NDArray[Any]:
    """From an array, a torch tensor on any device, or lists."""
    if isinstance(given, np.ma.MaskedArray) and np.ma.is_masked(given):
        # NumPy would drop the mask, and padding would pass for data.
        raise InvalidRequest(f"{what} must not have masked items; leave them out instead")
    try:
        if hasattr(given, "detach"):
            given = given.detach().cpu()
            # NumPy has no bfloat16.
            given = (given.float() if given.is_floating_point() else given).numpy()
        return np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidRequest(f"{what} cannot be read as an array: {error}") from None


def _strings_of_column(column: Any) -> Sequence[str] | None:
    """A dataframe's column shows its type only once NumPy has converted some of it."""
    with suppress(TypeError, ValueError, RuntimeError):
        if np.asarray(column[:1]).dtype.kind in "UTO":
            # As objects, since NumPy's own strings lose the NULs at their ends.
            return as_strings(np.asarray(column, object))
    return None


def _decoded(item: Any) -> str:
    try:
        return str(item, "utf-8")
    except (UnicodeDecodeError, TypeError):
        raise InvalidRequest(f"{item!r:.80} is not UTF-8 text") from None


def _as_vector(given: Any, what: str) -> NDArray[Any]:
    array = given if type(given) is np.ndarray else as_array(given, what)
    if array.ndim != 1:
        raise InvalidRequest(f"{what} must be a flat array, but its shape is {list(array.shape)}")
    return array


def _integers_from_list(items: list[Any] | tuple[Any, ...], what: str) -> Integers:
    # NumPy would quietly turn True into 1, 1.5 into 1 and "7" into 7.
    if (kinds := set(map(type, items))) <= {int, np.int64, np.int32}:
        with suppress(OverflowError):
            return np.array(items, np.int64)
        with suppress(OverflowError):
            if kinds == {int} and min(items) >= 0:
                return np.array(items, np.uint64).view(np.int64)
    for item in items:
        if not _is_integer(item, 2**64):
            shown = "a huge number" if isinstance(item, int) and abs(item) > 1e99 else repr(item)
            raise InvalidRequest(f"{what}: {shown:.100} is not a 64-bit integer")
    return np.array([operator.index(item) % 2**64 for item in items], np.uint64).view(np.int64)


def _is_integer(item: Any, below: int) -> bool:
    try:
        return not _is_bool(item) and -(2**63) <= operator.index(item) < below
    except TypeError:
        return False


def _is_bool(item: Any) -> bool:
    return isinstance(item, bool) or str(getattr(item, "dtype", "")).endswith("bool")


def _as_float(item: Any, what: str) -> float:
    try:
        if hasattr(item, "__float__") and not _is_bool(item) and not isinstance(item, str):
            return float(item)
    except OverflowError:
        return float("inf")
    except (TypeError, ValueError, RuntimeError):
        pass
    raise InvalidRequest(f"{what}: {item!r:.80} is not a number")
