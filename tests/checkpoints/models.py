"""Small TorchRec models with seeded rows, and a short way to import what they save."""

import json

import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mc_modules import (
    LFU_EvictionPolicy,
    ManagedCollisionCollection,
    MCHManagedCollisionModule,
)

from shardbag.checkpoints.importer import import_checkpoint

# Odd row counts make row-wise shards uneven.
SHAPES = {"user": (101, 16), "item": (53, 16), "genre": (19, 16)}
FEATURES = {"item": ["item_id", "history"]}
RAW_IDS = torch.randint(-(2**62), 2**62, (40,), generator=torch.Generator().manual_seed(0))
POSITIONS = torch.linspace(1, 0.2, 5)


def seeded_rows(shapes=SHAPES, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def bags(shapes=SHAPES, seed=0, **options):
    configs = [
        EmbeddingBagConfig(
            name=name,
            num_embeddings=rows,
            embedding_dim=dim,
            feature_names=FEATURES.get(name, [name]),
        )
        for name, (rows, dim) in shapes.items()
    ]
    ebc = EmbeddingBagCollection(configs, **options)
    rows = seeded_rows(shapes, seed)
    ebc.load_state_dict({f"embedding_bags.{name}.weight": rows[name] for name in shapes})
    return ebc


def one_each(key, ids):
    return KeyedJaggedTensor([key], ids, lengths=torch.ones(len(ids), dtype=torch.int64))


def zch(remap=None, raw_ids=RAW_IDS, **options):
    """The table "user" behind a map, which has seen `raw_ids`."""
    ebc = bags({"user": SHAPES["user"]})
    cpu = torch.device("cpu")
    remap = remap or MCHManagedCollisionModule(101, cpu, LFU_EvictionPolicy(), 1, **options)
    remaps = ManagedCollisionCollection({"user": remap}, ebc.embedding_bag_configs())
    model = ManagedCollisionEmbeddingBagCollection(ebc, remaps, return_remapped_features=True)
    for _ in range(0 if raw_ids is None else 3):
        model(one_each("user", raw_ids))
    return model.eval()


def position_weighted():
    """Of the table "item", only the feature "history" has weights."""
    positions = PositionWeightedModuleCollection({"history": len(POSITIONS)})
    positions.position_weights["history"].data.copy_(POSITIONS)
    ebc = bags({"item": SHAPES["item"]}, is_weighted=True)
    return FeatureProcessedEmbeddingBagCollection(ebc, positions)


def run_import(tmp_path, checkpoint, *tables, **options):
    """Into `tmp_path / "ctr"`, from a path or from what to save. `tables` make the config."""
    if isinstance(checkpoint, dict):
        torch.save(checkpoint, tmp_path / "model.pt")
        checkpoint = tmp_path / "model.pt"
    if tables:
        options["config"] = tmp_path / "config.json"
        options["config"].write_text(json.dumps({"tables": tables}))
    return import_checkpoint(checkpoint, tmp_path / "ctr", **{"pooling": "sum"} | options)
