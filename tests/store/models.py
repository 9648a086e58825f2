"""Small models, and a way to read one back as a shard would."""

import numpy as np

from shardbag.model.plan import Piece
from shardbag.model.schema import Schema, Table
from shardbag.store.arrays.update import publish_update
from shardbag.store.directory import ModelDirectory
from shardbag.store.packing import unpack_rows
from shardbag.store.rows import map_pieces
from shardbag.store.updates import read_update
from shardbag.store.write import write_model


def table(name, rows=5, dim=3, **options):
    return Table(name, rows, dim, (name,), "sum", **options)


def write(path, *tables, seed=0):
    """Publish random rows, and return the manifest with them."""
    rng = np.random.default_rng(seed)
    rows = {
        t.name: rng.standard_normal((t.num_embeddings, t.embedding_dim), np.float32) for t in tables
    }
    return write_model(path, Schema(tables), rows), rows


def piece_rows(manifest, mapped, index, piece):
    stored = manifest.schema.by_name[piece.table]
    packed = mapped.buffer[mapped.offsets[index] :][: piece.rows * stored.row_bytes]
    return unpack_rows(packed.reshape(piece.rows, -1), stored.dtype, stored.embedding_dim)


def read_back(path, version=None):
    """Every table of a version, with its row updates applied."""
    directory = ModelDirectory(path)
    base, *updates = directory.chain(version or directory.newest().version)
    pieces = [Piece(t.name, 0, t.num_embeddings, 0) for t in base.schema.tables]
    mapped = map_pieces(directory, base, pieces)
    values = {p.table: piece_rows(base, mapped, i, p) for i, p in enumerate(pieces)}
    for update in updates:
        for name, (ids, rows, _) in read_update(directory, update).items():
            stored = base.schema.by_name[name]
            values[name][ids] = unpack_rows(rows, stored.dtype, stored.embedding_dim)
    return values


def set_row(path, row, value, name="a"):
    """Publish one row of a table of the default dim."""
    return publish_update(path, {name: ([row], np.full((1, 3), value, np.float32))})


def write_zeros(path, rows=5):
    return write_model(path, Schema((table("a", rows),)), {"a": np.zeros((rows, 3), np.float32)})


def column(path, version=None):
    return read_back(path, version)["a"][:, 0].tolist()


def just_before(monkeypatch, owner, method, action):
    """Lets `action` win a race with the next call of a real method."""
    real = getattr(owner, method)

    def late(*arguments):
        monkeypatch.setattr(owner, method, real)
        action()
        return real(*arguments)

    monkeypatch.setattr(owner, method, late)


def data_file(path, manifest):
    return path / manifest.data_path


def flip_bit(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)
