"""TorchRec's int8 EmbeddingBagCollection over a model's stored rows, set up for speed."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torchrec import DataType, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.quant import EmbeddingBagCollection

from benchmarks.model import Model
from shardbag.core.schema import SCALE_AND_BIAS_BYTES, Table

Forward = Callable[[KeyedJaggedTensor], torch.Tensor]


def tune_torch() -> None:
    # The kernel uses one thread. Idle OpenMP threads would spin, and be charged to the peer.
    torch.set_num_threads(1)
    # Request bytes are viewed, not copied.
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")


def load(model: Model, tables: Sequence[Table]) -> Forward:
    configs, weights = [], {}
    for table in tables:
        configs.append(
            EmbeddingBagConfig(
                name=table.name,
                num_embeddings=table.num_embeddings,
                embedding_dim=table.embedding_dim,
                feature_names=list(table.feature_names),
                data_type=DataType.INT8,
            )
        )
        stored = torch.from_numpy(model.stored_rows(table))
        codes = stored[:, SCALE_AND_BIAS_BYTES : SCALE_AND_BIAS_BYTES + table.embedding_dim]
        weights[table.name] = (codes, stored[:, :SCALE_AND_BIAS_BYTES])
    collection = EmbeddingBagCollection(
        configs,
        is_weighted=False,
        device=torch.device("cpu"),
        table_name_to_quantized_weights=weights,
        cache_features_order=True,
    )

    def forward(features: KeyedJaggedTensor) -> torch.Tensor:
        with torch.inference_mode():
            pooled: torch.Tensor = collection(features).values()
        return pooled

    return forward
