"""Keeps a subclass's own `forward`, and sends the plain lookup inside it to the service."""

from functools import cache, wraps
from itertools import chain
from typing import Any, NoReturn

import torch
from torch import nn
from torch.nn import functional

from shardbag.base.errors import Error
from shardbag.torch.collection import Collection
from shardbag.torch.overrides import rows_attribute

ADAPTER = "forward_served"


class RowsAreServed(Error, AttributeError):
    """A subclass has used its weight for something other than the plain lookup."""

    def __init__(self, use: str) -> None:
        super().__init__(
            f"the rows are served, so the weight cannot be used for {use}; only the plain lookup, "
            "and the weight's dtype, device and shape, can"
        )


class ServedSubclass:
    """Marks a module that has given up its rows. Its child `_served_lookup` looks them up."""


def serve_subclass(collection: Collection, module: Any, lookup: nn.Module) -> None:
    """Change `module` in place, so that its plain lookups go to `lookup`."""
    subclass: Any = type(module)
    kind: Any = type(collection.module)
    attribute = rows_attribute(kind)
    delattr(module, attribute)
    module.__class__ = _served_class(subclass, kind)
    module._served_lookup, module._replaced_keys = lookup, list(collection.module.state_dict())
    if collection.is_plain:
        vars(module)[attribute] = _Weight(lookup, collection.is_pooled)


@cache
def _served_class(subclass: Any, kind: Any) -> type:
    class PlainLookup(kind):  # type: ignore[misc]
        """Comes between the two classes, so it takes the call of `super().forward`."""

        def forward(self, *arguments: Any, **options: Any) -> Any:
            return self._served_lookup(*arguments, **options)

    class Served(subclass, PlainLookup, ServedSubclass):  # type: ignore[misc]
        @wraps(subclass.forward)
        def forward(self, *arguments: Any, **options: Any) -> Any:
            if adapter := getattr(self, ADAPTER, None):
                return adapter(self._served_lookup, *arguments, **options)
            return super().forward(*arguments, **options)

        def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
            """A checkpoint loads with the rows, which are not read, or without."""
            rows = {prefix + key for key in self._replaced_keys}
            others = {key: value for key, value in state.items() if key not in rows}
            super()._load_from_state_dict(others, prefix, *rest)

        def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
            """Pickle cannot find this class by its name."""
            return _new, (subclass, kind), self.__getstate__()

    Served.__name__ = subclass.__name__
    return Served


def _new(subclass: type, kind: type) -> Any:
    return object.__new__(_served_class(subclass, kind))


class _Weight:
    """In place of the rows. It has no values, so no use of it can give a stale or wrong result."""

    def __init__(self, lookup: Any, is_pooled: bool) -> None:
        self._lookup, self._is_pooled = lookup, is_pooled
        self.shape = torch.Size([lookup.num_embeddings, lookup.embedding_dim])

    @property
    def dtype(self) -> torch.dtype:
        return self._like().dtype

    @property
    def device(self) -> torch.device:
        return self._like().device

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def _like(self) -> torch.Tensor:
        like: torch.Tensor = next(chain(self._lookup.parameters(), self._lookup.buffers()))
        return like

    def __getattr__(self, name: str) -> NoReturn:
        raise RowsAreServed(f".{name}")

    def __getitem__(self, index: Any) -> NoReturn:
        raise RowsAreServed("indexing")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if func in (functional.embedding, functional.embedding_bag) and not options["max_norm"]:
            ids, weight = args
            lookup = weight._lookup
            if func is functional.embedding and not weight._is_pooled:
                return lookup(ids)
            settings = ("mode", "include_last_offset", "padding_idx")
            if weight._is_pooled and all(options.get(s) == getattr(lookup, s) for s in settings):
                return lookup(ids, options["offsets"], options["per_sample_weights"])
        raise RowsAreServed(f"this call of {getattr(func, '__name__', func)}")
