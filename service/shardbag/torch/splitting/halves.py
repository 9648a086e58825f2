"""`split`: an attached model as a lookup half, and a dense half that torch can export."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from shardbag.base.errors import InvalidModel, InvalidRequest
from shardbag.torch.example import as_arguments, copy_of, keeping_random_state, trial_run
from shardbag.torch.remote.plain import RemoteEmbeddingBag
from shardbag.torch.remote.service import one_version
from shardbag.torch.splitting.flat_model import ExampleRun, FlatModel
from shardbag.torch.splitting.graphs import TracedModel
from shardbag.torch.splitting.inputs import DenseInput, input_names, served_names
from shardbag.torch.splitting.lookup_half import LookupHalf
from shardbag.torch.splitting.refusals import (
    check_dense,
    check_same_result,
    naming_the_module,
)
from shardbag.torch.splitting.sizes import InputSizes


def split(model: nn.Module, example: Any) -> "Halves":
    """Split an attached model, so that `dense(*lookup(*arguments))` is `model(*arguments)`.

    `example` is a tuple of arguments with at least 2 samples. The model is run on it several
    times, and is left as it was. No other thread may use the model meanwhile.
    """
    if not isinstance(model, nn.Module):
        raise InvalidModel(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    tensors = [*model.parameters(), *model.buffers()]
    with naming_the_module(model), trial_run(model), one_version():
        arguments = _as_positional(inspect.signature(model.forward), as_arguments(example), {})
        with keeping_random_state(tensors):
            halves = Halves(model, ExampleRun(model, arguments))
        # A run that nothing watches, since torch takes other paths when something does.
        with keeping_random_state(tensors):
            expected = model(*copy_of(arguments))
        check_same_result(model, halves.dense(*halves.lookup(*arguments)), expected)
    return halves


class Halves:
    """What `split` gives. `dense` shares the model's parameters, and needs only torch."""

    dense: nn.Module
    inputs: tuple[DenseInput, ...]
    """Describes what `lookup` gives and `dense` takes, in order."""
    dynamic_shapes: tuple[dict[int, Any], ...]
    """For `torch.export.export` and `torch.onnx.export`."""
    conditions: tuple[str, ...]
    """What must hold of the inputs' sizes, beside their shapes. `lookup` checks it."""

    def __init__(self, model: nn.Module, run: ExampleRun) -> None:
        self._signature, self._run = inspect.signature(model.forward), run
        flat, names = FlatModel(model, run), input_names(run)
        traced = TracedModel(flat, run)
        is_jagged = [each.part in ("values", "weights") for each in run.layout.tensors] + [
            part.output is not None and part.kind != "sequence_lengths"
            for _, part, _ in run.results
        ]
        sizes = InputSizes(
            [node.meta["val"] for node in traced.inputs],
            names,
            is_jagged,
            traced.size_uses.fixed_at,
        )
        sizes.check_batch_is_free()
        traced.size_uses.check(sizes)

        part = traced.subgraph(traced.outputs)
        check_dense(traced, part)
        self._lookup = LookupHalf(run, traced, sizes, part.inputs)
        for place in [*self._lookup.arguments, *range(len(run.arguments), len(names))]:
            if is_jagged[place] and isinstance(count := sizes.shapes[place][0], int):
                raise InvalidModel(
                    f"{names[place]} would always have {count} ids. Give an example with at least "
                    "2 there, and see that the model does not make a Python int of their number"
                )

        def output(copy: Callable[[Any], Any]) -> Any:
            return _shaped_like(run.output, map(copy, traced.outputs))

        own_names = [names[place] for place in part.inputs]
        self.dense = traced.as_module(part, own_names, output, self._lookup.factors).eval()
        self.dynamic_shapes = tuple(map(sizes.dynamic_axes, part.inputs))
        self.conditions = tuple(map(sizes.say, sizes.conditions))
        self.inputs = tuple(self._describe(traced, sizes, names[n], n) for n in part.inputs)

    def lookup(self, *arguments: Any, **options: Any) -> tuple[Tensor, ...]:
        """The inputs of `dense` for these arguments of the model. All rows are of one version."""
        return self.lookup_with_version(*arguments, **options)[0]

    def lookup_with_version(
        self, *arguments: Any, **options: Any
    ) -> tuple[tuple[Tensor, ...], int]:
        """As `lookup`, and the number of the version that gave the rows."""
        arguments = _as_positional(self._signature, arguments, options)
        module = next(call.module for call in self._run.calls if call.module.tables)
        with one_version():
            inputs = self._lookup(arguments)
            version = module.bound.service.version_in_use()
        assert version is not None, "a lookup has been answered"
        return inputs, version

    def _describe(
        self, traced: TracedModel, sizes: InputSizes, name: str, place: int
    ) -> DenseInput:
        run, layout = self._run, self._run.layout
        dtype = str(sizes.dtypes[place]).removeprefix("torch.")
        plain = DenseInput(
            name, dtype, tuple(map(sizes.say, sizes.dense_shape(place))), "argument", ()
        )
        if place < len(run.arguments):
            return replace(plain, arguments=(layout.name_of(*layout.tensors[place]),))

        call, part, _ = run.results[place - len(run.arguments)]
        number = next(n for n, each in enumerate(run.calls) if each is call)
        inputs = run.call_inputs[number]
        behind = [traced.argument_behind(traced.ids[n]) for n in inputs.places if n is not None]
        given = [layout.tensors[n] for n in behind if n is not None and n < len(run.arguments)]
        is_computed = len(given) < len(behind)
        bag = call.module if isinstance(call.module, RemoteEmbeddingBag) else None
        paths = given if inputs.argument is None else [(inputs.argument,)]
        return replace(
            plain,
            kind=part.kind,
            arguments=() if is_computed else tuple(layout.name_of(*each) for each in paths),
            module=call.module.path,
            call=call.number,
            stage=self._lookup.stage_of[number],
            ids_are_computed=is_computed,
            padding_idx=None if bag is None else bag.padding_idx,
            **served_names(call, part),
        )


def _as_positional(
    signature: inspect.Signature, arguments: tuple[Any, ...], options: dict[str, Any]
) -> tuple[Any, ...]:
    """One form for equal calls: by position, and without the defaults at the end."""
    bound = signature.bind(*arguments, **options)
    bound.apply_defaults()
    for name, value in bound.kwargs.items():
        if name not in signature.parameters or value is not signature.parameters[name].default:
            raise InvalidRequest(f"the halves take no keyword-only argument, such as {name}")
    given, parameters = list(bound.args), list(signature.parameters.values())
    while 0 < len(given) <= len(parameters) and given[-1] is parameters[len(given) - 1].default:
        given.pop()
    return tuple(given)


def _shaped_like(example: Any, leaves: Any) -> Any:
    """In plain dicts, lists and tuples, which a program can return with no class of the model's."""
    if isinstance(example, dict):
        return {key: _shaped_like(part, leaves) for key, part in example.items()}
    if isinstance(example, list | tuple):
        parts = [_shaped_like(part, leaves) for part in example]
        return parts if isinstance(example, list) else tuple(parts)
    return next(leaves)
