"""The KeyedJaggedTensor that a model gets while it is traced. Only this file imports TorchRec."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torchrec import JaggedTensor, KeyedJaggedTensor

from shardbag.base.errors import InvalidModel

if TYPE_CHECKING:
    from shardbag.torch.splitting.arguments import ArgumentLayout, Path

_WHOLE = ("_keys", "_values", "_weights", "_lengths")
# Using these says nothing of the keys or their order.
_NEUTRAL = {"__class__", "_watch", "device"}


class KjtOrigin:
    """Where a `WatchedKjt` came from, and its tensors as they were made."""

    def __init__(
        self, parts: dict[str, dict[str, Tensor]], layout: "ArgumentLayout", path: "Path"
    ) -> None:
        self.parts, self.layout, self.path = parts, layout, path
        self.whole: list[Any] = []

    def is_intact(self, kjt: "WatchedKjt") -> bool:
        """False for a copy that the model has given other tensors."""
        state = object.__getattribute__(kjt, "__dict__")
        tensors = [tensor for parts in self.parts.values() for tensor in parts.values()]
        if any(getattr(each, "_version", 0) for each in (*tensors, *self.whole)):
            raise InvalidModel(
                f"it changes {self.layout.name_of(self.path)} in place; have it build a new "
                "KeyedJaggedTensor instead"
            )
        return all(state[name] is made for name, made in zip(_WHOLE, self.whole, strict=True))


class WatchedKjt(KeyedJaggedTensor):  # type: ignore[misc]
    """Made of separate tensors for each key, so that a graph depends only on the keys it reads.

    TorchRec's own class finds a key by summing lengths, which gives sizes that depend on values.
    """

    def __init__(
        self, parts: dict[str, dict[str, Tensor]], layout: "ArgumentLayout", path: "Path"
    ) -> None:
        by_key = list(parts.values())
        whole = {name: torch.cat([each[name] for each in by_key]) for name in by_key[0]}
        counts = [each["values"].shape[0] for each in by_key]
        super().__init__(
            list(parts),
            **whole,
            stride=by_key[0]["lengths"].shape[0],
            length_per_key=counts,
            offset_per_key=list(accumulate(counts, initial=0)),
        )
        origin = KjtOrigin(parts, layout, path)
        origin.whole = [getattr(self, name) for name in _WHOLE]
        self._watch: KjtOrigin = origin

    def __getattribute__(self, name: str) -> Any:
        state = object.__getattribute__(self, "__dict__")
        if name not in _NEUTRAL and (origin := state.get("_watch")):
            origin.layout.read_in_order.add(origin.path)
        return super().__getattribute__(name)

    def device(self) -> Any:
        return self._watch.whole[1].device

    def __getitem__(self, key: str) -> Any:
        origin = self._watch
        if not origin.is_intact(self):
            return super().__getitem__(key)
        origin.layout.keys_read.add((origin.path, key))
        return JaggedTensor(**origin.parts[key])

    def to_dict(self, compute_offsets: bool = True) -> dict[str, Any]:
        return {key: self[key] for key in self.keys()}

    def permute(self, indices: Sequence[int], *options: Any, **named_options: Any) -> Any:
        return self._with_keys([self.keys()[index] for index in indices])

    def split(self, segments: Sequence[int]) -> list[Any]:
        bounds = pairwise(accumulate(segments, initial=0))
        return [self._with_keys(self.keys()[start:stop]) for start, stop in bounds]

    def _with_keys(self, keys: list[str]) -> Any:
        origin = self._watch
        if not keys:
            return KeyedJaggedTensor.empty(device=self.device())
        if not origin.is_intact(self) or len(set(keys)) < len(keys):
            raise InvalidModel(
                "it cuts up a KeyedJaggedTensor that it has changed, or repeats a key"
            )
        return WatchedKjt({key: origin.parts[key] for key in keys}, origin.layout, origin.path)
