"""TorchRec's int8 collections, and a plain gather, over a model's stored rows, set up for speed."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torchrec import DataType, EmbeddingBagConfig, EmbeddingConfig, KeyedJaggedTensor
from torchrec.quant.embedding_modules import EmbeddingBagCollection, EmbeddingCollection

from benchmarks.model import Model
from shardbag.model.schema import SCALE_AND_BIAS_BYTES, Table

Forward = Callable[[KeyedJaggedTensor], torch.Tensor]
CPU = torch.device("cpu")


def tune_torch() -> None:
    # The kernel uses one thread. Idle OpenMP threads would spin, and be charged to the peer.
    torch.set_num_threads(1)
    # Request bytes are viewed, not copied.
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")


def load(model: Model, tables: Sequence[Table], device: torch.device = CPU) -> Forward:
    collection = EmbeddingBagCollection(
        [EmbeddingBagConfig(**_settings(table)) for table in tables],
        is_weighted=False,
        device=device,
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
        device=CPU,
        table_name_to_quantized_weights={table.name: _weights(model, table)},
        cache_features_order=True,
    )
    [feature] = table.feature_names

    def forward(features: KeyedJaggedTensor) -> torch.Tensor:
        with torch.inference_mode():
            rows: torch.Tensor = collection(features)[feature].values()
        return rows

    return forward


def load_whole(model: Model) -> Callable[[NDArray[np.int32], NDArray[np.int32]], NDArray[Any]]:
    """Every table in this process: from ids and lengths to the answer."""
    tables, keys = model.schema.tables, list(model.keys)
    if tables[0].pooling != "none":
        forward = load(model, tables)
    elif tables[0].dtype == "fp16":
        return _load_gather(model)
    else:
        forward = load_sequence(model, *tables)

    def answer(values: NDArray[np.int32], lengths: NDArray[np.int32]) -> NDArray[Any]:
        features = KeyedJaggedTensor(
            keys, torch.from_numpy(values), lengths=torch.from_numpy(lengths)
        )
        return forward(features).numpy()

    return answer


def load_on_gpu(
    model: Model, device: torch.device
) -> Callable[[NDArray[np.int32], NDArray[np.int32]], NDArray[Any]]:
    """Pooled int8 tables in the GPU's memory. A request waits for the GPU only once, at its end."""
    keys, forward = list(model.keys), load(model, model.schema.tables, device)

    def to_device(array: NDArray[np.int32]) -> torch.Tensor:
        host = torch.from_numpy(array)
        return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)

    def pool(values: NDArray[np.int32], lengths: NDArray[np.int32]) -> torch.Tensor:
        # TorchRec would otherwise sum these on the GPU, and wait for them.
        counts = lengths.reshape(len(keys), -1).sum(axis=1).tolist()
        features = KeyedJaggedTensor(
            keys, to_device(values), lengths=to_device(lengths), length_per_key=counts
        )
        return forward(features)

    def answer(values: NDArray[np.int32], lengths: NDArray[np.int32]) -> NDArray[Any]:
        # Such a copy goes to pinned memory, which torch uses again.
        pooled = pool(values, lengths).to(CPU, non_blocking=True)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return pooled.numpy()

    first = pool(np.zeros(len(keys), np.int32), np.ones(len(keys), np.int32))
    print(f"pooling on {first.device}", flush=True)
    return answer


def _load_gather(model: Model) -> Callable[[NDArray[np.int32], NDArray[np.int32]], NDArray[Any]]:
    """`index_select` on fp16 tables of one dim, straight into one array so that none is joined."""
    [dim] = {table.embedding_dim for table in model.schema.tables}
    tables = [
        torch.from_numpy(model.stored_rows(table).view(np.float16)[:, :dim])
        for table in model.schema.tables
    ]

    def gather(values: NDArray[np.int32], lengths: NDArray[np.int32]) -> NDArray[Any]:
        counts = lengths.reshape(len(tables), -1).sum(axis=1).tolist()
        rows = torch.empty((len(values), dim), dtype=torch.float16)
        by_table = torch.from_numpy(values).split(counts)
        for table, ids, out in zip(tables, by_table, rows.split(counts), strict=True):
            torch.index_select(table, 0, ids, out=out)
        return rows.numpy()

    return gather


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
