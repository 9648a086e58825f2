"""Finds tensors by the start or the end of their names. A model may have thousands of tables."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import cached_property

from shardbag.checkpoints.tensors import Tensor


class NameIndex:
    """Tensors under dotted names. A search costs only what it finds, and keeps their order."""

    def __init__(self, named: Iterable[tuple[str, Tensor]]) -> None:
        self._named = list(named)

    def starting_with(self, *prefixes: str) -> list[Tensor]:
        return self._at(place for prefix in prefixes for place in _places(self._forward, prefix))

    def ending_with(self, parts: str) -> list[Tensor]:
        """Only whole parts match: "b.c" ends "a.b.c" and "b.c", but not "ab.c"."""
        return self._at(_places(self._backward, f".{parts}"[::-1]))

    def named(self, name: str) -> list[Tensor]:
        """Those of exactly this name, or else those whose names end with it."""
        return self.exactly(name) or self.ending_with(name)

    def exactly(self, name: str) -> list[Tensor]:
        return self._exact.get(name, [])

    @cached_property
    def _exact(self) -> dict[str, list[Tensor]]:
        found: dict[str, list[Tensor]] = {}
        for name, tensor in self._named:
            found.setdefault(name, []).append(tensor)
        return found

    @cached_property
    def _forward(self) -> list[tuple[str, int]]:
        return sorted((name, place) for place, (name, _) in enumerate(self._named))

    @cached_property
    def _backward(self) -> list[tuple[str, int]]:
        return sorted((f".{name}"[::-1], place) for place, (name, _) in enumerate(self._named))

    def _at(self, places: Iterable[int]) -> list[Tensor]:
        return [self._named[place][1] for place in sorted(set(places))]


def _places(in_order: list[tuple[str, int]], prefix: str) -> Iterator[int]:
    at = bisect_left(in_order, (prefix,))
    while at < len(in_order) and in_order[at][0].startswith(prefix):
        yield in_order[at][1]
        at += 1
