"""Runs a subclass's own `forward` on a few ids, to see that it works without its rows."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from shardbag.base.errors import InvalidModel
from shardbag.torch.collection import Collection, refusing
from shardbag.torch.probe import copy_for_eval, sample_arguments, unchanged
from shardbag.torch.remote.subclass import ADAPTER, RowsAreServed, serve_subclass


def check_subclass(collection: Collection) -> None:
    """Refuse a subclass that needs its rows for more than the plain lookup.

    Once attached it has no rows, so a use that these ids do not reach is an error then.
    """
    if collection.subclass is None or not collection.tables:
        return
    has_adapter = hasattr(collection.subclass, ADAPTER)
    with refusing(collection.path, collection.subclass):
        if problem := _problem(collection, has_adapter):
            raise InvalidModel(
                f"its {ADAPTER} {problem}"
                if has_adapter
                else f"it overrides the forward of {type(collection.module).__name__}, and that "
                f"{problem}. Give its class a method {ADAPTER}(self, lookup, ...) that does the "
                "same work with lookup(ids)"
            )


def _problem(collection: Collection, has_adapter: bool) -> str | None:
    arguments = sample_arguments(collection)
    tensors = [*collection.subclass.parameters(), *collection.subclass.buffers()]
    has_rows = not any(tensor.is_meta for tensor in tensors)

    def run(module: nn.Module) -> Any:
        with unchanged(tensors):
            return module(*copy.deepcopy(arguments))

    try:
        expected = run(copy_for_eval(collection.subclass)) if has_rows else None
    except InvalidModel:
        raise
    except Exception:  # It takes other arguments, so there is nothing to compare with.
        expected = None

    served, lookup = copy_for_eval(collection.subclass), copy_for_eval(collection.module)
    calls: list[Any] = []
    lookup._forward_pre_hooks[0] = lambda *call: calls.append(call)
    serve_subclass(collection, served, lookup)
    try:
        actual = run(served)
    except Exception as error:
        is_unknown = expected is None and (bool(calls) or has_adapter)
        if is_unknown and not isinstance(error, RowsAreServed):
            return None
        return f"fails on a few ids once its rows are served ({type(error).__name__}: {error})"
    if not calls:
        return "gives its result without the plain lookup"
    if expected is not None and not _is_close(actual, expected):
        return "gives another result on a few ids once its rows are served"
    return None


def _is_close(actual: Any, expected: Any) -> bool:
    ours, theirs = (
        [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        for result in (actual, expected)
    )
    try:
        torch.testing.assert_close(ours, theirs, equal_nan=True)
    except AssertionError:
        return False
    return True
