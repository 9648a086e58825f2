"""Small models, random requests, and a plain reference. Needs only the base dependencies."""

import numpy as np

from shardbag.model.schema import Schema, Table
from shardbag.store.packing import pack_rows, unpack_rows
from shardbag.store.write import write_model


def counting_rows(table):
    """Every column of row i holds i + 1."""
    column = np.arange(1, table.num_embeddings + 1, dtype=np.float32)[:, None]
    return column.repeat(table.embedding_dim, axis=1)


class Reference:
    """A model in memory, pooled one bag at a time in float64."""

    def __init__(self, tables, rows=None, seed=0):
        self.schema = Schema(tuple(tables))
        random = np.random.default_rng(seed)
        rows = rows or (lambda t: random.standard_normal((t.num_embeddings, t.embedding_dim), "f"))
        self.source = {table.name: rows(table) for table in tables}
        self.rows = {
            t.name: unpack_rows(pack_rows(self.source[t.name], t.dtype), t.dtype, t.embedding_dim)
            for t in tables
        }

    def write(self, path):
        write_model(path, self.schema, self.source)
        return path

    def request(self, random, batch_size, keys=None, longest=4):
        """Random features and weights, as `Client.lookup` takes them."""
        features, weights = {}, {}
        for key in self.schema.tables_of if keys is None else keys:
            rows = min(table.num_embeddings for table in self.schema.tables_of[key])
            lengths = random.integers(longest + 1, size=batch_size)
            features[key] = [random.integers(rows, size=length).tolist() for length in lengths]
            if self.schema.takes_weights(key):
                weights[key] = [random.normal(size=n).astype("f").tolist() for n in lengths]
        return features, weights

    def outputs(self, features, weights=None):
        pooled = {}
        for output in self.schema.outputs:
            if (bags := features.get(output.feature)) is None:
                continue
            table, rows = output.table, self.rows[output.table.name]
            pooled[output.name] = sums = np.zeros((len(bags), table.embedding_dim))
            for sample, bag in enumerate(bags):
                scale = weights[output.feature][sample] if table.is_weighted else [1] * len(bag)
                sums[sample] = np.array(scale, float) @ rows[np.array(bag, int)]
                sums[sample] /= max(len(bag), 1) if table.pooling == "mean" else 1
        return pooled

    def values(self, features, weights=None):
        return np.concatenate(list(self.outputs(features, weights).values()), axis=1)

    def check(self, pooled, features, weights=None, tolerance=1e-5):
        assert pooled.keys == list(self.outputs(features, weights))
        expected = self.values(features, weights)
        assert pooled.values.shape == expected.shape
        np.testing.assert_allclose(pooled.values, expected, rtol=tolerance, atol=tolerance)


def mixed_model(seed=0):
    """Every placement and pooling. On two shards, "left" and "right" lie on different ones."""
    return Reference(
        [
            Table("left", 300, 8, ("left",), "sum", sharding="table_wise"),
            Table("right", 300, 8, ("right",), "mean", sharding="table_wise"),
            Table("cut", 101, 5, ("cut", "cut_too"), "mean", dtype="int8", sharding="row_wise"),
            Table("copied", 7, 3, ("copied",), "sum", dtype="fp16", sharding="data_parallel"),
            Table("scored", 50, 4, ("scored",), "sum", True, dtype="int4", sharding="row_wise"),
        ],
        seed=seed,
    )
