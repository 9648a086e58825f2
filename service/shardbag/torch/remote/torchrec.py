"""Stand-ins for TorchRec's collections. TorchRec is imported only once one of them is used."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch

from shardbag.base.errors import Error, InvalidRequest
from shardbag.model.schema import Schema
from shardbag.request.pooled import Pooled
from shardbag.torch.collection import Collection
from shardbag.torch.remote.keyed import as_kjt, require_keys, select_keys
from shardbag.torch.remote.module import ModuleLookup, Remote, interceptor, to_tensor
from shardbag.torch.remote.tracing import refuse_tracing, uncompiled


class Pending:
    """A lookup that is under way. Wait for it, or give it to its module in place of features."""

    def __init__(self, module: "_RemoteCollection", finish: Callable[[], Any]) -> None:
        self._module, self._finish = module, finish

    def wait(self) -> Any:
        """What the module would have returned."""
        return self._module(self)


class _NoRemappedFeatures:
    """In place of None, which a model could take to mean that there were none."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"remapped features have no {name!r}: ZCH ids are mapped on the shards"
        )

    def __getitem__(self, key: str) -> NoReturn:
        raise Error("there are no remapped features: ZCH ids are mapped on the shards")


class _RemoteCollection(Remote):
    def __init__(self, collection: Collection) -> None:
        super().__init__(collection)
        outputs = Schema(self.tables).outputs
        self._names = [output.name for output in outputs]
        self._features = [output.feature for output in outputs]
        self._dims = [output.table.embedding_dim for output in outputs]
        self._dtype = getattr(collection.module, "_output_dtype", torch.float32)
        # A ZCH collection returns a pair.
        remaps = getattr(collection.module, "_return_remapped_features", None)
        self._extra = () if remaps is None else (_NoRemappedFeatures() if remaps else None,)

    @uncompiled
    def start(self, features: Any) -> Pending:
        """Send the lookup and return at once, so that other layers can run meanwhile."""
        if self._forward_pre_hooks:
            raise InvalidRequest(
                f"{self.path or 'the model'!r} has a forward pre-hook, which start would pass by; "
                "call the module instead, or remove the hook"
            )
        return Pending(self, self._start(features))

    def check_not_traced(self, inputs: tuple[Any, ...]) -> None:
        refuse_tracing(self.path)  # A tracer's input may be no KeyedJaggedTensor at all.
        kjt = as_kjt(*inputs)
        refuse_tracing(self.path, kjt.values(), kjt.weights_or_none(), kjt.lengths_or_none())

    def prepare(self, *inputs: Any) -> ModuleLookup:
        kjt = as_kjt(*inputs)
        if self.tables and not kjt.values().is_meta:
            return self._lookup(kjt)
        if kjt.keys():
            require_keys(kjt.keys(), self._features)
        return ModuleLookup(self, None, lambda: self._shaped_like(kjt))

    @uncompiled
    def forward(self, features: Any) -> Any:
        is_started = isinstance(features, Pending)
        pending = features if is_started else Pending(self, self._start(features))
        if is_started and interceptor.get() is None:
            refuse_tracing(self.path)
        if pending._module is not self:
            raise InvalidRequest(
                f"a lookup that {pending._module.path!r} started was given to {self.path!r}"
            )
        result = pending._finish()
        return (result, *self._extra) if self._extra else result

    def _lookup(self, kjt: Any) -> ModuleLookup:
        raise NotImplementedError

    def _shaped_like(self, kjt: Any) -> Any:
        """The result when it has no values: for no tables, or on the meta device."""
        raise NotImplementedError


class RemoteEmbeddingBagCollection(_RemoteCollection):
    """Answers as the EmbeddingBagCollection that `attach` replaced with it."""

    def __init__(self, collection: Collection) -> None:
        super().__init__(collection)
        self._configs = collection.holder.embedding_bag_configs()
        self._is_weighted: bool = collection.holder.is_weighted()

    def embedding_bag_configs(self) -> Any:
        return self._configs

    def is_weighted(self) -> bool:
        return self._is_weighted

    def _lookup(self, kjt: Any) -> ModuleLookup:
        weighted, device = self.tables[0].is_weighted, kjt.device()
        batch = select_keys(kjt, self._features, weighted=weighted, expand=True)

        def build(pooled: Pooled, outputs: list[str]) -> Any:
            is_in_order = pooled.keys == outputs
            values = pooled.values if is_in_order else np.hstack([pooled[key] for key in outputs])
            return self._keyed(to_tensor(values, device, self._dtype))

        return ModuleLookup(self, batch, build)

    def _shaped_like(self, kjt: Any) -> Any:
        inverse = kjt.inverse_indices_or_none()
        size = inverse[1].shape[-1] if inverse and inverse[1].numel() else kjt.stride()
        return self._keyed(kjt.values().new_empty((size, sum(self._dims)), dtype=self._dtype))

    def _keyed(self, values: torch.Tensor) -> Any:
        from torchrec import KeyedTensor

        return KeyedTensor(list(self._names), list(self._dims), values)


class RemoteEmbeddingCollection(_RemoteCollection):
    """Answers as the EmbeddingCollection that `attach` replaced with it."""

    def __init__(self, collection: Collection) -> None:
        super().__init__(collection)
        self._configs = collection.holder.embedding_configs()
        self._embedding_dim: int = collection.holder.embedding_dim()
        self._names_by_table: list[list[str]] = collection.holder.embedding_names_by_table()
        self._needs_every_id = bool(collection.holder.need_indices())

    def embedding_configs(self) -> Any:
        return self._configs

    def embedding_dim(self) -> int:
        return self._embedding_dim

    def embedding_names_by_table(self) -> list[list[str]]:
        return self._names_by_table

    def need_indices(self) -> bool:
        return self._needs_every_id

    def _lookup(self, kjt: Any) -> ModuleLookup:
        from torchrec import JaggedTensor

        batch = select_keys(kjt, self._features, weighted=False, expand=False)
        device, dtype = kjt.device(), kjt.lengths().dtype
        ids = {key: kjt[key].values().clone() for key in self._features if self.need_indices()}

        def build(pooled: Pooled, outputs: list[str]) -> Any:
            return {
                name: JaggedTensor(
                    to_tensor(pooled.sequences[output].values, device, self._dtype),
                    # The reply's lengths, not the input's: `ids: skip` shortens them.
                    lengths=torch.tensor(pooled.sequences[output].lengths).to(device, dtype),
                    weights=ids.get(feature),
                )
                for name, feature, output in zip(self._names, self._features, outputs, strict=True)
            }

        return ModuleLookup(self, batch, build)

    def _shaped_like(self, kjt: Any) -> Any:
        from torchrec import JaggedTensor

        counts = dict(zip(kjt.keys(), kjt.length_per_key(), strict=True))
        sizes = dict(zip(kjt.keys(), kjt.stride_per_key(), strict=True))
        empty, results = kjt.values().new_empty, {}
        for name, feature in zip(self._names, self._features, strict=True):
            count = counts.get(feature, 0)
            results[name] = JaggedTensor(
                empty((count, self._embedding_dim), dtype=self._dtype),
                lengths=empty(sizes.get(feature, kjt.stride()), dtype=kjt.lengths().dtype),
                weights=empty(count) if self.need_indices() else None,
            )
        return results
