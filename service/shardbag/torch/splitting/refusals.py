"""Finds what would make a dense half differ from its model, and says where it is."""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from shardbag.base.errors import Error, InvalidModel
from shardbag.torch.collection import label
from shardbag.torch.example import keeping_random_state
from shardbag.torch.operators import draws_random_numbers
from shardbag.torch.splitting.arguments import leaves_of
from shardbag.torch.splitting.flat_model import FlatModel
from shardbag.torch.splitting.graphs import Subgraph, TracedModel
from shardbag.torch.splitting.sizes import InputSizes

_VALUE_BRANCH = (
    "it branches or loops in Python on a tensor's values, and an exported program would keep only "
    "the example's way; use torch.where, or move that code out of the model"
)


@contextmanager
def naming_the_module(model: nn.Module) -> Iterator[None]:
    """Turns a failure into a refusal that names the innermost module of the model that ran."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Error) and not isinstance(error, InvalidModel):
            raise
        paths = {id(module): path for path, module in model.named_modules()}
        culprit, line = label("", model), ""
        for frame, number in traceback.walk_tb(error.__traceback__):
            module, home = frame.f_locals.get("self"), frame.f_globals.get("__name__", "")
            if id(module) in paths and not home.startswith(("torch.", "shardbag.")):
                culprit = label(paths[id(module)], frame.f_locals["self"])
                line = f" at {frame.f_code.co_filename}:{number}"
        raise InvalidModel(f"cannot split {culprit}{line}: {_reason(error)}") from error


def _reason(error: Exception) -> str:
    if isinstance(error, InvalidModel):
        return str(error)
    if isinstance(error, GuardOnDataDependentSymNode):
        return _VALUE_BRANCH
    first_line = str(error).strip().partition("\n")[0]
    return f"it cannot be run or traced on the example ({type(error).__name__}: {first_line:.300})"


def check_dense(traced: TracedModel, dense: Subgraph) -> None:
    _check_state(traced, dense)
    for node in dense.nodes:
        if getattr(node.target, "namespace", None) in ("fbgemm", "torchrec"):
            raise InvalidModel(
                f"{_module_of(node)} calls {node.target}, so the dense half would need FBGEMM; "
                "do that work in plain torch"
            )


def check_ids(traced: TracedModel, ids: Subgraph) -> None:
    _check_state(traced, ids)
    for node in ids.nodes:
        if draws_random_numbers(node.target, node.args, dict(node.kwargs)):
            raise InvalidModel(
                f"ids depend on {node.target} in {_module_of(node)}, and the halves would draw "
                "different numbers; call eval(), or pass the ids in"
            )


def _check_state(traced: TracedModel, part: Subgraph) -> None:
    read = {traced.state[node][0] for node in part.nodes if node in traced.state}
    if changed := read & traced.changed_state:
        raise InvalidModel(f"a forward pass changes {min(changed)!r}; call eval() first")


def _module_of(node: fx.Node) -> str:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    path = paths[-1].removeprefix("model").removeprefix(".") if paths else ""
    return repr(path) if path else "its forward"


def check_small_sizes(
    flat: FlatModel, traced: TracedModel, sizes: InputSizes, example: Sequence[Tensor]
) -> None:
    """The tracer takes `if len(ids) == 0` to be false, unsaid, so try such sizes for real."""
    nodes = [*traced.outputs, *traced.ids]
    part = traced.subgraph(nodes)
    names = [f"input{place}" for place in part.inputs]
    graph = traced.as_module(part, names, lambda copy: [copy(node) for node in nodes])
    for symbol, name in sizes.symbols.items():
        for size in (1, 0):
            inputs = sizes.shrunk(example, symbol, size)
            try:
                with keeping_random_state(inputs):
                    expected = flat(*inputs)
                with keeping_random_state(inputs):
                    actual = graph(*[inputs[place] for place in part.inputs])
            except Exception:  # An error is no wrong answer, and the cut inputs may be invalid.
                continue
            if not are_close(actual, expected):
                raise InvalidModel(
                    f"it gives another result than its graph when {name} is {size}, as with a "
                    "Python branch on that size; write one path for all sizes"
                )


def are_close(actual: Any, expected: Any) -> bool:
    """Apart from rounding, and from axes of size 1, which a bare `squeeze` may take or leave."""
    ours, theirs = ([leaf for _, leaf in leaves_of(each)] for each in (actual, expected))
    return len(ours) == len(theirs) and all(map(_is_close, ours, theirs))


def _is_close(actual: Any, expected: Any) -> bool:
    if not isinstance(actual, Tensor) or not isinstance(expected, Tensor):
        return type(actual) is type(expected) and bool(actual == expected)
    if actual.squeeze().shape != expected.squeeze().shape or actual.dtype != expected.dtype:
        return False
    if not expected.is_floating_point():
        return torch.equal(actual.squeeze(), expected.squeeze())
    slack = torch.finfo(expected.dtype).eps ** 0.5
    return torch.allclose(actual.squeeze(), expected.squeeze(), slack, slack, equal_nan=True)
