"""TorchRec's fp32 EmbeddingBagCollection as the reference."""

from dataclasses import replace

import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType


def make_ebc(tables, rows, is_weighted=False):
    configs = [
        EmbeddingBagConfig(
            name=table.name,
            num_embeddings=table.num_embeddings,
            embedding_dim=table.embedding_dim,
            feature_names=list(table.feature_names),
            pooling=PoolingType[table.pooling.upper()],
        )
        for table in tables
    ]
    ebc = EmbeddingBagCollection(configs, is_weighted=is_weighted)
    ebc.load_state_dict(
        {f"embedding_bags.{t.name}.weight": torch.as_tensor(rows[t.name]) for t in tables}
    )
    return ebc.requires_grad_(False)


def make_kjt(features, weights=None):
    def flat(by_key, dtype):
        return torch.tensor(
            [x for key in features for bag in by_key[key] for x in bag], dtype=dtype
        )

    lengths = [len(bag) for bags in features.values() for bag in bags]
    return KeyedJaggedTensor(
        list(features),
        flat(features, torch.int64),
        weights=None if weights is None else flat(weights, torch.float32),
        lengths=torch.tensor(lengths, dtype=torch.int32),
    )


def pool_with_torchrec(reference, features, weights):
    """Each (table, feature) output, from an EBC of that table and the request's features."""
    outputs = {}
    for table in reference.schema.tables:
        if not (keys := tuple(key for key in table.feature_names if key in features)):
            continue
        ebc = make_ebc([replace(table, feature_names=keys)], reference.rows, table.is_weighted)
        kjt = make_kjt({key: features[key] for key in keys}, weights if table.is_weighted else None)
        for key, values in ebc(kjt).to_dict().items():
            outputs[table.name, key] = values.numpy()
    return outputs
