"""Sees where a model's own code compares a size, or fixes it, while it is traced.

The tracer takes every free size to be at least 2. So it decides `if x.size(0) == 0` with no record,
and its graph is wrong for that size. Only the comparison itself shows such a branch.
"""

import linecache
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from shardbag.base.errors import InvalidModel
from shardbag.torch.splitting.sizes import InputSizes, expression_of

_COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")
_LIBRARIES = {"torch", "torchrec", "fbgemm_gpu", "shardbag", "sympy", "numpy"}


class _Comparison(NamedTuple):
    compare: Callable[[Any, Any], Any]
    sides: tuple[Any, Any]
    place: str


class SizeUses:
    """What the model's code did with free sizes in Python."""

    def __init__(self) -> None:
        self._comparisons: list[_Comparison] = []
        self.fixed_at: list[str] = []
        """The files and lines that made a Python int of one."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        """torch has no hook for this, so its class of symbolic ints is patched meanwhile."""
        with ExitStack() as patches:
            for name in (*_COMPARISONS, "__bool__", "__index__", "__int__"):
                patches.enter_context(patch.object(torch.SymInt, name, self._watched(name)))
            yield

    def _watched(self, name: str) -> Callable[..., Any]:
        method = getattr(torch.SymInt, name)

        def watched(size: torch.SymInt, *other: Any) -> Any:
            caller = sys._getframe(1)
            if caller.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
                self._note(name, size, other, caller.f_code.co_filename, caller.f_lineno)
            return method(size, *other)

        return watched

    def _note(self, name: str, size: Any, other: tuple[Any, ...], file: str, line: int) -> None:
        if name in ("__index__", "__int__"):
            self.fixed_at.append(f"{file}:{line}")
            return
        compare, (bound,) = (
            (operator.ne, [0]) if name == "__bool__" else (getattr(operator, name), other)
        )
        # Where the model only raises, there is no right answer for the graph to miss.
        only_raises = _starts_with("assert", file, line) or _starts_with("raise", file, line + 1)
        if isinstance(bound, int | float | torch.SymInt) and not only_raises:
            self._comparisons.append(_Comparison(compare, (size, bound), f"{file}:{line}"))

    def check(self, sizes: InputSizes) -> None:
        """Refuse a comparison that goes another way for a size of 0 or 1 than it does for 2."""
        for compare, sides, place in self._comparisons:
            both = [side if isinstance(side, float) else expression_of(side) for side in sides]
            symbols = list({each for side in both for each in getattr(side, "free_symbols", ())})
            if not sizes.symbols.keys() >= set(symbols):
                continue
            example = {each: sizes.example[each] for each in symbols}
            for small in _small_sizes(example, sizes.batch):
                # What differs for sizes of 2 as well is one of the tracer's own conditions.
                least = {each: max(size, 2) for each, size in small.items()}
                outcomes = [_outcome(compare, both, each) for each in (example, least, small)]
                if outcomes[0] == outcomes[1] != outcomes[2]:
                    when = " and ".join(f"{sizes.say(s)} is {n}" for s, n in small.items() if n < 2)
                    raise InvalidModel(
                        f"at {place} it branches in Python on whether {when}, and an exported "
                        "program would keep only the example's way; write one path for all sizes"
                    )


def _small_sizes(example: dict[Any, int], batch: Any) -> Iterator[dict[Any, int]]:
    """Each size alone as 1 or 0, and then all of them together. A batch has at least one sample."""
    for size in (1, 0):
        small = {each: 1 if each == batch else size for each in example}
        yield from (example | {each: small[each]} for each in example)
        yield small


def _outcome(compare: Callable[[Any, Any], Any], sides: list[Any], sizes: dict[Any, int]) -> Any:
    try:
        return bool(compare(*[s.xreplace(sizes) if hasattr(s, "xreplace") else s for s in sides]))
    except ZeroDivisionError:
        return None


def _starts_with(word: str, file: str, line: int) -> bool:
    return linecache.getline(file, line).split()[:1] == [word]
