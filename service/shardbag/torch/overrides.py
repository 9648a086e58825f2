"""Finds code that has been put in the way of a module's lookup: methods, hooks and weights."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from shardbag.base.errors import InvalidModel

# What a call goes through, in torch's modules, TorchRec's ZCH modules and its sharded ones.
_LOOKUP_METHODS = (
    "forward",
    "__call__",
    "_wrapped_call_impl",
    "_call_impl",
    "preprocess",
    "remap",
    "input_dist",
    "compute",
    "output_dist",
    "compute_and_output_dist",
)
# Their hooks, wrappers and tensor types move rows between ranks, and change no result.
_DISTRIBUTED = ("torch.distributed.", "torchrec.distributed.")


def check_methods(module: nn.Module, kind: type, *, may_override_forward: bool = False) -> None:
    """Refuse a module whose call does not run the code that `kind` was released with."""
    for name in (name for name in _LOOKUP_METHODS if hasattr(kind, name)):
        method = getattr(kind, name)
        own = getattr(type(module), name)
        # TorchRec's sharded classes override each other's steps to move rows between ranks.
        may_differ = (
            may_override_forward if name == "forward" else _home(own).startswith(_DISTRIBUTED)
        )
        if own is not method and not may_differ:
            raise InvalidModel(f"it overrides the {name} of {kind.__name__}")
        # A patch of nn.Module itself reaches the remote module too.
        if method is not getattr(nn.Module, name, None) and not _is_torchs(_unwrapped(method)):
            raise InvalidModel(f"{kind.__name__}.{name} is patched; undo that")
        if name in vars(module) and not _stands_for(vars(module)[name], module, own):
            if hasattr(module, "_hf_hook"):
                raise InvalidModel(
                    "accelerate has wrapped its forward; call remove_hook_from_module on it"
                )
            raise InvalidModel(
                f"its {name} is replaced on the instance; move that code to the calling module"
            )
    compiled = module._compiled_call_impl
    if compiled is not None and not _stands_for(compiled, module, type(module)._call_impl):
        raise InvalidModel("its _compiled_call_impl is not what its own compile() makes")


def plain_part(module: nn.Module, kind: type[nn.Module]) -> nn.Module:
    """A `kind` that shares the rows of a subclass, but has none of its other code or tensors."""
    check_methods(module, kind, may_override_forward=True)
    if issubclass(kind, nn.Embedding | nn.EmbeddingBag):
        check_weight(module)
    plain = object.__new__(kind)
    vars(plain).update({name: value for name, value in vars(module).items() if name != "forward"})
    nn.Module.__init__(plain)
    plain.training, plain._compiled_call_impl = module.training, None
    setattr(plain, rows_attribute(kind), getattr(module, rows_attribute(kind)))
    return plain


def rows_attribute(kind: type) -> str:
    """Where a module of torch's or TorchRec's own class keeps its rows."""
    names = {"EmbeddingBagCollection": "embedding_bags", "EmbeddingCollection": "embeddings"}
    return names.get(kind.__name__, "weight")


def check_weight(module: nn.Module) -> None:
    """Refuse a `weight` whose values may not be the ones that a lookup reads."""
    weight = module._parameters.get("weight")
    if weight is None or module.weight is not weight:
        raise InvalidModel(
            "its weight is not a plain parameter, as with a parametrization, pruning or a property"
        )
    for kind in type(weight).__mro__:
        if kind in (nn.Parameter, Tensor) or kind.__module__.startswith(_DISTRIBUTED):
            return
        if {"__torch_function__", "__torch_dispatch__"} & vars(kind).keys():
            raise InvalidModel(f"its weight is a {kind.__name__}, which redefines operators")


def user_hooks(*registries: dict[int, Any]) -> Iterator[Callable[..., Any]]:
    """The hooks in these dicts, but for those of distributed training and of a `Publisher`."""
    for registry in registries:
        for hook in registry.values():
            if not _home(getattr(hook, "func", hook)).startswith((*_DISTRIBUTED, "shardbag.")):
                yield hook


def name_of(hook: Any) -> str:
    return getattr(hook, "__name__", type(hook).__name__)


def _stands_for(given: Any, module: nn.Module, method: Any) -> bool:
    """Whether an instance's attribute is its class's method, or a train pipeline's form of it."""
    given = _unwrapped(given)
    if inspect.ismethod(given) and given.__self__ is module and given.__func__ is method:
        return True
    return _home(given).startswith("torchrec.distributed.train_pipeline.")


def _unwrapped(function: Any) -> Any:
    """Without torch's own decorators, such as `torch.compile` and `torch.no_grad`."""
    while inspect.isfunction(function) and _is_torchs(function):
        if not hasattr(function, "__wrapped__"):
            break
        function = function.__wrapped__
    return function


def _is_torchs(function: Any) -> bool:
    return _home(function).startswith(("torch.", "torchrec."))


def _home(function: Any) -> str:
    """Where the code was written. `functools.wraps` copies `__module__`, so that may mislead."""
    return str(getattr(function, "__globals__", {}).get("__name__", type(function).__module__))
