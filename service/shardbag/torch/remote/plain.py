"""Stand-ins for torch's own nn.Embedding and nn.EmbeddingBag."""

import numpy as np
import torch
from torch import Tensor

from shardbag.base.errors import InvalidRequest
from shardbag.request.batch import JaggedBatch
from shardbag.torch.collection import Collection
from shardbag.torch.remote.module import Remote, to_numpy, to_tensor
from shardbag.torch.remote.tracing import refuse_tracing, uncompiled


class _RemoteTable(Remote):
    def __init__(self, collection: Collection) -> None:
        super().__init__(collection)
        self.num_embeddings: int = collection.module.num_embeddings
        self.embedding_dim: int = collection.module.embedding_dim
        self.padding_idx: int | None = collection.module.padding_idx

    @property
    def _keys(self) -> tuple[str, ...]:
        return self._bound.tables[0].feature_names[:1]


class RemoteEmbedding(_RemoteTable):
    """Answers as the nn.Embedding that `attach` replaced with it."""

    _needs_every_id = True

    @uncompiled
    def forward(self, input: Tensor) -> Tensor:
        refuse_tracing(self.path, input)
        shape = (*input.shape, self.embedding_dim)
        if input.is_meta:
            return input.new_empty(shape, dtype=self._like.dtype)
        batch = JaggedBatch(self._keys, to_numpy(input).ravel(), [input.numel()])
        pooled, (output,) = self._send(batch)()
        rows = to_tensor(pooled.sequences[output].values, input.device)
        return rows.view(shape).to(self._like.dtype)


class RemoteEmbeddingBag(_RemoteTable):
    """Answers as the nn.EmbeddingBag that `attach` replaced with it."""

    def __init__(self, collection: Collection) -> None:
        super().__init__(collection)
        self.mode: str = collection.module.mode
        self.include_last_offset: bool = collection.module.include_last_offset

    @uncompiled
    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        refuse_tracing(self.path, input, offsets, per_sample_weights)
        if input.dim() != (2 if offsets is None else 1):
            raise InvalidRequest(
                f"table {self.tables[0].name!r} takes 2-D ids, or 1-D ids with offsets"
            )
        size = len(input) if offsets is None else len(offsets) - self.include_last_offset
        if input.is_meta:
            return torch.empty(size, self.embedding_dim, dtype=self._like.dtype, device="meta")
        if offsets is None:
            bounds = np.arange(size + 1) * input.shape[1]
        elif self.include_last_offset:
            bounds = to_numpy(offsets)
        else:
            bounds = np.append(to_numpy(offsets), len(input))
        weights = self._weights(input, per_sample_weights)
        batch = JaggedBatch(
            self._keys,
            to_numpy(input).ravel(),
            offsets=bounds,
            weights=None if weights is None else to_numpy(weights).ravel(),
        )
        pooled, (output,) = self._send(batch)()
        return to_tensor(pooled[output], input.device).to(self._like.dtype)

    def _weights(self, input: Tensor, given: Tensor | None) -> Tensor | None:
        table = self._bound.tables[0]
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
