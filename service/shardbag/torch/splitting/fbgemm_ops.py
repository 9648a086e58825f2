"""Plain torch for the FBGEMM operators that TorchRec's types call, so the dense half needs none."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def _complete_cumsum(t_in: Tensor) -> Tensor:
    return torch.nn.functional.pad(t_in.cumsum(-1, dtype=t_in.dtype), (1, 0))


def _to_dense(
    values: Tensor, offsets: Tensor, max_sequence_length: int, padding_value: float = 0
) -> Tensor:
    starts, stops = offsets[:-1, None].long(), offsets[1:, None].long()
    places = starts + torch.arange(max_sequence_length, device=values.device)
    padded = torch.cat([values, values.new_full((1, *values.shape[1:]), padding_value)])
    return padded[torch.where(places < stops, places, values.shape[0])]


def _to_padded_dense(
    values: Tensor, offsets: list[Tensor], max_lengths: list[int], padding_value: float = 0
) -> Any:
    if len(offsets) > 1:
        return NotImplemented
    return _to_dense(values, offsets[0], max_lengths[0], padding_value)


# Their parameters have FBGEMM's names, since callers may use those.
_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "fbgemm.asynchronous_complete_cumsum": _complete_cumsum,
    "fbgemm.jagged_to_padded_dense": _to_padded_dense,
    "fbgemm.jagged_1d_to_dense": _to_dense,
    "fbgemm.jagged_2d_to_dense": _to_dense,
}
# These only reorder the columns of pooled outputs, for `KeyedTensor.regroup` and the like.
_REGROUPING = (
    "fbgemm.permute_pooled_embs",
    "fbgemm.permute_pooled_embs_auto_grad",
    "fbgemm.permute_multi_embedding",
    "fbgemm.regroup_keyed_tensor",
)


def _name_of(function: Any) -> str:
    is_operator = isinstance(function, torch._ops.OpOverloadPacket | torch._ops.OpOverload)
    return str(function).removesuffix(".default") if is_operator else ""


class RegroupingRecorder(TorchFunctionMode):
    """In a real run, finds which column each regrouping puts where, by giving it their numbers."""

    def __init__(self) -> None:
        super().__init__()
        self.columns: list[list[list[int]]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _name_of(func) in _REGROUPING:
            pooled = _as_list(args[0])
            widths = [each.shape[1] for each in pooled]
            numbers = torch.arange(sum(widths), dtype=torch.float32, device=pooled[0].device)
            given = [each[None].clone() for each in numbers.split_with_sizes(widths)]
            moved = func(
                given[0] if isinstance(args[0], Tensor) else given, *args[1:], **kwargs or {}
            )
            self.columns.append([each[0].long().tolist() for each in _as_list(moved)])
        return func(*args, **(kwargs or {}))


class WithoutFbgemm(TorchFunctionMode):
    """Replaces the operators in one run. `columns` is from a `RegroupingRecorder`."""

    def __init__(self, columns: list[list[list[int]]]) -> None:
        super().__init__()
        self._columns = iter(columns)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name_of(func), kwargs or {}
        if name in _REGROUPING:
            whole = torch.cat(_as_list(args[0]), 1)
            groups = [
                whole.index_select(1, torch.tensor(columns, device=whole.device))
                for columns in next(self._columns)
            ]
            return groups[0] if isinstance(args[0], Tensor) else groups
        result = _REPLACEMENTS[name](*args, **kwargs) if name in _REPLACEMENTS else NotImplemented
        return func(*args, **kwargs) if result is NotImplemented else result


def _as_list(tensors: Any) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)
