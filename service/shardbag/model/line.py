"""A line: an import, and all that comes from it by row updates, compactions and reverts."""

from collections.abc import Iterable
from typing import NamedTuple

Run = tuple[int, int]


class Line(NamedTuple):
    """The versions that one set of dense layers fits, as far as some version knows them."""

    uid: str
    """Of its import."""
    runs: tuple[Run, ...]
    """Its versions' numbers, as rising pairs of a first and a last. The import's comes first."""

    @property
    def first(self) -> int:
        return self.runs[0][0]

    def has(self, number: int) -> bool:
        return any(first <= number <= last for first, last in self.runs)

    def with_version(self, number: int) -> "Line":
        return self.with_runs([(number, number)])

    def with_runs(self, runs: Iterable[Run]) -> "Line":
        joined: list[Run] = []
        for first, last in sorted([*self.runs, *runs]):
            if joined and first <= joined[-1][1] + 1:
                joined[-1] = joined[-1][0], max(last, joined[-1][1])
            else:
                joined.append((first, last))
        return Line(self.uid, tuple(joined))

    def __str__(self) -> str:
        return ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in self.runs)
