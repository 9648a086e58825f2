"""Reads a pickle as plain data. Nothing that it names is imported, and nothing is called."""

import io
import pickle
import re
from collections import OrderedDict
from collections.abc import Callable, Iterable
from functools import cache
from types import SimpleNamespace
from typing import IO, Any, ClassVar

# Functions and lower-case classes with which everyday values are pickled.
_EVERYDAY = re.compile(
    r"(torch|torchrec|numpy|collections|datetime|copy_?reg|_codecs|functools|pathlib)\..*"
    r"|(builtins|__builtin__)\.(set|frozenset|bytes|bytearray|complex|slice|x?range|object)"
)
_MAX_DIMENSIONS = 64
_MAX_NAME = 1000
# Python hashes a tuple by recursion in C, and so crashes on one that is deep enough.
_MAX_KEY_DEPTH = 50
# A pickle can use one value many times. It may copy or hash this many items for each of its bytes.
_ITEMS_PER_BYTE = 16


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
            return _stand_in(f"{getattr(args[0], 'origin', 'object')}.{text(args[1])}")
        is_class = cls.origin.rpartition(".")[2].lstrip("_")[:1].isupper()
        if not is_class and not _EVERYDAY.fullmatch(cls.origin):
            raise NeedsTrust(f"a call of {cls.origin}")
        self = super().__new__(cls)
        self.args, self.state, self.items = args, None, {}
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, value: Any) -> None:
        self.items[len(self.items)] = value

    add = append


class _Unpickler(pickle._Unpickler):
    """Works in proportion to the pickle's size.

    The unpickler in C cannot: it allocates whatever a length or a memo's index claims.
    """

    stack: list[Any]
    read: Callable[[int], bytes]

    def __init__(self, file: IO[bytes], persistent_load: Callable[[Any], Any] | None) -> None:
        start = file.tell()
        size = file.seek(0, io.SEEK_END) - file.seek(start)
        bounded = SimpleNamespace(read=lambda n: file.read(min(n, size)), readline=file.readline)
        super().__init__(bounded, encoding="utf-8")
        self._file, self._start, self._spent = file, start, 0
        self._storage, self._class = persistent_load, cache(_stand_in)

    def find_class(self, module: str, name: str) -> Any:
        origin = f"{module}.{name}"
        return self._ordered_dict if origin == "collections.OrderedDict" else self._class(origin)

    def persistent_load(self, key: Any) -> Any:
        return self._storage(key) if self._storage else None

    def _ordered_dict(self, pairs: Any = ()) -> dict[Any, Any]:
        self._check_keys(key for key, _ in pairs)
        return OrderedDict(pairs)

    def _spend(self, items: int) -> None:
        self._spent += items
        if self._spent > 2**16 and self._spent > _ITEMS_PER_BYTE * (
            self._file.tell() - self._start
        ):
            raise ValueError("it repeats its values far more often than a checkpoint does")

    def _check_keys(self, keys: Iterable[Any]) -> None:
        level = list(keys)
        self._spend(len(level))
        for _ in range(_MAX_KEY_DEPTH):
            if not (nested := [key for key in level if isinstance(key, tuple | frozenset)]):
                return
            self._spend(sum(map(len, nested)))
            level = [item for key in nested for item in key]
        raise ValueError("one of its keys is nested too deeply")

    def _build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(target, StandIn):
            target.state = state
        elif not isinstance(target, OrderedDict):  # A state dict's attributes are not needed.
            raise ValueError(f"it sets the state of a {type(target).__name__}")

    def _bytearray(self) -> None:
        self.stack.append(self.read(int.from_bytes(self.read(8), "little")))


def _guarded(opcode: bytes, check: Callable[[_Unpickler], None]) -> Callable[[Any], None]:
    load = pickle._Unpickler.dispatch[opcode[0]]

    def checked(unpickler: Any) -> None:
        check(unpickler)
        load(unpickler)

    return checked


def _refuse_opcode(_unpickler: Any) -> None:
    raise ValueError("it has a byte that is no pickle instruction")


# After a mark, the stack holds only what was pushed since.
_CHECKS: dict[tuple[bytes, ...], Callable[[_Unpickler], None]] = {
    (pickle.SETITEM,): lambda self: self._check_keys(self.stack[-2:-1]),
    (pickle.SETITEMS, pickle.DICT): lambda self: self._check_keys(self.stack[::2]),
    (pickle.ADDITEMS, pickle.FROZENSET): lambda self: self._check_keys(self.stack),
    (pickle.REDUCE, pickle.NEWOBJ): lambda self: self._spend(len(self.stack[-1])),
    (pickle.NEWOBJ_EX,): lambda self: self._spend(sum(map(len, self.stack[-2:]))),
}
_Unpickler.dispatch = {
    **dict.fromkeys(range(256), _refuse_opcode),
    **pickle._Unpickler.dispatch,
    **{code[0]: _guarded(code, check) for codes, check in _CHECKS.items() for code in codes},
    pickle.BUILD[0]: _Unpickler._build,
    pickle.BYTEARRAY8[0]: _Unpickler._bytearray,
}


def unpickle(file: IO[bytes], persistent_load: Callable[[Any], Any] | None = None) -> Any:
    """The next pickle in the file. A damaged one can raise nearly anything."""
    return _Unpickler(file, persistent_load).load()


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
    numbers = value.args[0] if isinstance(value, StandIn) else value
    if len(numbers) > _MAX_DIMENSIONS:
        raise ValueError(f"it has a tensor of {len(numbers)} dimensions")
    if not all(type(number) is int and 0 <= number < 2**63 for number in numbers):
        raise ValueError("it has a size or an offset that is not a whole number from 0 to 2**63")
    return tuple(numbers)


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"it has a {type(value).__name__} in place of a name")
    return value


def _stand_in(origin: str) -> type[StandIn]:
    if len(origin) > _MAX_NAME:
        raise ValueError(f"it names a class of {len(origin):,} characters")
    return type("StandIn", (StandIn,), {"origin": origin})
