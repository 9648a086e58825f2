"""A model as plain data, and what a lookup in it must give. It shares no code with shardbag."""

import json
from itertools import cycle, islice

import numpy as np
from safetensors.numpy import save_file

_DEFAULTS = {"pooling": "sum", "is_weighted": False, "dtype": "fp32", "ids": "exact"}
# What a checkpoint holds, and a config does not.
_STATE = ("id_map", "position_weights")
_OUTSIDE = [-1, 2**63 - 1, -(2**63), 2**32 + 3]


def table(name, dim, rows=10, **options):
    """A table's config. It may also have an `id_map` of [raw id, row], or `position_weights`."""
    shape = {"num_embeddings": rows, "embedding_dim": dim}
    return {"name": name, **shape, "feature_names": [name], **_DEFAULTS, **options}


_ID_MAP = [[-(2**62), 4], [-5, 8], [0, 1], [3, 7], [7, 0], [99, 2], [2**31, 6], [2**40, 3]]
CUT = table("cut", 5, feature_names=["cut", "shared"], dtype="int8", sharding="row_wise")
ZCH = table("zch", 2, ids="zch", dtype="fp16", id_map=[*_ID_MAP, [2**62, 5], [2**63 - 1, 9]])
POSITIONS = table("positions", 2, sharding="row_wise", position_weights=[2.0, -0.5, 0.25])
EVERY_KIND = [
    CUT,
    table("scored", 3, is_weighted=True, dtype="int4", sharding="row_wise"),
    table("copied", 9, feature_names=["shared"], pooling="mean", sharding="data_parallel"),
    table("skip", 3, pooling="mean", dtype="fp16", ids="skip", sharding="row_wise"),
    table("modulo", 13, pooling="mean", dtype="int8", ids="modulo", sharding="table_wise"),
    table("unsigned", 25, dtype="int4", ids="modulo_unsigned"),
    table("sequence", 16, pooling="none", dtype="int8", ids="skip", sharding="row_wise"),
    ZCH,
    POSITIONS,
]


def storable_rows(random, table, count):
    """Rows that the table's dtype holds exactly, so that no rounding need be modelled."""
    top = 15 if table["dtype"] == "int4" else 255
    codes = random.integers(top, size=(count, table["embedding_dim"]))
    if table["dtype"] in ("int8", "int4"):
        codes[:, :2] = 0, top
    scale, bias = random.choice([0.5, 2], (count, 1)), random.integers(-99, 99, (count, 1))
    return (codes * scale + bias).astype(np.float32)


class Reference:
    """One version of a model. It pools one id at a time, in float64."""

    def __init__(self, tables, rows):
        self.tables = tables
        self.rows = {name: np.array(values, np.float32) for name, values in rows.items()}

    @classmethod
    def random(cls, tables, seed):
        random = np.random.default_rng(seed)
        rows = {t["name"]: storable_rows(random, t, t["num_embeddings"]) for t in tables}
        return cls(tables, rows)

    def updated(self, seed):
        """A row update of both ends of each table that takes one, and the version it gives."""
        random, update = np.random.default_rng(seed), {}
        after = Reference(self.tables, self.rows)
        for table in self.tables:
            if table["ids"] != "zch":
                ids = [table["num_embeddings"] - 1 - seed % 2, seed % 2]
                after.rows[table["name"]][ids] = rows = storable_rows(random, table, 2)
                update[table["name"]] = ids, rows
        return update, after

    def import_arguments(self, folder):
        """Saves a checkpoint with TorchRec's names, and its config."""
        tensors = {}
        for table in self.tables:
            name, owner = table["name"], ""
            if "id_map" in table:
                owner = f"{name}._embedding_module."
                module = f"{name}._managed_collision_collection._managed_collision_modules.{name}"
                raw_ids, rows = np.array(table["id_map"]).T.copy()
                tensors[f"{module}._mch_sorted_raw_ids"] = raw_ids
                tensors[f"{module}._mch_remapped_ids_mapping"] = rows
            if "position_weights" in table:
                owner = f"{name}._embedding_bag_collection."
                weights = np.array(table["position_weights"], np.float32)
                tensors[f"{name}._feature_processors.position_weights.{name}"] = weights
            tensors[f"{owner}embedding_bags.{name}.weight"] = self.rows[name]
        save_file(tensors, folder / "model.safetensors")
        entries = [{k: v for k, v in t.items() if k not in _STATE} for t in self.tables]
        (folder / "tables.json").write_text(json.dumps({"tables": entries}))
        return [f"--config={folder / 'tables.json'}", folder / "model.safetensors"]

    def request(self, keys=None, batch_size=16):
        """Arguments of `lookup` that read every row, and ids outside the tables that take them."""
        features, weights = {}, {}
        for key in keys or dict.fromkeys(k for t in self.tables for k in t["feature_names"]):
            tables = self._tables_of(key)
            ids = list(range(min(t["num_embeddings"] for t in tables)))
            ids += [raw_id for t in tables for raw_id, _ in t.get("id_map", ())]
            ids += [] if any(t["ids"] == "exact" for t in tables) else _OUTSIDE
            endless, lengths = cycle(ids[::2] + ids[1::2]), islice(cycle([1, 3, 0, 2]), batch_size)
            features[key] = bags = [list(islice(endless, length)) for length in lengths]
            if any(t["is_weighted"] for t in tables):
                weights[key] = [[0.5, -2.0, 3.0][: len(bag)] for bag in bags]
        return {"features": features, "weights": weights or None}

    def answer(self, request):
        """The pooled outputs in model order, and the sequences."""
        pooled, sequences = {}, {}
        for table in sorted(self.tables, key=lambda table: table["is_weighted"]):
            for key in table["feature_names"]:
                if key not in request["features"]:
                    continue
                name = key if len(self._tables_of(key)) == 1 else f"{key}@{table['name']}"
                bags = [self._vectors(table, bag) for bag in request["features"][key]]
                if table["pooling"] == "none":
                    sequences[name] = np.concatenate(bags), [len(bag) for bag in bags]
                    continue
                weights = request["weights"][key] if table["is_weighted"] else [None] * len(bags)
                sums = np.array([_pool(table, *pair) for pair in zip(bags, weights, strict=True)])
                pooled[name] = sums[request.get("inverse_indices", {}).get(key, slice(None))]
        return pooled, sequences

    def check(self, answers, request, version):
        """`answers` are from `user.lookup`, each under a name that says who gave it."""
        pooled, sequences = self.answer(request)
        dtype = np.float16 if request.get("dtype") == "fp16" else np.float32
        assert answers
        for who, answer in answers.items():
            assert "error" not in answer, f"{who}: {answer}"
            assert (answer["version"], answer["missing"]) == (version, []), who
            assert list(answer["pooled"]) == list(pooled), who
            assert answer["sequences"].keys() == sequences.keys(), who
            for name, values in pooled.items():
                _assert_close(answer["pooled"][name], values.astype(dtype), f"{who}: {name}")
            for name, (values, lengths) in sequences.items():
                _assert_close(answer["sequences"][name][0], values.astype(dtype), f"{who}: {name}")
                assert answer["sequences"][name][1].tolist() == lengths, f"{who}: {name}"

    def _tables_of(self, key):
        return [table for table in self.tables if key in table["feature_names"]]

    def _vectors(self, table, bag):
        count = table["num_embeddings"]
        match table["ids"]:
            case "skip":
                bag = [each for each in bag if 0 <= each < count]
            case "modulo":
                bag = [each % count for each in bag]
            case "modulo_unsigned":
                bag = [each % 2**64 % count for each in bag]
            case "zch":
                bag = [dict(table["id_map"]).get(each, count - 1) for each in bag]
        return self.rows[table["name"]][bag].astype(np.float64)


def _pool(table, vectors, weights):
    weights = weights or table.get("position_weights") or [1] * len(vectors)
    total = np.array(weights[: len(vectors)], np.float64) @ vectors
    return total / max(len(vectors), 1) if table["pooling"] == "mean" else total


def _assert_close(actual, expected, what):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), what
    if not np.array_equal(actual, expected):  # Only a mean is rounded, and this is quicker.
        np.testing.assert_allclose(actual, expected, rtol=1e-6, err_msg=what)
