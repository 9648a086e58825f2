"""Finds the modules whose weight is computed from what they save, and so is not in the file."""

import math
import re
from collections.abc import Sequence

from shardbag.checkpoints.tensors import Tensor, unreadable

# What a module saves in place of `weight`, and why that is not the table.
_INSTEAD = {
    r"_packed_params\._packed_weight": (
        "was quantized by torch.ao ({!r}), not by TorchRec; import the float checkpoint, with "
        "--dtype to quantize it"
    ),
    r"weight_orig": (
        "is computed from {!r} by pruning or spectral norm; save the model after `prune.remove` "
        "or `remove_spectral_norm`"
    ),
    r"weight_g": (
        "is computed from {!r} by weight norm; save the model after `remove_weight_norm`"
    ),
    r"parametrizations\.weight\.original\d*": (
        "is computed from {!r} by a parametrization; save the model after `remove_parametrizations`"
    ),
    r"(_fsdp_wrapped_module\.)?_flat_param": (
        "may be anywhere in FSDP's flat parameter {!r}; save a full or a sharded state dict"
    ),
}
# What a module saves that changes its `weight`, whether or not that is saved too.
_BESIDE = {
    r"lora_embedding_A(\.[^.]+)?|lora_A": (
        "has a LoRA adapter ({!r}); merge that into the model, and save the model without it"
    ),
    r"weight_scale(_inv)?|weight\.absmax": (
        "was quantized with a scale of its own ({!r}), not by TorchRec; import the float checkpoint"
    ),
}
# The names under which such modules keep something of the weight's shape.
_ROWS = (
    r"weight(_orig|_v)?|base_layer\.weight|parametrizations\.weight\.original\d*"
    r"|_packed_params\._packed_weight"
)


def mark_computed_weights(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Gives each such module a `weight` that cannot be read, so that it is refused by name.

    Its stored rows cannot be read either, since a config could name them.
    """
    marked = {tensor.name: tensor for tensor in tensors}
    problems = {
        module: problem.format(tensor.name)
        for pattern, problem in (_INSTEAD | _BESIDE).items()
        for module, tensor in _find(pattern, tensors)
        if pattern in _BESIDE or f"{module}weight" not in marked
    }
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(problems, ())
    for module, rows in _find(_ROWS, tensors):
        if module in problems:
            marked[rows.name] = unreadable(rows.name, rows.shape, rows.dtype, problems[module])
            shapes[module] = max(shapes[module], rows.shape, key=math.prod)
    for module, problem in problems.items():
        name = f"{module}weight"
        marked.setdefault(name, unreadable(name, shapes[module], "", problem))
    return list(marked.values())


def _find(pattern: str, tensors: Sequence[Tensor]) -> list[tuple[str, Tensor]]:
    """Each tensor whose name ends so, with the prefix of its module."""
    ending = re.compile(rf"(?<![^.])(?:{pattern})\Z")
    return [(t.name[: match.start()], t) for t in tensors if (match := ending.search(t.name))]
