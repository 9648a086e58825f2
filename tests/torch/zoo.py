"""Small models of every kind that can be exported, and random inputs for them."""

import copy

import numpy as np
import torch
from torch import nn
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    PoolingType,
)
from torchrec.modules.feature_processor_ import (
    PositionWeightedModule,
    PositionWeightedModuleCollection,
)
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import (
    ManagedCollisionEmbeddingBagCollection,
    ManagedCollisionEmbeddingCollection,
)
from torchrec.modules.mc_modules import (
    DistanceLFU_EvictionPolicy,
    ManagedCollisionCollection,
    MCHManagedCollisionModule,
)

from shardbag.model.plan import Piece
from shardbag.store.directory import ModelDirectory
from shardbag.store.packing import unpack_rows
from shardbag.store.rows import map_pieces
from shardbag.store.updates import read_update

KEYS = ["user", "item", "history", "tags", "clicks", "recent", "unused"]
RAW_IDS = torch.tensor([2**40 + 7 * number for number in range(12)])


def bags(*tables, weighted=False, device="cpu"):
    """Each table is (name, rows, dim, features, pooling)."""
    configs = [
        EmbeddingBagConfig(rows, dim, name, feature_names=features, pooling=PoolingType[pooling])
        for name, rows, dim, features, pooling in tables
    ]
    return EmbeddingBagCollection(configs, weighted, torch.device(device))


def sequences(*tables, device="cpu", **options):
    configs = [
        EmbeddingConfig(rows, dim, name, feature_names=features)
        for name, rows, dim, features in tables
    ]
    return EmbeddingCollection(configs, torch.device(device), **options)


def zch(inner, remapped=False, **options):
    is_pooled = isinstance(inner, EmbeddingBagCollection)
    configs = inner.embedding_bag_configs() if is_pooled else inner.embedding_configs()
    policy = DistanceLFU_EvictionPolicy()
    remappers = {
        config.name: MCHManagedCollisionModule(
            config.num_embeddings, torch.device("cpu"), policy, 1, **options
        )
        for config in configs
    }
    kind = (
        ManagedCollisionEmbeddingBagCollection if is_pooled else ManagedCollisionEmbeddingCollection
    )
    return kind(inner, ManagedCollisionCollection(remappers, configs), remapped)


def position_weighted(name, as_collection=True, device="cpu"):
    inner = bags((name, 30, 4, ["recent", "item"], "SUM"), weighted=True, device=device)
    if as_collection:  # "item" has no weights of its own.
        processors = PositionWeightedModuleCollection({"recent": 5})
    else:
        processors = {"recent": PositionWeightedModule(5), "item": PositionWeightedModule(4)}
    module = FeatureProcessedEmbeddingBagCollection(inner, processors)
    for weights in module._feature_processors.parameters():
        nn.init.normal_(weights)
    return module


def without_weights(kjt):
    """A sharded collection would apply them, though it is not weighted."""
    bare = copy.copy(kjt)
    bare._weights = bare._jt_dict = None
    return bare


class QueryTower(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.ids = bags(
            ("user", 41, 8, ["user"], "SUM"),
            ("item", 53, 8, ["history", "item"], "MEAN"),
            ("small", 30, 4, ["item"], "SUM"),
            device=device,
        )
        self.clicks = sequences(("clicked", 37, 4, ["clicks"]), device=device, need_indices=True)
        self.dense = nn.Linear(32, 6)

    def forward(self, features):
        clicks = self.clicks(features)["clicks"]
        # Weighing by position makes the order of the rows matter.
        attended = (clicks.to_padded_dense(4) / torch.arange(1, 5)[:, None]).sum(1)
        pooled = self.ids(without_weights(features))
        # By name: a sharded collection orders its columns by their sharding.
        columns = [pooled[name] for name in ("user", "history", "item@item", "item@small")]
        return self.dense(torch.cat([*columns, attended], 1))


class CandidateTower(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.scored = bags(("tags", 31, 4, ["tags"], "SUM"), weighted=True, device=device)
        self.ids = bags(("item", 53, 8, ["item"], "SUM"), device=device)
        self.dense = nn.Linear(12, 6)

    def forward(self, features):
        pooled = [self.scored(features).values(), self.ids(without_weights(features)).values()]
        return self.dense(torch.cat(pooled, 1))


class TwoTower(nn.Module):
    """Both towers have a table "item" with a feature "item"."""

    def __init__(self, device="cpu"):
        super().__init__()
        self.query, self.candidate = QueryTower(device), CandidateTower(device)

    def forward(self, features):
        return (self.query(features) * self.candidate(features)).sum(1)


def make_zoo(device="cpu"):
    """One model with a module of each kind, so that one cluster serves them all."""
    torch.manual_seed(0)
    zoo = nn.ModuleDict(
        {
            "towers": TwoTower(device),
            "sequences": sequences(
                ("s1", 30, 3, ["recent", "item"]), ("s2", 30, 3, ["item"]), device=device
            ),
            "empty": bags(),
            "no_sequences": sequences(),
            "positions": position_weighted("p1", device=device),
            "positions_by_key": position_weighted("p2", as_collection=False, device=device),
            "zch": zch(bags(("z1", 20, 4, ["raw"], "SUM"), device=device), remapped=True),
            "zch_sequences": zch(sequences(("z2", 20, 4, ["raw"]), device=device)),
            "hashed": bags(("hashed", 30, 4, ["user"], "MEAN"), device=device),
            "skipping": sequences(("skipping", 30, 2, ["user"]), device=device),
            "words": nn.Embedding(30, 5, padding_idx=0, device=device),
            "mean_bag": nn.EmbeddingBag(30, 5, device=device),
            "sum_bag": nn.EmbeddingBag(30, 5, mode="sum", include_last_offset=True, device=device),
        }
    )
    if device == "cpu":
        for _ in range(3):
            zoo["zch"](one_each(RAW_IDS))
            zoo["zch_sequences"](one_each(RAW_IDS[3:]))
    return zoo.eval().requires_grad_(False)


ZOO_OPTIONS = {"ids": {"hashed": "modulo", "skipping": "skip"}, "weighted": ["sum_bag"]}


def one_each(ids, key="raw"):
    return KeyedJaggedTensor([key], ids, lengths=torch.ones(len(ids), dtype=torch.int64))


def random_kjt(seed=0, batch_size=6, keys=KEYS, weighted=True, sizes=None, rows=30):
    """With `sizes`, a variable batch. Its inverse indices list the keys in another order."""
    random = np.random.default_rng(seed)
    lengths = random.integers(5, size=sum(sizes) if sizes else batch_size * len(keys))
    options = {"stride": batch_size}
    if sizes:
        indices = np.array([random.integers(size, size=batch_size) for size in sizes[::-1]])
        options = {
            "stride_per_key_per_rank": [[size] for size in sizes],
            "inverse_indices": (keys[::-1], torch.tensor(indices)),
        }
    return KeyedJaggedTensor(
        list(keys),
        torch.tensor(random.integers(rows, size=lengths.sum())),
        torch.tensor(random.normal(size=lengths.sum()).astype("f")) if weighted else None,
        torch.tensor(lengths, dtype=torch.int32),
        **options,
    )


def stored_rows(model_dir, version=1):
    """The values of a full version, by table."""
    directory = ModelDirectory(model_dir)
    manifest = directory.manifest(version)
    tables = manifest.schema.tables
    whole = [Piece(table=t.name, start=0, stop=t.num_embeddings, shard=0) for t in tables]
    mapped = map_pieces(directory, manifest, whole)
    return {
        t.name: unpack_rows(
            mapped.buffer[start : start + t.nbytes].reshape(-1, t.row_bytes),
            t.dtype,
            t.embedding_dim,
        )
        for t, start in zip(tables, mapped.offsets, strict=True)
    }


def newest_rows(model_dir):
    """The values of the newest version, which may be a row update of fp32 tables."""
    directory = ModelDirectory(model_dir)
    base, *updates = directory.chain(directory.newest().version)
    rows = stored_rows(model_dir, base.version)
    for manifest in updates:
        for name, (ids, packed, _) in read_update(directory, manifest).items():
            rows[name][ids] = packed.view("<f4")[:, : rows[name].shape[1]]
    return rows


def published_ids(path, version):
    directory = ModelDirectory(path)
    update = read_update(directory, directory.manifest(version))
    return {name: ids.tolist() for name, (ids, _, _) in update.items()}


def assert_same(actual, expected):
    """Results of any of the modules: the same type, names, order, dtypes and values."""
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        for key, jagged in expected.items():
            for part in ("values", "lengths", "weights_or_none"):
                assert_same(getattr(actual[key], part)(), getattr(jagged, part)())
    elif hasattr(expected, "length_per_key"):
        assert actual.keys() == expected.keys()
        assert actual.length_per_key() == expected.length_per_key()
        assert_same(actual.values(), expected.values())
    else:
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)
