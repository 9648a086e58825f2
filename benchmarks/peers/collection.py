"""TorchRec's int8 collections over a model's stored rows, set up for speed."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torchrec import DataType, EmbeddingBagConfig, EmbeddingConfig, KeyedJaggedTensor
from torchrec.quant.embedding_modules import EmbeddingBagCollection, EmbeddingCollection

from benchmarks.model import Model
from shardbag.model.schema import SCALE_AND_BIAS_BYTES, Table

Forward = Callable[[KeyedJaggedTensor], torch.Tensor]


def tune_torch() -> None:
    # The kernel uses one thread. Idle OpenMP threads would spin, and be charged to the peer.
    torch.set_num_threads(1)
    # Request bytes are viewed, not copied.
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")


def load(model: Model, tables: Sequence[Table]) -> Forward:
    collection = EmbeddingBagCollection(
        [EmbeddingBagConfig(**_settings(table)) for table in tables],
        is_weighted=False,
        device=torch.device("cpu"),
        table_name_to_quantized_weights={table.name: _weights(model, table) for table in tables},
        cache_features_order=True,
    )

    def forward(features: KeyedJaggedTensor) -> torch.Tensor:
        with torch.inference_mode():
            pooled: torch.Tensor = collection(features).values()
        return pooled

    return forward


def load_sequence(model: Model, table: Table) -> Forward:
    collection = EmbeddingCollection(
        [EmbeddingConfig(**_settings(table))],
        device=torch.device("cpu"),
        table_name_to_quantized_weights={table.name: _weights(model, table)},
        cache_features_order=True,
    )
    [feature] = table.feature_names

    def forward(features: KeyedJaggedTensor) -> torch.Tensor:
        with torch.inference_mode():
            rows: torch.Tensor = collection(features)[feature].values()
        return rows

    return forward


def _settings(table: Table) -> dict[str, Any]:
    return {
        "name": table.name,
        "num_embeddings": table.num_embeddings,
        "embedding_dim": table.embedding_dim,
        "feature_names": list(table.feature_names),
        "data_type": DataType.INT8,
    }


def _weights(model: Model, table: Table) -> tuple[torch.Tensor, torch.Tensor]:
    stored = torch.from_numpy(model.stored_rows(table))
    codes = stored[:, SCALE_AND_BIAS_BYTES : SCALE_AND_BIAS_BYTES + table.embedding_dim]
    return codes, stored[:, :SCALE_AND_BIAS_BYTES]
