"""Runs a module on a few ids, to see that it gives what its rows would give when served."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode

from shardbag.base.errors import InvalidModel
from shardbag.base.jagged import Integers
from shardbag.model.schema import Schema, Table
from shardbag.torch.collection import Collection, is_sharded, label, refusing
from shardbag.torch.example import keeping_random_state
from shardbag.torch.operators import written_tensors
from shardbag.torch.overrides import name_of, user_hooks
from shardbag.torch.zch import RankMap

_BAG_LENGTHS = (1, 0, 3, 2, 1, 5, 1, 3)
# Larger buffers, such as a ZCH map, are shared with the copy and guarded instead.
_MAX_COPIED_VALUES = 2**16


def check_lookup(collection: Collection) -> None:
    """Refuse a module that computes anything but the plain lookup of its rows.

    Its own hooks are left out, since `attach` keeps them. A sharded module is never run: that
    would need all ranks at once, and would fix the order of its input's keys.
    """
    hooks = dropped_hooks(collection)
    with refusing(collection.path, collection.module):
        if not _can_run(collection):
            if hooks:
                raise InvalidModel(
                    f"{hooks[0]} may change its results, which cannot be checked for a sharded "
                    "module or on the meta device; remove the hook"
                )
            return
        try:
            _compare(collection)
        except InvalidModel:
            raise
        except Exception as error:
            problem = f"it fails on a few ids ({type(error).__name__}: {error})"
            if hooks:
                raise InvalidModel(f"{hooks[0]} cannot be checked: {problem}") from error
            # Rows may be exported from a device or a dtype in which the module has no kernel.
            warnings.warn(
                f"{label(collection.path, collection.module)} was not compared with its rows: "
                f"{problem}",
                RuntimeWarning,
                stacklevel=1,
            )


def dropped_hooks(collection: Collection) -> list[str]:
    """The hooks that see the module's insides, which a remote module does not have."""
    global_hooks = user_hooks(_global_forward_pre_hooks, _global_forward_hooks)
    return [
        f"hook {name_of(hook)!r} on {path!r}"
        for path, inner in _inner_modules("", collection.module)
        for hook in user_hooks(inner._forward_pre_hooks, inner._forward_hooks)
    ] + [f"global module hook {name_of(hook)!r}" for hook in global_hooks]


def _inner_modules(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    children = dict(module._modules)
    if is_sharded(module):
        # These only give the state dict its names. The lookups do the work.
        children |= {"embedding_bags": None, "embeddings": None}
        children |= {
            f"_lookups.{n}": each for n, each in enumerate(vars(module).get("_lookups", ()))
        }
    for name, child in children.items():
        if child is not None:
            yield f"{path}{name}", child
            yield from _inner_modules(f"{path}{name}.", child)


def _can_run(collection: Collection) -> bool:
    return not is_sharded(collection.module) and not any(
        weight.is_meta or hasattr(weight, "device_mesh") or hasattr(weight, "local_shards")
        for weight in collection.tensors()
    )


def _compare(collection: Collection) -> None:
    if not collection.tables:
        return
    limits = [len(each) for table in collection.tables for each in table.position_weights if each]
    lengths = np.minimum(_BAG_LENGTHS, min(limits, default=max(_BAG_LENGTHS)))
    ids = _choose_ids(collection, int(lengths.sum()))
    # Quarters are exact in every dtype.
    scores = (np.arange(lengths.sum()) % 7 + 1) / 4

    results = _run(collection, ids, lengths, scores)
    weights = collection.weights()
    for output in Schema(collection.tables).outputs:
        table, rows = output.table, ids[output.feature]
        if table.name in collection.zch:
            rows = RankMap.of(collection.zch[table.name]).id_map.rows_of(rows)
        if collection.quantized:
            read = torch.from_numpy(collection.quantized[table.name].values(rows))
            # Its CUDA kernel works in fp16.
            dtype = results[output.name].dtype if results[output.name].is_cpu else torch.float16
        else:
            weight = weights[table.name].detach()
            read, dtype = weight[torch.from_numpy(rows).to(weight.device)], weight.dtype
        values = read.cpu().double()
        is_counted = rows != (collection.padding_idx if collection.is_pooled else None)
        pooling = _pooling_matrix(table, output.feature, lengths, scores, is_counted)
        # Rounding grows with the terms of a sum, whatever they add up to.
        precision = torch.finfo(torch.float32 if dtype.itemsize > 4 else dtype)
        terms = values.abs()
        if collection.quantized:  # A value is a sum too, of its row's bias and a scaled code.
            terms = terms + 2 * terms.amax(1, keepdim=True)
        slack = 4 * precision.eps * (pooling.abs() @ terms + precision.tiny)
        expected, actual = pooling @ values, results[output.name].cpu().double()
        # A row that is not finite is refused later, by its number.
        is_finite = expected.to(dtype).isfinite()
        if (
            actual.shape != expected.shape
            or not ((actual - expected).abs() <= slack)[is_finite].all()
        ):
            suspects = dropped_hooks(collection) or ["a patched function or a changed attribute"]
            raise InvalidModel(
                f"on a few ids, its output {output.name!r} is not the plain lookup of table "
                f"{table.name!r}; look for {' or '.join(suspects):.500}, and move that work to "
                "the calling module"
            )


def _choose_ids(collection: Collection, count: int) -> dict[str, Integers]:
    """For each feature, ids from end to end of the smallest table that reads it."""
    ids: dict[str, Integers] = {}
    for table in sorted(collection.tables, key=lambda table: -table.num_embeddings):
        rows = np.linspace(0, table.num_embeddings - 1, count).astype(np.int64)
        if table.name in collection.zch:
            rows = RankMap.of(collection.zch[table.name]).id_map.raw_ids[rows]
        ids |= {key: np.roll(rows, shift) for shift, key in enumerate(table.feature_names)}
    return ids


def _pooling_matrix(
    table: Table, feature: str, lengths: Integers, scores: Any, is_counted: Any
) -> Tensor:
    """How much each id's row (a column) counts in each row of the output."""
    if table.pooling == "none":
        return torch.eye(len(scores), dtype=torch.float64, device="cpu")
    bags = np.arange(len(lengths)).repeat(lengths)
    factors = scores if table.is_weighted else np.ones(len(bags))
    if by_position := table.position_weights_of(feature):
        factors = np.concatenate([by_position[:length] for length in lengths])
    if table.pooling == "mean":
        factors = factors / np.bincount(bags, is_counted).clip(1)[bags]
    return torch.from_numpy((bags == np.arange(len(lengths))[:, None]) * factors * is_counted)


def _run(
    collection: Collection, ids: dict[str, Integers], lengths: Integers, scores: Any
) -> dict[str, Tensor]:
    """What a copy of the module gives, by output name."""
    module = copy_for_eval(collection.module)
    with unchanged(collection.tensors()):
        result = module(*_arguments(collection, ids, lengths, scores))
    if collection.is_plain:
        return {collection.tables[0].name: result}
    result = result[0] if collection.zch else result
    if collection.is_pooled:
        return dict(result.to_dict())
    return {name: jagged.values() for name, jagged in result.items()}


def sample_arguments(collection: Collection) -> tuple[Any, ...]:
    """A few ids, in the form in which such a module usually gets them."""
    lengths = np.array(_BAG_LENGTHS)
    ids = _choose_ids(collection, int(lengths.sum()))
    arguments = _arguments(collection, ids, lengths, np.full(lengths.sum(), 0.5))
    return (arguments[0].view(2, -1),) if collection.is_plain else arguments


def _arguments(
    collection: Collection, ids: dict[str, Integers], lengths: Integers, scores: Any
) -> tuple[Any, ...]:
    like = collection.tensors()[0]
    tensor = partial(torch.tensor, device="cpu" if like.is_meta else like.device)
    values = tensor(np.concatenate(list(ids.values())))
    if collection.is_plain:
        count = len(lengths) + getattr(collection.module, "include_last_offset", False)
        offsets = [tensor([0, *lengths.cumsum()][:count])] if collection.is_pooled else []
        return values, *offsets

    from torchrec import KeyedJaggedTensor

    dtype = next((each.dtype for each in collection.weights().values()), torch.float32)
    weights = tensor(np.tile(scores, len(ids)), dtype=dtype)
    return (KeyedJaggedTensor(list(ids), values, weights, tensor(np.tile(lengths, len(ids)))),)


@contextmanager
def unchanged(tensors: list[Tensor]) -> Iterator[None]:
    """Refuses writes to these tensors, and puts the random state back afterwards."""
    with torch.no_grad(), keeping_random_state(tensors), _ReadOnly(tensors):
        yield


def copy_for_eval(module: nn.Module, path: str = "") -> nn.Module:
    """Shares the rows, but has its own training flags, caches and small buffers."""
    twin = object.__new__(type(module))
    state = vars(twin)
    for name, value in vars(module).items():
        # A method on the instance is known by now to be the class's, and is bound to the original.
        if not callable(getattr(type(module), name, None)):
            state[name] = copy.copy(value) if isinstance(value, dict | list | set) else value
    state |= {"training": False, "_compiled_call_impl": None}
    if "_created_feature_order" in state:  # A ZCH collection keeps its first input's key order.
        state |= {"_created_feature_order": [False], "_features_order": []}
    elif "_features_order" in state:  # So may a quantized one.
        state["_features_order"] = None
    for name, buffer in module._buffers.items():
        if type(buffer) is Tensor and buffer.numel() <= _MAX_COPIED_VALUES:
            twin._buffers[name] = buffer.detach().clone()
    for hooks in ("_forward_pre_hooks", "_forward_hooks"):
        kept = list(user_hooks(state[hooks])) if path else []
        state[hooks] = {
            key: partial(_observe, path, hook) for key, hook in state[hooks].items() if hook in kept
        }
    for name, child in module._modules.items():
        if child is not None:
            twin._modules[name] = copy_for_eval(child, f"{path}.{name}".removeprefix("."))
    return twin


def _observe(path: str, hook: Callable[..., Any], module: nn.Module, *given: Any) -> None:
    """Run a hook that may only look. One that clamps, say, may leave just these few ids alone."""
    result = hook(module, *given)
    known = [None, *given, *given[0]]
    parts = result if isinstance(result, tuple) else (result,)
    if not all(any(part is each for each in known) for part in parts):
        raise InvalidModel(
            f"hook {name_of(hook)!r} on {path!r} replaces that module's input or output; "
            "register it on the collection itself, or move its work to the calling module"
        )


class _ReadOnly(TorchDispatchMode):
    """Stops any operator that would write to these tensors."""

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        held = [each for each in tensors if each.numel() and not each.is_meta]
        self._storages = {each.untyped_storage().data_ptr() for each in held}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for tensor in written_tensors(func, args, kwargs):
            if tensor.untyped_storage().data_ptr() in self._storages:
                raise InvalidModel(
                    f"a lookup writes to its own tensors, with {func}, as a hook that rescales "
                    "rows would; do that after the optimizer's step instead"
                )
        return func(*args, **kwargs)
