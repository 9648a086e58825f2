"""Keeps tracers away from remote lookups, whose rows they would record as constants."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch._C import _functorch
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._guards import active_fake_mode
from torch._subclasses import FakeTensor
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from shardbag.base.errors import Error

F = TypeVar("F", bound=Callable[..., Any])

_ADVICE = (
    "Use shardbag.torch.split, which calls the attached modules in ordinary Python, so that you "
    "can pass their outputs to the dense layers and trace those alone. torch.compile works too, "
    "without fullgraph=True"
)
_NO_GRAPH = f"shardbag's remote lookups cannot be part of a graph. {_ADVICE}"


class TracingError(Error, AssertionError):
    """An AssertionError too, since Dynamo wraps most other exceptions in one of its own."""

    def __init__(self, path: str, tracer: str) -> None:
        super().__init__(
            f"{repr(path) if path else 'this model'} gets rows from the service, so it cannot be "
            f"used with {tracer}. {_ADVICE}"
        )


def tracer_of(*inputs: Any) -> str | None:
    """What is recording this call or transforming its inputs, if anything."""
    if torch._C._get_tracing_state() is not None:
        return "torch.jit.trace or the tracing ONNX exporter"
    # Looking for a particular mode is slow, and there is usually none at all.
    has_modes = torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack()
    if has_modes and get_proxy_mode() is not None:
        return "torch.export or make_fx"
    if is_fx_symbolic_tracing():
        return "torch.fx.symbolic_trace"
    if (has_modes and active_fake_mode()) or FakeTensor in map(type, inputs):
        return "fake tensors"
    if stack := _functorch.get_interpreter_stack():
        # vmap leaves alone the tensors that it does not map. Gradient transforms wrap every one.
        tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
        is_wrapped = any(map(_functorch.is_functorch_wrapped_tensor, tensors))
        if is_wrapped or {each.key() for each in stack} - {_functorch.TransformType.Vmap}:
            return "torch.vmap or another torch.func transform"
    return None


def refuse_tracing(path: str, *inputs: Any) -> None:
    if tracer := tracer_of(*inputs):
        raise TracingError(path, tracer)


def leave_graph(path: str) -> None:
    """Under Dynamo, end the graph here. Where it may not end, the error says what to do."""
    if torch.compiler.is_dynamo_compiling():
        if torch.compiler.is_exporting():
            _refuse_export(path)
        torch._dynamo.graph_break(msg=_NO_GRAPH)


# Dynamo runs such a function while it traces. In any other, it would only record the `raise`.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _refuse_export(path: str) -> None:
    raise TracingError(path, "torch.export")


def uncompiled(method: F) -> F:
    """Keeps `torch.compile` out of a remote module's method: it cannot follow a remote call."""
    disabled = torch.compiler.disable(method)  # type: ignore[no-untyped-call]

    @wraps(method)
    def call(self: Any, *arguments: Any, **options: Any) -> Any:
        # Outside torch.compile there is nothing to disable, which takes time.
        if not torch.compiler.is_dynamo_compiling() and get_eval_frame_callback() is None:
            return method(self, *arguments, **options)
        leave_graph(self.path)
        return disabled(self, *arguments, **options)

    return cast(F, call)
