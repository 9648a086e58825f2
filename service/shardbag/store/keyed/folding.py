"""A keyed table as of any version: a full version's rows with the later changes folded in."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from shardbag.model.keys import MixedKeys
from shardbag.store.changes import TableChange
from shardbag.store.directory import ModelDirectory
from shardbag.store.keyed.reading import read_keys
from shardbag.store.manifest import Manifest
from shardbag.store.rows import read_rows
from shardbag.store.updates import merged_updates

Rows = NDArray[np.uint8]


class FoldedRows:
    """The `SortedRows` of a full version's table after a change. It streams the stored ones."""

    def __init__(
        self, directory: ModelDirectory, base: Manifest, table: str, change: TableChange | None
    ) -> None:
        self._source = directory, base, table
        self._change = change or TableChange.empty(base.schema.by_name[table])
        self.count = base.row_count(table) if change is None else sum(map(len, self.keys()))

    def keys(self) -> Iterator[MixedKeys]:
        bare = self._change._replace(rows=self._change.rows[:, :0])
        stored = ((keys, np.empty((len(keys), 0), np.uint8)) for keys in read_keys(*self._source))
        return (keys for keys, _ in _fold(stored, bare))

    def rows(self) -> Iterator[Rows]:
        return (rows for _, rows in _fold(self._stored(), self._change))

    def _stored(self) -> Iterator[tuple[MixedKeys, Rows]]:
        chunks, keys = read_keys(*self._source), np.empty(0, np.uint64)
        for rows in read_rows(*self._source):
            while len(keys) < len(rows):
                keys = np.concatenate([keys, next(chunks)])
            yield keys[: len(rows)], rows
            keys = keys[len(rows) :]


def key_counts(directory: ModelDirectory, manifest: Manifest) -> dict[str, int]:
    """How many keys each keyed table has in this version. After updates, that reads the keys."""
    if not (names := [table.name for table in manifest.schema.tables if table.keyed]):
        return {}
    base, *updates = directory.chain(manifest.version)
    changes = merged_updates(directory, updates)
    return {name: FoldedRows(directory, base, name, changes.get(name)).count for name in names}


def _fold(
    stored: Iterator[tuple[MixedKeys, Rows]], change: TableChange
) -> Iterator[tuple[MixedKeys, Rows]]:
    for keys, rows in stored:
        if len(keys):
            first, change = change.split_after(keys[-1])
            yield first.applied_to(keys, rows)
    yield change.ids, change.rows
