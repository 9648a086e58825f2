"""Reads a pickle as plain data. Nothing that it names is imported, and nothing is called."""

import pickle
import re
from collections import OrderedDict
from collections.abc import Callable
from typing import IO, Any, ClassVar

# Functions and lower-case classes with which everyday values are pickled.
_EVERYDAY = re.compile(
    r"(torch|torchrec|numpy|collections|datetime|copy_?reg|_codecs|functools|pathlib)\..*"
    r"|(builtins|__builtin__)\.(set|frozenset|bytes|bytearray|complex|slice|x?range|object)"
)


class NeedsTrust(Exception):
    """Only the pickle's own code can say what it holds. The message names that code."""


class StandIn:
    """Stands for any object, and only records how the pickle would have built it.

    Each class or function that a pickle names becomes a subclass, with that name as `origin`.
    """

    origin: ClassVar[str]
    args: tuple[Any, ...]
    state: Any
    items: dict[Any, Any]

    def __new__(cls, *args: Any, **_keywords: Any) -> Any:
        # The only way in which older pickle protocols can name a nested class.
        if cls.origin in ("builtins.getattr", "__builtin__.getattr"):
            return _stand_in(f"{getattr(args[0], 'origin', 'object')}.{args[1]}")
        is_class = cls.origin.rpartition(".")[2].lstrip("_")[:1].isupper()
        if not is_class and not _EVERYDAY.fullmatch(cls.origin):
            raise NeedsTrust(f"a call of {cls.origin}")
        self = super().__new__(cls)
        self.args, self.state, self.items = args, None, {}
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, value: Any) -> None:
        self.items[len(self.items)] = value

    add = append


def unpickle(file: IO[bytes], persistent_load: Callable[[Any], Any] | None = None) -> Any:
    """The next pickle in the file. A damaged one can raise nearly anything."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> type:
            origin = f"{module}.{name}"
            return OrderedDict if origin == "collections.OrderedDict" else _stand_in(origin)

        def persistent_load(self, key: Any) -> Any:
            return persistent_load(key) if persistent_load else None

    return Unpickler(file, encoding="utf-8").load()


def kind(value: Any) -> str:
    """The last part of a stand-in's name, since torch moves its classes between modules."""
    origin = getattr(value, "origin", "")
    return origin.rpartition(".")[2] if isinstance(origin, str) else ""


def attributes(value: Any) -> dict[str, Any]:
    """An object's attributes, given it or its state. Those in slots are pickled apart."""
    state = value.state if isinstance(value, StandIn) else value
    parts = state if isinstance(state, tuple) else (state,)
    return {key: item for part in parts if isinstance(part, dict) for key, item in part.items()}


def sizes(value: Any) -> tuple[int, ...]:
    """A shape, strides or offsets, from a sequence or a torch.Size."""
    numbers = tuple(value.args[0] if isinstance(value, StandIn) else value)
    if not all(isinstance(number, int) and number >= 0 for number in numbers):
        raise ValueError(f"{numbers} are not sizes")
    return numbers


def _stand_in(origin: str) -> type[StandIn]:
    return type("StandIn", (StandIn,), {"origin": origin})
