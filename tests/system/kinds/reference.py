"""Random models with every kind of table, and what TorchRec's fp32 modules give for them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torchrec import EmbeddingCollection, EmbeddingConfig, JaggedTensor, KeyedJaggedTensor
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mc_modules import DistanceLFU_EvictionPolicy, MCHManagedCollisionModule

from shardbag.model.id_map import IdMap
from shardbag.model.schema import Table
from shardbag.store.write import write_model
from tests.support.models import Reference
from tests.support.torchrec_reference import make_ebc, make_kjt

LONGEST = 5
POLICIES = ["exact", "skip", "modulo", "modulo_unsigned", "zch"]
STYLES = ["sum", "mean", "none", "weighted", "positions"]
EDGES = [-(2**63), -(2**31), -1, 2**31, 2**32 + 1, 2**63 - 1]


def random_table(random, name, features, policy, style):
    shardings = ["table_wise", "data_parallel", "auto", *["row_wise"] * 2 * (policy != "zch")]
    positions = [tuple(random.normal(size=LONGEST).astype("f").tolist()) for _ in features]
    return Table(
        name,
        int(random.choice([3, 11, 40])),
        int(random.choice([1, 4, 4, 17])),
        tuple(features),
        style if style in ("mean", "none") else "sum",
        style == "weighted",
        str(random.choice(["fp32", "fp16", "int8", "int4"])),
        str(random.choice(shardings)),
        ids=policy,
        # The second feature, if there is one, has no position weights.
        position_weights=(positions[0], ())[: len(features)] if style == "positions" else (),
    )


class Lookup(NamedTuple):
    features: dict
    weights: dict
    inverse: dict

    def as_kjts(self):
        """The unweighted and the weighted KeyedJaggedTensor."""
        groups = [
            [key for key in self.features if (key in self.weights) == w] for w in (False, True)
        ]
        return [
            variable_kjt({key: self.features[key] for key in keys}, weights, self.inverse)
            for keys, weights in zip(groups, (None, self.weights), strict=True)
            if keys
        ]


def variable_kjt(features, weights, inverse):
    if not inverse:
        return make_kjt(features, weights)
    joined = make_kjt({"": [bag for bags in features.values() for bag in bags]})
    scores = weights and [w for key in features for bag in weights[key] for w in bag]
    keys = sorted(features)  # TorchRec lets inverse indices have an order of their own.
    return KeyedJaggedTensor(
        list(features),
        joined.values(),
        weights=None if weights is None else torch.tensor(scores, dtype=torch.float32),
        lengths=joined.lengths(),
        stride_per_key_per_rank=[[len(bags)] for bags in features.values()],
        inverse_indices=(keys, torch.tensor([inverse[key] for key in keys])),
    )


class Kinds(Reference):
    """One table for each (policy, style). About a third of them share a feature with another."""

    def __init__(self, seed, combinations):
        random, tables = np.random.default_rng(seed), []
        for number, (policy, style) in enumerate(combinations):
            features = [f"f{number}"]
            if number and random.random() < 0.35:
                features.append(f"f{random.integers(number)}")
            tables.append(random_table(random, f"t{number}", features, policy, style))
        super().__init__(tables, seed=seed)
        self.known_ids = [*random.integers(-(2**63), 2**63 - 1, size=30).tolist(), 0, 1, 2]
        self.id_maps = {t.name: self._id_map(random, t) for t in tables if t.ids == "zch"}

    def _id_map(self, random, table):
        rows = table.num_embeddings
        known = sorted(random.permutation(self.known_ids)[: rows - 1].tolist())
        raw_ids = np.array(known + [2**63 - 1] * (rows - len(known)))
        return IdMap(raw_ids, np.append(random.permutation(rows - 1), rows - 1))

    def write(self, path):
        write_model(path, self.schema, self.source, self.id_maps)
        return path

    def lookup(self, random, batch_size, is_variable, share_of_keys=1.0):
        lookup = Lookup({}, {}, {})
        keys = random.permutation(list(self.schema.tables_of)).tolist()
        for key in keys[: max(1, int(share_of_keys * len(keys)))]:
            exact = [t.num_embeddings for t in self.schema.tables_of[key] if t.ids == "exact"]
            pool = range(min(exact)) if exact else [*range(45), *self.known_ids, *EDGES]
            count = int(random.choice([1, 2, batch_size])) if is_variable else batch_size
            lengths = random.integers(LONGEST + 1, size=count)
            lookup.features[key] = [
                [pool[at] for at in random.integers(len(pool), size=n)] for n in lengths
            ]
            if self.schema.takes_weights(key):
                lookup.weights[key] = [random.normal(size=n).astype("f").tolist() for n in lengths]
            if is_variable:
                lookup.inverse[key] = random.integers(count, size=batch_size).tolist()
        return lookup

    def expected(self, lookup):
        """The pooled outputs, and the sequence outputs as (values, lengths), in model order."""
        pooled, sequences = {}, {}
        for output in self.schema.outputs:
            if (key := output.feature) not in lookup.features:
                continue
            table, bags = output.table, lookup.features[key]
            weights = lookup.weights[key] if table.is_weighted else bags
            rows = [self._rows(table, bag) for bag in bags]
            kept = {key: [[row for row in bag if row is not None] for bag in rows]}
            weights = [
                [weight for weight, row in zip(*pair, strict=True) if row is not None]
                for pair in zip(weights, rows, strict=True)
            ]
            if table.pooling == "none":
                sequences[output.name] = self._sequence(table, key, make_kjt(kept))
            else:
                kjt = variable_kjt(
                    kept, {key: weights} if table.is_weighted else None, lookup.inverse
                )
                pooled[output.name] = self._module(table, key)(kjt).values().detach().numpy()
        return pooled, sequences

    def _rows(self, table, ids):
        count = table.num_embeddings
        if table.ids == "zch":
            return self._remap(table, ids)
        return [
            {
                "exact": each,
                "skip": each if 0 <= each < count else None,
                "modulo": each % count,
                "modulo_unsigned": each % 2**64 % count,
            }[table.ids]
            for each in ids
        ]

    def _remap(self, table, ids):
        module = MCHManagedCollisionModule(
            table.num_embeddings, torch.device("cpu"), DistanceLFU_EvictionPolicy(), 1
        )
        raw_ids, rows = map(torch.from_numpy, self.id_maps[table.name])
        module._mch_sorted_raw_ids.copy_(raw_ids)
        module._mch_remapped_ids_mapping.copy_(rows)
        bag = JaggedTensor(torch.tensor(ids, dtype=torch.int64), lengths=torch.tensor([len(ids)]))
        return module.eval().remap({"": bag})[""].values().tolist()

    def _module(self, table, key):
        positions = (
            table.position_weights and table.position_weights[table.feature_names.index(key)]
        )
        alone = replace(table, feature_names=(key,), position_weights=())
        ebc = make_ebc([alone], self.rows, table.is_weighted or bool(positions))
        if not positions:
            return ebc
        processor = PositionWeightedModuleCollection({key: len(positions)})
        processor.position_weights[key].data.copy_(torch.tensor(positions))
        weighted = FeatureProcessedEmbeddingBagCollection(ebc, processor)

        def forward(kjt):
            # The processor drops inverse indices, so they are applied after it.
            inverse = kjt.inverse_indices_or_none()
            pooled = weighted(KeyedJaggedTensor([key], kjt.values(), lengths=kjt.lengths()))
            values = pooled.values() if inverse is None else pooled.values()[inverse[1][0]]
            return type(pooled)(pooled.keys(), pooled.length_per_key(), values)

        return forward

    def _sequence(self, table, key, kjt):
        config = EmbeddingConfig(
            table.num_embeddings, table.embedding_dim, "t", feature_names=[key]
        )
        collection = EmbeddingCollection([config])
        collection.load_state_dict({"embeddings.t.weight": torch.from_numpy(self.rows[table.name])})
        result = collection(kjt)[key]
        return result.values().detach().numpy(), result.lengths().tolist()
