"""Measures, from a sample of requests, how often each table is read and where."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import InvalidRequest
from shardbag.base.jagged import Integers
from shardbag.model.id_policy import SKIPPED
from shardbag.model.schema import Schema, Table
from shardbag.request.batch import JaggedBatch

# A table's traffic is kept in steps of this part of the sampled ids, however large the table.
STEPS = 64
# Imagined lookups, spread evenly over the rows. They outweigh a tiny sample, and fade in a large
# one, so rows that were not seen never look free.
EVEN_LOOKUPS = 64


@dataclass
class _Seen:
    """One feature in the sample."""

    samples: int = 0
    ids: list[Integers] = field(default_factory=list)


def with_traffic(schema: Schema, batches: Iterable[JaggedBatch]) -> Schema:
    """Set each table's `ids_per_bag` and `traffic`, unless the sample has none of its features.

    Features that the model lacks are passed over, since a config may serve only some tables.
    """
    seen: dict[str, _Seen] = defaultdict(_Seen)
    for batch in batches:
        if not batch.batch_size:
            continue
        bounds = batch._key_bounds().tolist()
        for key, (start, stop) in zip(batch.keys, pairwise(bounds), strict=True):
            # A bag that samples share is read once, so it counts as a part of a bag for each.
            seen[key].samples += batch.batch_size
            seen[key].ids.append(batch.values[start:stop])
    if schema.tables and not seen.keys() & schema.tables_of.keys():
        raise InvalidRequest(
            f"the sampled requests have the features {list(seen)!r:.200}, "
            f"and none of the model's: {list(schema.tables_of)!r:.200}"
        )
    return Schema(tuple(_measured(table, seen) for table in schema.tables))


def _measured(table: Table, seen: dict[str, _Seen]) -> Table:
    features = [name for name in table.feature_names if name in seen]
    if not features:
        return table
    rows = np.concatenate([_rows(table, name, seen[name]) for name in features])
    ids_per_bag = max(len(rows), 1) / sum(seen[name].samples for name in features)
    # Traffic only says where to cut rows. The mix spreads a keyed table's.
    has_row_ranges = table.id_policy.can_be_cut and not table.keyed
    traffic = _points(np.sort(rows), table.num_embeddings) if has_row_ranges else ()
    return replace(table, ids_per_bag=float(f"{ids_per_bag:.4g}"), traffic=traffic)


def _rows(table: Table, feature: str, seen: _Seen) -> Integers:
    ids = np.concatenate(seen.ids, dtype=np.int64)
    if (policy := table.id_policy).takes_any_id:
        rows = policy.rows_of(ids, table.num_embeddings)
        return rows.compress(rows != SKIPPED) if policy.drops_ids else rows
    if len(outside := ids[(ids < 0) | (ids >= table.num_embeddings)]):
        raise InvalidRequest(
            f"the sampled requests give feature {feature!r} the id {outside[0]}, which is outside "
            f"table {table.name!r} with its {table.num_embeddings} rows"
        )
    return ids


def _points(rows: Integers, num_rows: int) -> tuple[tuple[int, float], ...]:
    """Quantiles of the sorted rows. A row that is hot by itself gets a point on both sides."""
    if not len(rows):
        return ()
    marks = rows[np.arange(STEPS) * len(rows) // STEPS].astype(np.int64)
    counts = rows.searchsorted(marks, "right") - rows.searchsorted(marks)
    hot = marks[counts * STEPS * 2 >= len(rows)]
    edges: NDArray[np.int64] = np.unique(np.concatenate([marks, hot + 1, [int(rows[-1]) + 1]]))
    edges = edges[(edges > 0) & (edges < num_rows)]
    shares = (rows.searchsorted(edges) + EVEN_LOOKUPS * (edges / num_rows)) / (
        len(rows) + EVEN_LOOKUPS
    )
    return tuple(zip(edges.tolist(), shares.tolist(), strict=True))
