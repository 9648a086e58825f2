"""Text for a terminal, in which users' names stay text."""

import shlex
from collections.abc import Sequence


def printable(name: str) -> str:
    """Keeps a name's control characters away from the terminal."""
    return name if name.isprintable() else repr(name)


def in_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """One line a row, never wrapped or cut, since names must be readable in logs too."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def command(*arguments: object) -> str:
    """A shardbag command that can be pasted into a shell."""
    return f"`shardbag {shlex.join(map(str, arguments))}`"
