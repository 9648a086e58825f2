"""Chooses the bags to look up."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardbag.checkpoints.sources import Source
from shardbag.model.id_map import IdMap
from shardbag.model.keys import key_span, mix, unmix
from shardbag.model.plan import Piece
from shardbag.request.batch import JaggedBatch

Int64s = NDArray[np.int64]
_INT64 = np.iinfo(np.int64)
# Keeps each call within a router's default limits, and this process small.
_MAX_BAGS, _MAX_VALUES = 4096, 2**22


class Probe(NamedTuple):
    """Bags of one feature to look up, as a caller sends them. `lengths` sums to `len(ids)`."""

    feature: str
    ids: Int64s
    lengths: Int64s


def probe_bags(
    source: Source, keys: Int64s, pieces: Sequence[Piece], count: int, random: np.random.Generator
) -> Iterator[Probe]:
    """For each feature: chosen rows alone, then in bags of several, which show the pooling.

    `pieces` are the table's own, and `keys` are all those of a keyed table's source.
    """
    table = source.table
    if source.id_map:
        ids = _mapped_ids(source.id_map, count, random)
    elif table.keyed:
        ids = _chosen_keys(keys, pieces, count, random)
    else:
        spans = sorted({(piece.start, piece.stop) for piece in pieces})
        ids = np.concatenate([_ends_and_random(*span, count, random) for span in spans])
    if table.id_policy.takes_any_id and not (table.keyed and table.keyed.unknown == "error"):
        edges = [-1, table.num_embeddings, _INT64.min, _INT64.max]
        raw = random.integers(_INT64.min, _INT64.max, 16)
        ids = np.concatenate([ids, np.array(edges, np.int64), raw])
    for feature in table.feature_names:
        limit = len(table.position_weights_of(feature))
        several = np.minimum([0, 2, 2, 3, 5, limit or 8], (limit or 8) if len(ids) else 0)
        lengths = np.concatenate([np.ones(len(ids), np.int64), several])
        yield Probe(feature, np.concatenate([ids, random.choice(ids, several.sum())]), lengths)


def bags_by_feature(requests: Sequence[JaggedBatch]) -> dict[str, Probe]:
    """For each feature that the requests have, all of its bags."""
    found: dict[str, list[JaggedBatch]] = {}
    for request in requests:
        for key, part in zip(request.keys, request.split([1] * len(request.keys)), strict=True):
            found.setdefault(key, []).append(part)
    return {
        feature: Probe(
            feature,
            np.concatenate([part.values for part in parts], dtype=np.int64),
            np.concatenate([part.lengths for part in parts], dtype=np.int64),
        )
        for feature, parts in found.items()
    }


def in_calls(bags: Probe, dim: int) -> Iterator[Probe]:
    offsets = np.concatenate([[0], bags.lengths.cumsum()])
    # A bag costs a row for each id, and one for its result.
    cost = (offsets[:-1] + np.arange(len(bags.lengths))) * max(dim, _MAX_VALUES // _MAX_BAGS)
    cuts = np.flatnonzero(np.diff(cost // _MAX_VALUES, prepend=-1))
    for start, stop in pairwise([*cuts, len(bags.lengths)]):
        ids = bags.ids[offsets[start] : offsets[stop]]
        yield Probe(bags.feature, ids, bags.lengths[start:stop])


def _ends_and_random(start: int, stop: int, count: int, random: np.random.Generator) -> Int64s:
    drawn = start + random.choice(stop - start, min(count, stop - start), replace=False)
    return np.union1d(np.array([start, stop - 1], np.int64), drawn)


def _chosen_keys(
    keys: Int64s, pieces: Sequence[Piece], count: int, random: np.random.Generator
) -> Int64s:
    """The first and the last that each piece stores, and some between."""
    mixed = np.sort(mix(keys))
    spans = [key_span(mixed, piece.start, piece.stop) for piece in pieces]
    chosen = [_ends_and_random(s.start, s.stop, count, random) for s in spans if s.start < s.stop]
    return unmix(mixed[np.unique(np.concatenate(chosen))]) if chosen else keys


def _mapped_ids(id_map: IdMap, count: int, random: np.random.Generator) -> Int64s:
    """TorchRec fills the end of the map, its unused slots, with the largest id."""
    used = max(int(id_map.raw_ids.searchsorted(_INT64.max)), 1)
    return id_map.raw_ids[_ends_and_random(0, used, count, random)]
