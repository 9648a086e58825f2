"""Keyed tables as Python dicts, which the service is compared with."""

from dataclasses import dataclass, field, replace

import numpy as np

import shardbag
from shardbag.model.keys import unmix
from shardbag.store.directory import ModelDirectory
from shardbag.store.keyed.reading import read_keys
from shardbag.store.packing import pack_rows, unpack_rows
from shardbag.store.rows import read_rows

EXTREMES = [0, -1, 2**63 - 1, -(2**63), 2**32]
TEXTS = ["", " ", "7", "é", "e\u0301", "商品", "a\0", "a", "<b>"]


@dataclass
class DictTable:
    """One feature, named as the table is. `universe` has the keys that may come and go."""

    universe: list
    pooling: str = "sum"
    unknown: str = "zeros"
    dtype: str = "fp32"
    sharding: str = "auto"
    is_weighted: bool = False
    dim: int = 4
    rows: dict = field(default_factory=dict)

    @property
    def default_row(self):
        return np.arange(self.dim) - 0.5 if self.unknown == "default" else None

    def stored(self, row):
        return unpack_rows(pack_rows(np.array([row]), self.dtype), self.dtype, self.dim)[0]

    def draw(self, random, count):
        chosen = random.choice(len(self.universe), min(count, len(self.universe)), replace=False)
        return [self.universe[at] for at in chosen]

    def write(self, random, keys):
        values = random.standard_normal((len(keys), self.dim), np.float32)
        self.rows = self.rows | dict(zip(keys, map(self.stored, values), strict=True))
        return keys, values

    def bags(self, random, size, longest):
        pool = list(self.rows) if self.unknown == "error" else self.universe
        lengths = random.integers(longest + 1 if pool else 1, size=size)
        return [[pool[at] for at in random.integers(len(pool) or 1, size=n)] for n in lengths]

    def answer(self, bags, weights=None):
        """Each bag's sum or mean, or its rows."""
        fallback = np.zeros(self.dim) if self.default_row is None else self.stored(self.default_row)
        answers = []
        for bag, scales in zip(bags, weights or [[1] * len(bag) for bag in bags], strict=True):
            rows = [
                scale * self.rows.get(key, fallback).astype(float)
                for key, scale in zip(bag, scales, strict=True)
                if key in self.rows or self.unknown != "skip"
            ]
            rows = np.reshape(rows, (-1, self.dim))
            divisor = max(len(rows), 1) if self.pooling == "mean" else 1
            answers.append(rows if self.pooling == "none" else rows.sum(axis=0) / divisor)
        return answers


def integers(count, seed=0):
    spread = np.random.default_rng(seed).integers(-(2**63), 2**63, count // 2).tolist()
    return EXTREMES + spread + list(range(1, count - len(spread) - len(EXTREMES) + 1))


def strings(count):
    return TEXTS + [f"sku-{number}" for number in range(count - len(TEXTS))]


class DictModel:
    def __init__(self, tables):
        self.tables = tables

    def copy(self):
        return DictModel({name: replace(table) for name, table in self.tables.items()})

    def publish(self, path, random, share=0.5, **options):
        arrays = {}
        for name, table in self.tables.items():
            table.rows = {}
            arrays[name] = table.write(random, table.draw(random, int(share * len(table.universe))))
        settings = "pooling", "unknown", "dtype", "sharding", "is_weighted", "default_row"
        for setting in settings:
            options[setting] = {name: getattr(t, setting) for name, t in self.tables.items()}
        kinds = {name: type(table.universe[0]) for name, table in self.tables.items()}
        key_type = {name: "string" if kind is str else "int64" for name, kind in kinds.items()}
        return shardbag.publish(path, arrays, key_type=key_type, **options)

    def update(self, path, random, most=12):
        """Inserts, replacements and deletes, of keys that are there and of some that are not."""
        written, deleted = {}, {}
        for name, table in self.tables.items():
            keys = table.draw(random, random.integers(most + 1) * (random.random() < 0.8))
            cut = random.integers(len(keys) + 1)
            written[name], deleted[name] = table.write(random, keys[:cut]), keys[cut:]
            table.rows = {key: row for key, row in table.rows.items() if key not in deleted[name]}
        return shardbag.publish_update(path, written, delete=deleted)

    def request(self, random, size, longest=4):
        features = {name: table.bags(random, size, longest) for name, table in self.tables.items()}
        weights = {
            name: [random.normal(size=len(bag)).astype("f").tolist() for bag in features[name]]
            for name, table in self.tables.items()
            if table.is_weighted
        }
        return features, weights

    def check(self, pooled, features, weights=None, tolerance=1e-5):
        unknown = {}
        for name, bags in features.items():
            table = self.tables[name]
            expected = table.answer(bags, (weights or {}).get(name))
            if table.pooling == "none":
                values, lengths = pooled.sequences[name]
                assert list(lengths) == list(map(len, expected)), name
                values, expected = np.reshape(values, (-1, table.dim)), np.concatenate(expected)
            else:
                values = pooled[name]
            np.testing.assert_allclose(values, expected, tolerance, tolerance, err_msg=name)
            unknown[name] = sum(key not in table.rows for bag in bags for key in bag)
        assert pooled.unknown == {name: count for name, count in unknown.items() if count}


def every_kind(keys=60):
    """Each policy in each style of pooling, with dtypes, layouts and key types in turn."""
    dtypes, layouts = ["fp32", "fp16", "int8", "int4"], ["row_wise", "table_wise", "data_parallel"]
    tables = {}
    for row, unknown in enumerate(["error", "zeros", "skip", "default"]):
        for column, style in enumerate(["sum", "mean", "weighted", "none"]):
            tables[f"{unknown}_{style}"] = DictTable(
                strings(keys) if (row + column // 2) % 2 else integers(keys),
                pooling=style.replace("weighted", "sum"),
                unknown=unknown,
                dtype=dtypes[(row + column) % 4],
                sharding=layouts[(row + 2 * column) % 3],
                is_weighted=style == "weighted",
                dim=(16, 5)[row == column],
            )
    return DictModel(tables)


def stored_table(path, name):
    """A keyed table of the newest version, which is a full one: each key's values."""
    manifest = (directory := ModelDirectory(path)).newest()
    table = manifest.schema.by_name[name]
    keys = [key for chunk in read_keys(directory, manifest, name) for key in unmix(chunk).tolist()]
    chunks = read_rows(directory, manifest, name)
    rows = [
        row for c in chunks for row in unpack_rows(c, table.dtype, table.embedding_dim).tolist()
    ]
    return dict(zip(keys, rows, strict=True))
