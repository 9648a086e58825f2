"""Real keys for a synthetic load. Made-up ones would all be unknown, and read no row."""

from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import InvalidRequest
from shardbag.local.fetch import ask_for, count_keys, distinct_pieces
from shardbag.local.receivers import PieceRange
from shardbag.local.source import RowSource
from shardbag.model.keys import unmix
from shardbag.model.model import Model
from shardbag.model.schema import Table
from shardbag.v1.copies_pb2 import ROWS_WANTED_KEYS

Keys = NDArray[np.int64]

MOST_KEYS = 2**20
_KEYS_A_CALL = 2**16


async def sample_keys(source: RowSource, model: Model) -> dict[str, Keys]:
    """For each feature of a keyed table, about `MOST_KEYS` of its keys, or all of them."""
    tables = [table for table in model.tables if table.keyed]
    counts = await count_keys(source, model, tables)
    sampled = {}
    for feature, own in model.schema.tables_of.items():
        if keyed := [table for table in own if table.keyed]:
            sampled[feature] = await _keys_of(source, model, keyed, counts)
            if not len(sampled[feature]):
                raise InvalidRequest(f"feature {feature!r} has no keys to look up yet")
    return sampled


async def _keys_of(
    source: RowSource, model: Model, tables: Sequence[Table], counts: Mapping[str, int]
) -> Keys:
    """Keys that all the tables have. Each is asked for the same parts of the mix's range."""
    span, most = tables[0].span, max(counts.get(table.name, MOST_KEYS) for table in tables)
    parts = most // _KEYS_A_CALL + 1
    edges = list(pairwise(span * at // parts for at in range(parts + 1)))
    chosen, found = edges[:: -(-most // MOST_KEYS) or 1], []
    for table in tables:
        replies = []
        for piece in distinct_pieces(model, table.name):
            for low, high in chosen:
                start, stop = max(low - piece.start, 0), min(high, piece.stop) - piece.start
                if start < stop:
                    asked = [PieceRange(piece, start, stop, 0)]
                    replies.append((await ask_for(source, model, asked, ROWS_WANTED_KEYS)).data)
        found.append(unmix(np.frombuffer(b"".join(replies), "<u8")))
    # In a fixed random order, or a load's hot keys would all lie on one shard.
    return np.random.default_rng(0).permutation(reduce(np.intersect1d, found))
