"""Reads row updates: versions that hold only the rows that changed."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import InvalidModel
from shardbag.model.schema import Table
from shardbag.store.blocks import blocks_of, check_size
from shardbag.store.changes import TableChange, Update, merge_changes
from shardbag.store.directory import ModelDirectory
from shardbag.store.manifest import Manifest


def read_update(directory: ModelDirectory, manifest: Manifest) -> Update:
    """The rows that this version changes, checked. The arrays are the caller's own."""
    if manifest.parent is None:
        raise InvalidModel(f"version {manifest.version} is a full version, not a row update")
    path = directory.files.describe(manifest.data_path)
    content = memoryview(directory.files.read(manifest.data_path))
    check_size(manifest, len(content), path)

    def checked(part: str, table: str) -> NDArray[np.uint8]:
        for block in blocks_of(manifest, part, table):
            block.check(content[block.start : block.stop], path)
        extent = manifest.data.parts[part][table]
        return np.frombuffer(content, np.uint8, extent.size, extent.offset).copy()

    update: Update = {}
    for name in manifest.data.row_ids:
        table = manifest.schema.by_name[name]
        ids = checked("row_ids", name).view("<u8" if table.keyed else "<i8")
        has_deletes = name in manifest.data.deleted_keys
        deleted = checked("deleted_keys", name).view("<u8") if has_deletes else ids[:0]
        rows = checked("rows", name).reshape(len(ids), table.row_bytes)
        update[name] = TableChange(ids, rows, deleted)
        if not _is_valid(table, update[name]):
            raise InvalidModel(f"{path}: its row ids are not rising rows of table {name!r}")
    return update


def merged_updates(directory: ModelDirectory, updates: Sequence[Manifest]) -> Update:
    """What these updates do together. Its memory follows the rows changed, not the updates."""
    pending: dict[str, list[TableChange]] = {}
    for manifest in updates:
        for name, change in read_update(directory, manifest).items():
            (changes := pending.setdefault(name, [])).append(change)
            # Merging only changes of like size keeps the work near linear.
            while len(changes) > 1 and len(changes[-2].touched) <= 2 * len(changes[-1].touched):
                changes[-2:] = [merge_changes(changes[-2:])]
    return {name: merge_changes(changes) for name, changes in pending.items()}


def _is_valid(table: Table, change: TableChange) -> bool:
    ids, _, deleted = change
    if (ids[1:] <= ids[:-1]).any() or (deleted[1:] <= deleted[:-1]).any():
        return False
    if table.keyed:
        return not np.isin(deleted, ids, assume_unique=True).any()
    return not ((ids < 0) | (ids >= table.num_embeddings)).any()
