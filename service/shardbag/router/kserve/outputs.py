"""Which output tensors a request asks for, and an answer as those tensors."""

from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from numpy.typing import NDArray

from shardbag.base.errors import InvalidRequest
from shardbag.base.names import first_repeated
from shardbag.model.schema import Output, Schema
from shardbag.request.pooled import Pooled


class OutputTensor(NamedTuple):
    """One tensor of an answer. Its array may be a view, with gaps between the rows."""

    name: str
    datatype: str
    array: NDArray[Any]
    unknown_keys: int = 0


def tensor_names(output: Output) -> tuple[str, ...]:
    if output.table.pooling == "none":
        return f"{output.name}.values", f"{output.name}.lengths"
    return (output.name,)


def choose_outputs(
    schema: Schema, features: Collection[str], names: Sequence[str]
) -> tuple[Sequence[str], tuple[str, ...] | None]:
    """The tensors to send, and the tables to ask if the others can be spared."""
    outputs = {name: output for output in schema.outputs for name in tensor_names(output)}
    for name in names:
        if name not in outputs:
            known = ", ".join(map(repr, outputs))
            raise InvalidRequest(f"unknown output {name!r:.200}; the model has {known:.1000}")
    if len(names) == len(outputs):
        # perf_analyzer names every output, whichever inputs it has.
        return [name for name in names if outputs[name].feature in features], None
    for name in names:
        if (feature := outputs[name].feature) not in features:
            raise InvalidRequest(f"output {name!r} needs feature {feature!r}, which has no input")
    tables = {outputs[name].table.name for name in names}
    used = {output.table.name for output in schema.outputs if output.feature in features}
    return names, None if tables == used else tuple(sorted(tables))


def tensors_of(pooled: Pooled, names: Sequence[str]) -> list[OutputTensor]:
    """Those that are named, in that order, or else all."""
    unknown, ends = pooled.unknown, accumulate(pooled.dims)
    tensors = [
        OutputTensor(name, "FP32", pooled.values[:, end - dim : end], unknown.get(name, 0))
        for name, dim, end in zip(pooled.keys, pooled.dims, ends, strict=True)
    ]
    for name, (rows, lengths) in pooled.sequences.items():
        tensors.append(OutputTensor(f"{name}.values", "FP32", rows, unknown.get(name, 0)))
        tensors.append(OutputTensor(f"{name}.lengths", "INT32", lengths.astype("<i4", copy=False)))
    by_name = {tensor.name: tensor for tensor in tensors}
    if len(by_name) < len(tensors):
        twice = first_repeated(tensor.name for tensor in tensors)
        raise InvalidRequest(f"two outputs would be named {twice!r}; ask for their features apart")
    for name in names:
        if name not in by_name:  # The version was not known yet, or another took its place.
            raise InvalidRequest(
                f"version {pooled.version} has no output {name!r:.200} for these inputs"
            )
    return [by_name[name] for name in names] if names else tensors
