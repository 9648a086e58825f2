"""`Publisher`: sends the rows that training has touched to a model directory."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch import nn

from shardbag.core.errors import Error, InvalidModel
from shardbag.core.schema import Table
from shardbag.store.directory import ModelDirectory
from shardbag.store.packing import chunk_ranges
from shardbag.store.updates import publish_update
from shardbag.torch.checking import check_table, position_weights
from shardbag.torch.collection import Collection, label
from shardbag.torch.finding import find_collections, match_names, name_tables
from shardbag.torch.ranks import Ask, Ranks
from shardbag.torch.rows import Held, Ids, LocalRows, RowReader, Rows
from shardbag.torch.touched import Watcher

# How many published rows of each table are kept, to notice rows that change without being read.
_WITNESSES = 256


class Publisher:
    """Notes the rows that the model's batches read, and publishes their values as row updates.

    Make it right after `export`, with the same `exclude`. With a sharded or data-parallel model,
    make it and call `publish` on every rank; only rank 0 uses the directory.
    """

    def __init__(
        self, model: nn.Module, model_dir: str | Path, *, exclude: Sequence[str] = ()
    ) -> None:
        self._model, self._model_dir, self._exclude = model, model_dir, exclude
        self._ranks = Ranks(model, with_copies=True)
        self._ranks.each(self._find)
        self._names = self._ranks.lead(lambda ask: self._check()[1], lambda question: None)
        self._watchers = [Watcher(collection) for collection in self._collections]
        every_set = [rows for watcher in self._watchers for rows in watcher.rows]
        self._touched = dict(zip(self._names, every_set, strict=True))
        self._witnesses: dict[str, tuple[Ids, Rows]] = {}

    def publish(self) -> int:
        """Publish the rows read since the last call, and return the version that has them.

        Call it after the optimizer's step. If it fails, the rows stay noted for the next call.
        With no rows to publish, no version is added.
        """
        local, tables = LocalRows(), []

        def prepare() -> dict[str, Held]:
            if not self._watchers:
                raise Error("the publisher is closed")
            self._find()
            names = iter(self._names)
            for collection in self._collections:
                weights = collection.weights()
                for own in collection.tables:
                    tables.append(table := replace(own, name=next(names)))
                    local.add(table, weights[own.name])
            return local.held

        def answer(question: Any) -> Any:
            if isinstance(question, str):
                return self._touched[question].sorted()
            return local.answer(question, self._ranks.rank)

        held = self._ranks.each(prepare)
        version, drifting = self._ranks.lead(
            lambda ask: self._write(ask, tables, RowReader(tables, held)), answer
        )
        for rows in self._touched.values():
            rows.clear()
        if drifting:
            warnings.warn(
                f"rows of {drifting} changed though no batch read them, so the served rows are "
                "behind the model's until the next export. Momentum, weight decay and tied weights "
                "do that, and so does publishing before the optimizer's step",
                RuntimeWarning,
                stacklevel=2,
            )
        return version

    def close(self) -> None:
        """Stop noting rows. Those not yet published are forgotten."""
        while self._watchers:
            self._watchers.pop().hook.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _find(self) -> None:
        self._collections: list[Collection] = find_collections(self._model, self._exclude)
        for collection in self._collections:
            if collection.zch:
                raise InvalidModel(
                    f"{label(collection.path, collection.module)} has ZCH tables, whose rows mean "
                    "nothing without their map; export a full version, or list it in exclude=[...]"
                )

    def _check(self) -> tuple[int, list[str]]:
        """The newest version, and its names for the model's tables, which must match its own."""
        newest = ModelDirectory(self._model_dir).newest()
        where = f"version {newest.version} of {self._model_dir}"
        names = match_names(name_tables(self._collections), newest.schema, self._exclude, where)
        for collection, own_names in zip(self._collections, names, strict=True):
            for own, name in zip(collection.tables, own_names, strict=True):
                served = check_table(own, name, newest.schema, where, is_plain=collection.is_plain)
                features = own.feature_names
                if position_weights(own, features) != position_weights(served, features):
                    raise InvalidModel(
                        f"the position weights of table {name!r} differ from those of {where}, "
                        "and a row update cannot carry them; export a full version"
                    )
        return newest.version, [name for own_names in names for name in own_names]

    def _write(self, ask: Ask, tables: list[Table], reader: RowReader) -> tuple[int, list[str]]:
        """Runs on rank 0. Gives the version, and the tables whose rows change unread."""
        version, _ = self._check()
        update, drifting = {}, []
        for table in tables:
            ids = np.unique(np.concatenate(ask(table.name, range(self._ranks.count))))
            if table.name in self._witnesses:
                kept_ids, kept_rows = self._witnesses[table.name]
                unread = ~np.isin(kept_ids, ids)
                if (reader.read(ask, table, kept_ids[unread]) != kept_rows[unread]).any():
                    drifting.append(table.name)
            if len(ids):
                _, step = next(chunk_ranges(table))
                chunks = np.split(ids, range(step, len(ids), step))
                update[table.name] = ids, np.vstack([reader.read(ask, table, c) for c in chunks])
        if update:
            version = publish_update(self._model_dir, update)
        for name, (ids, rows) in update.items():
            spread = slice(None, None, -(-len(ids) // _WITNESSES))
            self._witnesses[name] = ids[spread].copy(), rows[spread].copy()
        return version, drifting
