"""Small models, and a way to read one back as a shard would."""

import numpy as np

from shardbag.core.plan import Piece
from shardbag.core.schema import Schema, Table
from shardbag.store.directory import ModelDirectory
from shardbag.store.packing import unpack_rows
from shardbag.store.rows import map_pieces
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
    directory = ModelDirectory(path)
    manifest = directory.manifest(version) if version else directory.newest()
    pieces = [Piece(t.name, 0, t.num_embeddings, 0) for t in manifest.schema.tables]
    mapped = map_pieces(directory, manifest, pieces)
    return {p.table: piece_rows(manifest, mapped, i, p) for i, p in enumerate(pieces)}


def data_file(path, manifest):
    return path / str(manifest.version) / manifest.data.name


def flip_bit(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)
