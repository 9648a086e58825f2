"""Checks on the names of tables, features and keys."""

from collections import Counter
from collections.abc import Iterable


def first_repeated(names: Iterable[str]) -> str | None:
    """The first name that occurs more than once, or None if they all differ."""
    return next((name for name, count in Counter(names).items() if count > 1), None)
