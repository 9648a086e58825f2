"""Runs a model on example arguments, and leaves both as they were."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.utils._pytree import tree_map


def as_arguments(example: Any) -> tuple[Any, ...]:
    """Anything but a tuple is the model's only argument."""
    return example if type(example) is tuple else (example,)


def copy_of(example: tuple[Any, ...]) -> tuple[Any, ...]:
    """A tensor that is given in two places becomes two, since real calls may differ there."""
    return tuple(
        tree_map(
            lambda leaf: leaf.detach().clone() if isinstance(leaf, Tensor) else copy.deepcopy(leaf),
            example,
            is_leaf=lambda value: not isinstance(value, tuple | list | dict),
        )
    )


@contextmanager
def keeping_random_state(tensors: Sequence[Tensor]) -> Iterator[None]:
    """On the CPU, and on the GPUs that have these tensors."""
    with torch.random.fork_rng(list({each.device for each in tensors if each.is_cuda})):
        yield


@contextmanager
def trial_run(model: nn.Module) -> Iterator[list[Tensor]]:
    """Afterwards the modules' attributes and buffers, and the random state, are as before.

    The list that it gives is filled then, with the buffers that had been changed in place.
    """
    # A lazy module changes its class on its first call, which cannot be undone.
    modules = [each for each in model.modules() if not isinstance(each, LazyModuleMixin)]
    dicts = [(state, dict(state)) for each in modules for state in (vars(each), each._buffers)]
    buffers = [
        (buffer, buffer.clone())
        for each in modules
        for buffer in each.buffers(recurse=False)
        if not buffer.is_meta and buffer.layout == torch.strided
    ]
    changed: list[Tensor] = []
    try:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),
            keeping_random_state([*model.parameters(), *model.buffers()]),
        ):
            yield changed
    finally:
        for state, before in dicts:
            for name in state.keys() - before.keys():
                del state[name]
            state.update(before)
        for buffer, values in buffers:
            if not torch.equal(buffer, values):
                changed.append(buffer)
                buffer.data.copy_(values)
