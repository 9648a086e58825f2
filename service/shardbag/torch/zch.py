"""Exports a ZCH table: with its map or, if it is sharded for training, as a keyed table."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from shardbag.base.errors import error_prefix
from shardbag.model.id_map import IdMap, keys_by_row
from shardbag.model.keyed import Keyed
from shardbag.model.keys import mix
from shardbag.model.schema import Table
from shardbag.store.keyed.sorting import Chunk, KeySorter
from shardbag.store.packing import chunk_ranges, pack_rows
from shardbag.torch.rows import RowIds, RowValues


class RankMap(NamedTuple):
    """One rank's part of a ZCH map. An unsharded model has only one."""

    first_row: int
    id_map: IdMap
    input_hash_size: int

    @classmethod
    def of(cls, remapper: Any) -> "RankMap":
        raw_ids, rows = remapper._mch_sorted_raw_ids, remapper._mch_remapped_ids_mapping
        id_map = IdMap(raw_ids.cpu().numpy(), rows.cpu().numpy())
        return cls(remapper._output_global_offset, id_map, remapper._input_hash_size)


def distinct_parts(maps: Sequence[RankMap]) -> list[RankMap]:
    """In the order of their rows. Where groups of ranks hold copies, the first group's."""
    by_row = {each.first_row: each for each in reversed(maps)}
    return [by_row[row] for row in sorted(by_row)]


def as_keyed(
    table: Table, parts: Sequence[RankMap], read: Callable[[RowIds], RowValues]
) -> tuple[Table, KeySorter]:
    """Each id that a rank would find keeps its row. Any other gets the last row of its rank."""
    cuts, size = (
        [*(part.first_row for part in parts), table.num_embeddings],
        parts[0].input_hash_size,
    )
    joined = IdMap(*map(np.concatenate, zip(*(part.id_map for part in parts), strict=True)))
    with error_prefix(f"table {table.name!r}:"):
        by_row = keys_by_row(joined, cuts, size)

    def chunks() -> Iterator[Chunk]:
        for start, stop in chunk_ranges(table):
            keys, is_used = by_row.in_rows(start, stop)
            rows = read(np.arange(start, stop))
            yield (
                mix(keys),
                pack_rows(rows, table.dtype, table=table.name, first_row=start)[is_used],
            )

    keyed = Keyed.of_sharded_zch(read(np.array(cuts[1:]) - 1), size)
    sorter = KeySorter(table.name, by_row.total, table.row_bytes, chunks)
    return replace(table, ids="keyed", keyed=keyed), sorter
