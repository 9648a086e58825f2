"""Stand-ins for torch's own nn.Embedding and nn.EmbeddingBag."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardbag.base.errors import InvalidRequest
from shardbag.base.numbers import as_integers
from shardbag.request.batch import JaggedBatch
from shardbag.request.pooled import Pooled
from shardbag.torch.collection import Collection
from shardbag.torch.remote.module import ModuleLookup, Remote, to_numpy, to_tensor
from shardbag.torch.remote.tracing import uncompiled


class _RemoteTable(Remote):
    def __init__(self, collection: Collection) -> None:
        super().__init__(collection)
        self.num_embeddings: int = collection.module.num_embeddings
        self.embedding_dim: int = collection.module.embedding_dim
        self.padding_idx: int | None = collection.module.padding_idx

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise AttributeError(
                f"{self.path or 'the model'!r} is attached, so it has no weight; if the model "
                f"reads that table directly, pass exclude=[{self.path!r}] to export and attach"
            )
        return super().__getattr__(name)

    @property
    def _keys(self) -> tuple[str, ...]:
        return self.bound.tables[0].feature_names[:1]

    def _flat(self, nested: Any) -> Any:
        if nested.layout != torch.jagged:
            raise InvalidRequest(
                f"table {self.tables[0].name!r} got a nested tensor with layout {nested.layout}; "
                "make it with layout=torch.jagged"
            )
        if nested.lengths() is not None:
            raise InvalidRequest(
                f"table {self.tables[0].name!r} got nested ids with gaps between their rows; "
                "call contiguous() on them"
            )
        return nested.values()


class RemoteEmbedding(_RemoteTable):
    """Answers as the nn.Embedding that `attach` replaced with it."""

    _needs_every_id = True

    @uncompiled
    def forward(self, input: Tensor) -> Any:
        return self._start(input)()

    def prepare(self, *inputs: Any) -> ModuleLookup:
        (ids,) = inputs
        if ids.is_nested:
            flat = self.prepare(self._flat(ids))
            return flat._replace(build=lambda *reply: _nested_like(ids, flat.build(*reply)))
        shape, device = (*ids.shape, self.embedding_dim), ids.device
        if ids.is_meta:
            return ModuleLookup(self, None, lambda: ids.new_empty(shape, dtype=self._like.dtype))

        def build(pooled: Pooled, outputs: list[str]) -> Tensor:
            rows = pooled.sequences[outputs[0]].values.reshape(shape)
            return to_tensor(rows, device, self._like.dtype)

        values = as_integers(to_numpy(ids).ravel(), "values")
        batch = JaggedBatch._unchecked(self._keys, values, np.array([len(values)]), None, 1)
        return ModuleLookup(self, batch, build)


def _nested_like(ids: Any, rows: Tensor) -> Tensor:
    """With the very offsets of `ids`, by which torch knows that two tensors are jagged alike."""
    return torch.nested.nested_tensor_from_jagged(
        rows, ids.offsets(), None, ids._ragged_idx, ids._maybe_min_seqlen, ids._maybe_max_seqlen
    )


class RemoteEmbeddingBag(_RemoteTable):
    """Answers as the nn.EmbeddingBag that `attach` replaced with it."""

    def __init__(self, collection: Collection) -> None:
        super().__init__(collection)
        self.mode: str = collection.module.mode
        self.include_last_offset: bool = collection.module.include_last_offset

    @uncompiled
    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Any:
        return self._start(input, offsets, per_sample_weights)()

    def prepare(self, *inputs: Any) -> ModuleLookup:
        (ids, offsets, weights), has_last_offset = inputs, self.include_last_offset
        if ids.is_nested and ids.dim() == 2:
            ids, offsets, weights = self._unnested(ids, weights)
            has_last_offset = True
        if ids.dim() != (2 if offsets is None else 1):
            raise InvalidRequest(
                f"table {self.tables[0].name!r} takes 2-D ids, or 1-D ids with offsets"
            )
        size = len(ids) if offsets is None else len(offsets) - has_last_offset
        device, dtype = ids.device, self._like.dtype
        if ids.is_meta:
            shape = size, self.embedding_dim
            return ModuleLookup(self, None, lambda: ids.new_empty(shape, dtype=dtype))
        if offsets is None:
            bounds = np.arange(size + 1) * ids.shape[1]
        elif has_last_offset:
            bounds = to_numpy(offsets)
        else:
            bounds = np.append(to_numpy(offsets), len(ids))
        weights = self._weights(ids, weights)
        batch = JaggedBatch(
            self._keys,
            to_numpy(ids).ravel(),
            offsets=bounds,
            weights=None if weights is None else to_numpy(weights).ravel(),
        )

        def build(pooled: Pooled, outputs: list[str]) -> Tensor:
            return to_tensor(pooled[outputs[0]], device, dtype)

        return ModuleLookup(self, self._without_padding(batch), build)

    def _unnested(self, ids: Any, weights: Any) -> tuple[Tensor, Tensor, Tensor | None]:
        if weights is not None and not (weights.is_nested and weights.shape == ids.shape):
            raise InvalidRequest(
                f"table {self.tables[0].name!r} got nested ids, so its per_sample_weights must be "
                "a nested tensor with the same offsets"
            )
        return self._flat(ids), ids.offsets(), None if weights is None else weights.values()

    def _without_padding(self, batch: JaggedBatch) -> JaggedBatch:
        """As in torch, padding adds nothing to a sum, and does not count in a mean."""
        if self.padding_idx is None:
            return batch
        table = self.bound.tables[0]
        rows = table.id_policy.rows_of(batch.values, table.num_embeddings)
        return batch._keep(np.flatnonzero(rows != self.padding_idx))

    def _weights(self, input: Tensor, given: Tensor | None) -> Tensor | None:
        table = self.bound.tables[0]
        if given is None:
            return torch.ones(input.shape, device="cpu") if table.is_weighted else None
        if not table.is_weighted:
            raise InvalidRequest(
                f"table {table.name!r} got per_sample_weights, but is served unweighted; "
                f"export it with weighted=[{table.name!r}]"
            )
        if given.shape != input.shape:
            raise InvalidRequest(
                f"table {table.name!r} got ids of shape {tuple(input.shape)}, "
                f"but per_sample_weights of shape {tuple(given.shape)}"
            )
        return given
