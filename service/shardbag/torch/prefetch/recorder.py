"""Records one real forward pass as steps. Python's own branches and loops leave no trace in it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partialmethod
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, resolve_name
from torch.utils._python_dispatch import TorchDispatchMode

from shardbag.torch.operators import draws_random_numbers, written_tensors
from shardbag.torch.prefetch.plan import (
    ARGUMENTS,
    LOOKUP,
    MODEL,
    ROWS,
    Step,
    StepResult,
    map_nested,
)
from shardbag.torch.remote.keyed import is_kjt
from shardbag.torch.remote.module import Remote

# These cut a KeyedJaggedTensor at bounds that it keeps in Python lists, where torch cannot see.
_KJT_METHODS = ("__getitem__", "to_dict", "split", "permute", "stride")
_GIVE_SIZES = ("torch.Tensor.size", "torch.Tensor.shape.__get__")
_TAKE_SIZES = ("view", "reshape", "expand", "repeat", "arange", "zeros", "ones", "full", "empty")


class Recorder(TorchFunctionMode):
    """Knows each tensor and size that it has seen by the step that gave it."""

    def __init__(self, model: nn.Module, arguments: tuple[Any, ...]) -> None:
        super().__init__()
        self.steps = [Step(None, (), {}, frozenset())] * 2
        # The objects are kept too, so that Python gives their ids to no others.
        self._known: dict[int, tuple[int, Any]] = {}
        self._writers: dict[int, set[int]] = defaultdict(set)
        self._lengths: dict[int, int] = {}
        self._is_paused = False
        self._after_rows: set[int] = set()
        self._register(arguments, ARGUMENTS, is_borrowed=True)
        self._argument_with = {
            (axis, size): value
            for _, value in reversed(self._known.values())
            if isinstance(value, Tensor) and not value.is_nested
            for axis, size in enumerate(value.shape)
        }
        for path, module in model.named_modules():
            owner = self._add("torch.nn.Module.get_submodule", (StepResult(MODEL), path))
            for name, value in (module._parameters | module._buffers | vars(module)).items():
                if isinstance(value, Tensor):
                    step = self._add(
                        "builtins.getattr", (StepResult(owner), name), is_borrowed=True
                    )
                    self._known[id(value)] = step, value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_paused:
            return func(*args, **(kwargs or {}))
        name = resolve_name(func)
        if name is not None and not name.startswith("torch."):
            name = f"torch.ops.{name}"
        return self.record(name, func, args, kwargs or {})

    def record(
        self, name: str | None, function: Any, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        """Call the function, and add the call as a step."""
        if self._is_paused:
            return function(*arguments, **options)
        with self._paused():
            with _Effects() as effects:
                result = function(*arguments, **options)
            name = None if effects.is_random else name
            # `ids.long()` gives `ids` itself if it can, so doing that twice is one step.
            known = self._known.get(id(result)) if len(arguments) == 1 and not options else None
            if known and not effects.written and self.steps[known[0]].function == name:
                return result
            step = self._add(name, arguments, options, writes=bool(effects.written))
            for tensor in effects.written:
                self._writers[id(_root(tensor))].add(step)
            if name == "torch.Tensor.__len__":
                self._lengths[result] = step
            if name in _GIVE_SIZES and step in self._after_rows:
                return self._sizes_from_arguments(arguments[0], result, *arguments[1:], **options)
            return self._register(result, step)

    def _sizes_from_arguments(self, tensor: Tensor, sizes: Any, dim: int | None = None) -> Any:
        """A size of some rows is taken to be an argument's equal size, so that it needs no rows.

        Otherwise the ids of a position embedding would wait for the rows of its sequence.
        """

        def size_of(axis: int) -> _Size:
            size = tensor.shape[axis]
            source = self._argument_with.get((axis, size), tensor)
            return _Size(size, self, self._add("torch.Tensor.size", (source, axis)))

        if tensor.is_nested:
            return sizes
        if dim is not None:
            return size_of(dim % tensor.dim())
        return torch.Size(map(size_of, range(tensor.dim())))

    def start_lookup(self, module: Remote, inputs: tuple[Any, ...]) -> Callable[[], Any]:
        with self._paused():
            result = module.start_alone(inputs)()
            lookup = self._add(LOOKUP, (module, *inputs))
            self._register(result, self._add(ROWS, (StepResult(lookup),)))
        return lambda: result

    def close(self) -> None:
        """The model may have kept a size, which must neither record more nor keep tensors alive."""
        self._is_paused, self.steps, self._known, self._argument_with = True, [], {}, {}

    @contextmanager
    def _paused(self) -> Iterator[None]:
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def _add(
        self,
        name: str | None,
        arguments: tuple[Any, ...],
        options: dict[str, Any] | None = None,
        **flags: bool,
    ) -> int:
        needs: set[int] = set()
        takes_sizes = (name or "").endswith(_TAKE_SIZES)

        def refer(value: Any) -> Any:
            # len() gives a plain int, so a size that equals a length is taken to be that length.
            is_length = takes_sizes and type(value) is int
            step = self._lengths.get(value) if is_length else self._step_of(value)
            if step is None:
                return value
            needs.add(step)
            if isinstance(value, Tensor):
                needs.update(self._writers[id(_root(value))])
            return StepResult(step)

        referred = map_nested(refer, (arguments, options or {}))
        self.steps.append(Step(name, referred[0], referred[1], frozenset(needs), **flags))
        if name == ROWS or not needs.isdisjoint(self._after_rows):
            self._after_rows.add(len(self.steps) - 1)
        return len(self.steps) - 1

    def _step_of(self, value: Any) -> int | None:
        if isinstance(value, StepResult | _Size):
            return value.step
        if id(value) in self._known:
            return self._known[id(value)][0]
        if isinstance(value, Tensor):  # A constant from outside the model.
            self._known[id(value)] = len(self.steps), value
            self.steps.append(Step("torch.detach", (value,), {}, frozenset(), is_borrowed=True))
            return len(self.steps) - 1
        if is_kjt(value):  # One that the model has built.
            parts = value._values, value._weights, value._lengths, value._offsets
            variable = {
                "stride_per_key_per_rank": value._stride_per_key_per_rank,
                "inverse_indices": value._inverse_indices,
            }
            return self._add("torchrec.KeyedJaggedTensor", (list(value.keys()), *parts), variable)
        return None

    def _register(self, value: Any, step: int, is_borrowed: bool = False) -> Any:
        """Note that this step gave the value, and add a step for each tensor inside it."""
        if type(value) is int:
            return _Size(value, self, step)
        if isinstance(value, torch.Size):
            places = [
                self._add("operator.getitem", (StepResult(step), n)) for n in range(len(value))
            ]
            return torch.Size(map(_Size, value, [self] * len(value), places))
        if isinstance(value, Tensor) or is_kjt(value):
            self._known[id(value)] = step, value
        if is_kjt(value):
            self._record_methods(value)
        for function, key, part in _parts(value):
            if isinstance(part, Tensor) or any(_parts(part)):
                inner = self._add(function, (StepResult(step), key), is_borrowed=is_borrowed)
                self._register(part, inner, is_borrowed)
        return value

    def _record_methods(self, kjt: Any) -> None:
        from torchrec import KeyedJaggedTensor

        def call(kjt: Any, name: str, *arguments: Any, **options: Any) -> Any:
            method, full_name = getattr(KeyedJaggedTensor, name), "torchrec.KeyedJaggedTensor."
            return self.record(full_name + name, method, (kjt, *arguments), options)

        if type(kjt) is KeyedJaggedTensor:
            methods = {name: partialmethod(call, name) for name in _KJT_METHODS}
            kjt.__class__ = type("KeyedJaggedTensor", (KeyedJaggedTensor,), methods)


def _parts(value: Any) -> list[tuple[str, Any, Any]]:
    """For each part of a container, the function and the key that get it, and the part."""
    if isinstance(value, Mapping):
        return [("operator.getitem", key, part) for key, part in value.items()]
    if isinstance(value, tuple | list):
        return [("operator.getitem", place, part) for place, part in enumerate(value)]
    if isinstance(value, Tensor) or callable(value):
        return []
    # Of any other object, such as a dataclass, only what cannot lead back to it.
    return [
        ("builtins.getattr", name, part)
        for name, part in getattr(value, "__dict__", {}).items()
        if isinstance(part, Tensor) or is_kjt(part) or _is_dict_of_tensors(part)
    ]


def _is_dict_of_tensors(value: Any) -> bool:
    return isinstance(value, Mapping) and any(isinstance(each, Tensor) for each in value.values())


def _root(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


class _Size(int):
    """An int that a step gave, such as a batch size. Arithmetic on it is recorded too."""

    step: int
    _recorder: Recorder

    def __new__(cls, value: int, recorder: Recorder, step: int) -> "_Size":
        size = super().__new__(cls, value)
        size._recorder, size.step = recorder, step
        return size

    def __reduce__(self) -> tuple[Any, ...]:
        """The model may have kept it, and its copies must not take the recorder along."""
        return int, (int(self),)

    def _apply(self, name: str, other: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        return self._recorder.record(f"builtins.int.{name}", getattr(int, name), (self, other), {})


for _name in ("add", "sub", "mul", "floordiv", "mod"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(_Size, _method, partialmethod(_Size._apply, _method))


class _Effects(TorchDispatchMode):
    """Notes whether a call draws random numbers, and which tensors it changes in place."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.is_random = False
        self.written: list[Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.is_random |= draws_random_numbers(func, args, kwargs)
        self.written += written_tensors(func, args, kwargs)
        return func(*args, **kwargs)
