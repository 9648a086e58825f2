"""Finds what would make a dense half differ from its model, and says where it is."""

import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from shardbag.base.errors import Error, InvalidModel
from shardbag.torch.collection import label
from shardbag.torch.operators import draws_random_numbers
from shardbag.torch.splitting.arguments import leaves_of
from shardbag.torch.splitting.graphs import Subgraph, TracedModel

_VALUE_BRANCH = (
    "it branches or loops in Python on a tensor's values, and an exported program would keep only "
    "the example's way; use torch.where, or move that code out of the model"
)
_CAUSAL_MASK = "torch reads its mask to see whether that is causal; pass is_causal=True or False"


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
            module = frame.f_locals.get(next(iter(frame.f_code.co_varnames), ""))
            home = frame.f_globals.get("__name__", "")
            if id(module) in paths and not home.startswith(("torch.", "shardbag.")):
                culprit = label(paths[id(module)], cast(nn.Module, module))
                line = f" at {frame.f_code.co_filename}:{number}"
        raise InvalidModel(f"cannot split {culprit}{line}: {_reason(error)}") from error


def _reason(error: Exception) -> str:
    if isinstance(error, InvalidModel):
        return str(error)
    if isinstance(error, GuardOnDataDependentSymNode):
        names = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
        return _CAUSAL_MASK if "_detect_is_causal_mask" in names else _VALUE_BRANCH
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
    if drawing := next(filter(_is_random, dense.nodes), None):
        warnings.warn(
            f"the dense half will draw random numbers in {_module_of(drawing)}; if that is "
            "dropout, call eval() before split",
            RuntimeWarning,
            stacklevel=1,
        )


def _is_random(node: fx.Node) -> bool:
    return draws_random_numbers(node.target, node.args, dict(node.kwargs))


def check_ids(traced: TracedModel, ids: Subgraph) -> None:
    _check_state(traced, ids)
    for node in ids.nodes:
        if _is_random(node):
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


def check_same_result(model: nn.Module, actual: Any, expected: Any) -> None:
    if _are_close(actual, expected):
        return
    if any(getattr(each, "use_nested_tensor", False) for each in model.modules()):
        raise InvalidModel(
            "its halves give another result than it does on the example. Without gradients, "
            "nn.TransformerEncoder gives zeros at padded positions, and an export does not; mask "
            "those outputs, or build it with enable_nested_tensor=False"
        )
    raise InvalidModel(
        "its halves give another result than it does on the example, as when it keeps state in "
        "Python, or computes outside torch"
    )


def _are_close(actual: Any, expected: Any) -> bool:
    ours, theirs = ([leaf for _, leaf in leaves_of(each)] for each in (actual, expected))
    return len(ours) == len(theirs) and all(map(_is_close, ours, theirs))


def _is_close(actual: Any, expected: Any) -> bool:
    if not isinstance(actual, Tensor) or not isinstance(expected, Tensor):
        return type(actual) is type(expected) and bool(actual == expected)
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return False
    if not expected.is_floating_point():
        return torch.equal(actual, expected)
    slack = max(1e-4, 2 * torch.finfo(expected.dtype).eps)
    return torch.allclose(actual, expected, slack, slack, equal_nan=True)
