"""Finds changed rows by a checksum of each, so it does not matter what changed them."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardbag.model.schema import Table
from shardbag.store.directory import ModelDirectory
from shardbag.store.manifest import Manifest
from shardbag.store.packing import chunk_ranges, pack_rows
from shardbag.store.rows import read_rows
from shardbag.store.updates import read_update
from shardbag.torch.rows import LocalRows, Rectangle, RowIds, RowValues

Checksums = NDArray[np.int64]

# Small enough for a chunk to stay in the CPU's cache.
_CHUNK_VALUES = 2**17


class RowChecksums:
    """The checksums of the rows that this rank holds, at one moment: 8 bytes a row."""

    def __init__(self, local: LocalRows) -> None:
        self._tables: dict[str, dict[Rectangle, Checksums]] = {
            name: {rect: _of_rows(local.tensors[name, rect]) for rect in held.rects}
            for name, held in local.held.items()
        }

    def changed_since(self, earlier: "RowChecksums", table: str) -> RowIds:
        """A rectangle that has come to this rank meanwhile counts as changed."""
        changed, before = [np.empty(0, np.int64)], earlier._tables[table]
        for rect, now in self._tables[table].items():
            rows = np.flatnonzero(now != before[rect]) if rect in before else np.arange(len(now))
            changed.append(rect.row + rows)
        return np.concatenate(changed)


def differing_rows(
    directory: ModelDirectory,
    chain: Sequence[Manifest],
    names: Sequence[str],
    read: Callable[[Table, RowIds], RowValues],
) -> dict[str, RowIds]:
    """The rows of these tables that the last version of `chain` has otherwise than `read` gives."""
    base = chain[0]
    stored = {
        name: np.concatenate(list(map(_of_packed, read_rows(directory, base, name))))
        for name in names
    }
    for manifest in chain[1:]:
        for name, (ids, packed, _) in read_update(directory, manifest).items():
            if name in stored:
                stored[name][ids] = _of_packed(packed)

    def differing(table: Table) -> Iterator[RowIds]:
        for start, stop in chunk_ranges(table):
            ids = np.arange(start, stop)
            packed = pack_rows(read(table, ids), table.dtype, table=table.name, first_row=start)
            yield ids[_of_packed(packed) != stored[table.name][start:stop]]

    return {name: np.concatenate(list(differing(base.schema.by_name[name]))) for name in names}


def _of_packed(packed: NDArray[np.uint8]) -> Checksums:
    return _of_words(packed.view(np.int32))


def _of_rows(rows: Tensor) -> Checksums:
    """Of the float32 values that would be published. An accelerator sums its own rows."""
    chunks = torch.split(rows, max(1, _CHUNK_VALUES // rows.shape[1]))
    words = (chunk.float().view(torch.int32) for chunk in chunks)
    if rows.is_cpu:
        return np.concatenate([_of_words(each.numpy()) for each in words])
    keys = torch.tensor(_keys(rows.shape[1]), device=rows.device)
    return torch.cat([(each * keys).sum(1) for each in words]).cpu().numpy()


def _of_words(words: NDArray[np.int32]) -> Checksums:
    """A random linear hash modulo 2^64. It misses a change with a chance of 2^-32 at most."""
    sums: Checksums = np.einsum("ij,j->i", words, _keys(words.shape[1]))
    return sums


@lru_cache
def _keys(count: int) -> NDArray[np.int64]:
    # Odd, so that a change of one value always shows.
    return np.random.default_rng(0).integers(-(2**63), 2**63, count, np.int64) | 1
