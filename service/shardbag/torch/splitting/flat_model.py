"""An attached model as a module that a tracer can follow: tensors in, tensors out, no lookups."""

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from shardbag.base.errors import InvalidModel
from shardbag.torch.example import copy_of
from shardbag.torch.remote.module import Remote, intercepting
from shardbag.torch.splitting.arguments import CONSTANTS, ArgumentLayout, leaves_of
from shardbag.torch.splitting.calls import CallInputs, ModuleCall, flatten_inputs, origin_of
from shardbag.torch.splitting.fbgemm_ops import RegroupingRecorder, WithoutFbgemm


class ExampleRun:
    """What the attached model did with the example, with real lookups."""

    def __init__(self, model: nn.Module, example: tuple[Any, ...]) -> None:
        parameters = inspect.signature(model.forward).parameters.values()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        self.layout = ArgumentLayout(copy_of(example), names)
        self.calls: list[ModuleCall] = []
        self._counts = Counter[Remote]()
        with RegroupingRecorder() as regrouping, intercepting(self._start):
            self.output = model(*copy_of(example))
        self.columns = regrouping.columns
        self.call_inputs: list[CallInputs] = []
        """For each call. It is filled when the model is traced."""
        self._check()
        self.arguments = [
            self.layout.tensor_in(self.layout.leaves, each) for each in self.layout.tensors
        ]
        self.results = [
            (call, part, tensor)
            for call in self.calls
            for part, tensor in call.tensors_of(call.result).items()
        ]

    def _start(self, module: Remote, inputs: tuple[Any, ...]) -> Callable[[], Any]:
        result = module.start_alone(inputs)()
        self._counts[module] += 1
        self.calls.append(ModuleCall(module, self._counts[module], copy_of((result,))[0]))
        return lambda: result

    def _check(self) -> None:
        if not any(call.module.tables for call in self.calls):
            raise InvalidModel("it asked the service for no rows; attach it first")
        for _, leaf in leaves_of(self.output):
            if not isinstance(leaf, (Tensor, *CONSTANTS)):
                raise InvalidModel(
                    f"it returns a {type(leaf).__name__}, which an exported program cannot; wrap "
                    "it in a module that returns tensors, or dicts and lists of them"
                )

    def flat_inputs(self) -> tuple[Tensor, ...]:
        """The tensors of the arguments, and then those of the calls' results."""
        tensors = [*self.arguments, *(tensor for _, _, tensor in self.results)]
        return tuple(each.clone(memory_format=torch.contiguous_format) for each in tensors)


class FlatModel(nn.Module):
    """Takes `ExampleRun.flat_inputs`. Gives the model's outputs, and the ids of its calls."""

    def __init__(self, model: nn.Module, run: ExampleRun) -> None:
        super().__init__()
        self.model, self._run = model, run

    def forward(self, *given: Tensor) -> tuple[list[Any], list[Tensor]]:
        run, count = self._run, len(self._run.arguments)
        # The model may change them in place.
        tensors = [each.clone() for each in given]
        calls, results = iter(run.calls), iter(tensors[count:])
        ids: list[Tensor] = []
        call_inputs = []

        def add(tensor: Tensor) -> int:
            ids.append(tensor.clone())
            return len(ids) - 1

        def start(module: Remote, inputs: tuple[Any, ...]) -> Callable[[], Any]:
            if (call := next(calls, None)) is None or call.module is not module:
                raise InvalidModel(f"it calls {module.path!r} in one run, and not so in another")
            call_inputs.append(flatten_inputs(module, inputs, add))
            result = call.result_from(results)
            _tie_sizes(module, inputs, result)
            return lambda: result

        arguments, kjts = run.layout.rebuild(tensors[:count])
        for kjt in kjts:
            _tie_bag_counts(origin_of(kjt))
        with WithoutFbgemm(run.columns), intercepting(start):
            output = self.model(*arguments)
        for kjt in kjts:
            origin_of(kjt).is_intact(kjt)
        if not run.call_inputs:
            run.call_inputs = call_inputs
        return [leaf for _, leaf in leaves_of(output)], ids


def _tie_bag_counts(origin: Any) -> None:
    first, *others = [parts["lengths"] for parts in origin.parts.values()]
    if not origin.layout.leaves[origin.path].variable_stride_per_key():
        for lengths in others:
            _tie(lengths.shape, first.shape)
    for parts in origin.parts.values():
        _tie(parts.get("weights", parts["values"]).shape, parts["values"].shape)


def _tie_sizes(module: Remote, inputs: tuple[Any, ...], result: Any) -> None:
    """A result is an input of the graph, so the tracer must be told what gives its sizes."""
    ids = inputs[0]
    if module.is_plain:
        offsets = inputs[1] if len(inputs) > 1 else None
        bags = None if offsets is None else [offsets.shape[0] - module.include_last_offset]
        _tie(result.shape[:-1], bags or ids.shape)
        return
    origin = origin_of(ids)
    if not module.tables or origin is None or not origin.is_intact(ids):
        return
    if isinstance(result, dict):
        own = [key for table in module.tables for key in table.feature_names]
        drops_ids = any(table.drops_ids for table in module.bound.tables)
        for key, jagged in zip(own, result.values(), strict=True):
            _tie(jagged.lengths().shape, origin.parts[key]["lengths"].shape)
            if not drops_ids:
                _tie(jagged.values().shape, origin.parts[key]["values"].shape)
            if jagged.weights_or_none() is not None:
                _tie(jagged.weights().shape, jagged.values().shape)
    elif not origin.layout.leaves[origin.path].variable_stride_per_key():
        _tie(result.values().shape, next(iter(origin.parts.values()))["lengths"].shape)


def _tie(sizes: Sequence[Any], others: Sequence[Any]) -> None:
    """Declares them equal, as far as the shorter goes, unless one depends on a tensor's values."""
    for size, other in zip(sizes, others, strict=False):
        if not has_free_unbacked_symbols(other):
            torch._check(size == other)  # type: ignore[no-untyped-call]
