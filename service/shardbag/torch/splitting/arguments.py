"""A model's arguments as a flat list of tensors, and back."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from shardbag.base.errors import InvalidModel, InvalidRequest
from shardbag.torch.remote.keyed import is_kjt, require_keys

Path = tuple[Any, ...]
"""The indices and keys that lead to a value inside tuples, lists and dicts."""

CONSTANTS = (bool, int, float, str, type(None))


def leaves_of(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, dict | list | tuple):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves_of(part, (*path, key))
    else:
        yield path, value


class ArgumentTensor(NamedTuple):
    """A tensor among the arguments, or the values, lengths or weights of one key of a KJT."""

    path: Path
    key: str = ""
    part: str = ""


class ArgumentLayout:
    """The form of the example's arguments, and what the model has read of them.

    The halves are right only for arguments that agree with the example in all that was read.
    """

    def __init__(self, example: tuple[Any, ...], names: Sequence[str]) -> None:
        self._example, self._names = example, names
        self.leaves = dict(leaves_of(example))
        self.tensors = [each for path in self.leaves for each in self._tensors_at(path)]
        self.read_in_order: set[Path] = set()
        """The dicts that the model went through, and the KJTs that it read as a whole."""
        self.keys_read: set[tuple[Path, str]] = set()

    def _tensors_at(self, path: Path) -> list[ArgumentTensor]:
        leaf = self.leaves[path]
        if is_kjt(leaf):
            parts = ["values", "lengths", *(["weights"] * (leaf.weights_or_none() is not None))]
            return [ArgumentTensor(path, key, part) for key in leaf.keys() for part in parts]  # noqa: SIM118
        if isinstance(leaf, Tensor) and not leaf.is_nested:
            return [ArgumentTensor(path)]
        if not isinstance(leaf, CONSTANTS):
            kind = "nested tensor" if isinstance(leaf, Tensor) else type(leaf).__name__
            raise InvalidModel(
                f"the argument {self.name_of(path)} is a {kind}. Arguments must be plain tensors, "
                "KeyedJaggedTensors, constants, or dicts and lists of them; wrap the model in a "
                "module that takes those"
            )
        return []

    def name_of(self, path: Path, key: str = "", part: str = "") -> str:
        """As Python would write it, such as `features['history'].lengths()`."""
        steps = "".join(f"[{each!r}]" for each in path[1:])
        name = self._names[path[0]] if path[0] < len(self._names) else f"arguments[{path[0]}]"
        return name + steps + (f"[{key!r}].{part}()" if part else "")

    def was_read(self, tensor: ArgumentTensor) -> bool:
        is_whole = not tensor.part or tensor.path in self.read_in_order
        return is_whole or (tensor.path, tensor.key) in self.keys_read

    def rebuild(self, tensors: Sequence[Tensor]) -> tuple[tuple[Any, ...], list[Any]]:
        """The arguments with these tensors, in containers that note how they are read.

        The KJTs among them are also given as a list.
        """
        kjts = []
        given: dict[Path, dict[str, dict[str, Tensor]]] = {}
        for (path, key, part), tensor in zip(self.tensors, tensors, strict=True):
            given.setdefault(path, {}).setdefault(key, {})[part] = tensor

        def build(value: Any, path: Path) -> Any:
            if isinstance(value, dict):
                items = {key: build(part, (*path, key)) for key, part in value.items()}
                return _WatchedDict(items, lambda: self.read_in_order.add(path))
            if isinstance(value, list | tuple):
                parts = [build(part, (*path, place)) for place, part in enumerate(value)]
                return getattr(value, "_make", type(value))(parts)
            if is_kjt(value) and path in given:
                from shardbag.torch.splitting.watched_kjt import WatchedKjt

                kjts.append(WatchedKjt(given[path], self, path))
                return kjts[-1]
            return given[path][""][""] if path in given else value

        return tuple(build(self._example, ())), kjts

    def check(self, arguments: tuple[Any, ...]) -> dict[Path, Any]:
        """Refuse arguments of another form than the example's, and give their leaves."""
        leaves = dict(leaves_of(arguments))
        if odd := leaves.keys() ^ self.leaves.keys():
            path = min(odd, key=str)
            owner = "this call" if path in leaves else "the example"
            raise InvalidRequest(f"only {owner} has the argument {self.name_of(path)}")
        for path, example in self.leaves.items():
            if not _is_like(leaves[path], example):
                was = (
                    repr(example)
                    if isinstance(example, CONSTANTS)
                    else f"a {type(example).__name__}"
                )
                raise InvalidRequest(
                    f"{self.name_of(path)} must be {was}, as in the example, "
                    f"not {leaves[path]!r:.80}"
                )
        for path in self.read_in_order:
            self._check_order(path, _at(arguments, path), _at(self._example, path))
        return leaves

    def _check_order(self, path: Path, given: Any, example: Any) -> None:
        if list(given.keys()) != list(example.keys()):
            raise InvalidRequest(
                f"the model reads all of {self.name_of(path)} in order, so its keys must be "
                f"{list(example.keys())!s:.500}, as in the example"
            )
        if is_kjt(given) and given.variable_stride_per_key():
            raise InvalidRequest(
                f"the model reads {self.name_of(path)} as a whole, so it cannot be a variable batch"
            )

    def tensor_in(self, leaves: dict[Path, Any], wanted: ArgumentTensor) -> Tensor:
        leaf: Any = leaves[wanted.path]
        if wanted.part:
            name, example = self.name_of(wanted.path), self.leaves[wanted.path]
            require_keys(leaf.keys(), [wanted.key], name)
            if (leaf.weights_or_none() is None) != (example.weights_or_none() is None):
                raise InvalidRequest(f"{name} must have weights if, and only if, the example has")
            leaf = getattr(leaf[wanted.key], wanted.part)()
        tensor: Tensor = leaf
        return tensor


def _is_like(given: Any, example: Any) -> bool:
    if isinstance(example, Tensor):
        return isinstance(given, Tensor) and not given.is_nested
    return is_kjt(given) if is_kjt(example) else type(given) is type(example) and given == example


def _at(value: Any, path: Path) -> Any:
    for key in path:
        value = value[key]
    return value


class _WatchedDict(dict[Any, Any]):
    """Calls `on_order` when it is read in a way that depends on the order of its keys."""

    def __init__(self, items: dict[Any, Any], on_order: Callable[[], None]) -> None:
        super().__init__(items)
        self._on_order = on_order

    def __iter__(self) -> Iterator[Any]:
        self._on_order()
        return super().__iter__()

    def __getattribute__(self, name: str) -> Any:
        if name in ("keys", "values", "items", "popitem", "copy"):
            self._on_order()
        return super().__getattribute__(name)
