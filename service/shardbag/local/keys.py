"""Finds a request's keys in the copies of keyed tables.

That is done before the request is sent, so that it can tell the router how many were unknown.
"""

from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardbag import native
from shardbag.base.jagged import count_by_bag, offsets_of
from shardbag.local.copy import Copy
from shardbag.model.schema import Schema
from shardbag.request.batch import JaggedBatch
from shardbag.request.pooled import UnknownKeys
from shardbag.request.request import Request, Signature


class FoundRows(NamedTuple):
    """A request's bags for the copies, with rows in place of keys, and without skipped ones."""

    parts: list[JaggedBatch]
    unknown: UnknownKeys


class _Lookup(NamedTuple):
    output: str
    key: int
    copy: Copy


class KeyFinder:
    """For requests of one signature. They are not checked yet, and it refuses none itself."""

    def __init__(self, schema: Schema, by_table: Mapping[str, Copy], signature: Signature) -> None:
        asked = {
            name: (part, key)
            for part, keys in enumerate(signature.keys)
            for key, name in enumerate(keys)
        }
        only, by_part = signature.options.tables, defaultdict[int, list[_Lookup]](list)
        for output in schema.outputs:
            copy = by_table.get(output.table.name)
            is_wanted = output.feature in asked and (only is None or output.table.name in only)
            if copy is not None and copy.key_index is not None and is_wanted:
                part, key = asked[output.feature]
                by_part[part].append(_Lookup(output.name, key, copy))
        self._parts = [_PartFinder(part, lookups) for part, lookups in by_part.items()]
        self.places = {
            lookup.output: (part, key)
            for part, lookups in enumerate(by_part.values())
            for key, lookup in enumerate(lookups)
        }
        """For each output, its part and key in `FoundRows.parts`."""

    def find(self, request: Request) -> FoundRows | None:
        """None for a request that seems bad. The shards then have the last word on it."""
        found = FoundRows([], {})
        try:
            return found if all(part.add_to(found, request) for part in self._parts) else None
        except ValueError:  # The caller has changed its arrays.
            return None


class _PartFinder:
    def __init__(self, part: int, lookups: list[_Lookup]) -> None:
        self._part, self._lookups = part, lookups
        self._names = tuple(lookup.output for lookup in lookups)
        self._indexes = [lookup.copy.key_index for lookup in lookups if lookup.copy.key_index]
        self._keys = np.array([lookup.key for lookup in lookups])
        self._picks = np.array([(lookup.key, 0, native.ALL_ROWS) for lookup in lookups])

    def add_to(self, found: FoundRows, request: Request) -> bool:
        """False if a table that refuses unknown keys lacks one."""
        source = request.parts[self._part]
        offsets, size = source.offsets, source.batch_size
        bounds = offsets_of(offsets[(self._keys + 1) * size] - offsets[self._keys * size])
        keys, lengths = np.empty(bounds[-1], np.int64), np.empty(len(self._keys) * size, np.int32)
        weights = None if source.weights is None else np.empty(len(keys), np.float32)
        out = keys, lengths, weights
        native.take_bags(source.values, offsets, source.weights, self._picks, out)
        native.mix_keys(keys, keys)
        rows = np.full(len(keys), native.NOT_FOUND, np.int32)
        batch = JaggedBatch._unchecked(self._names, rows, lengths, weights, size)
        if native.find_keys(self._indexes, keys, bounds, rows):
            is_unknown = rows == native.NOT_FOUND
            in_bags = count_by_bag(is_unknown, lengths).reshape(len(self._keys), size)
            spans = list(pairwise(bounds.tolist()))
            for at in np.flatnonzero(in_bags.any(axis=1)).tolist():
                (name, _, copy), own = self._lookups[at], slice(*spans[at])
                if not (keyed := copy.table.keyed) or keyed.unknown == "error":
                    return False
                found.unknown[name], lacking = in_bags[at], is_unknown[own]
                if keyed.unknown != "skip":
                    fallback = keyed.fallback_of(keys[own][lacking].view(np.uint64))
                    rows[own][lacking] = len(self._indexes[at].keys) + fallback
            if len(kept := np.flatnonzero(rows != native.NOT_FOUND)) < len(rows):
                batch = batch._keep(kept)
        found.parts.append(batch)
        return True
