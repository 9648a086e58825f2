"""`Publisher`: sends the rows that training has touched to a model directory."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from torch import nn

from shardbag.base.errors import Error, InvalidModel
from shardbag.model.schema import Table
from shardbag.store.arrays.update import publish_update
from shardbag.store.directory import ModelDirectory
from shardbag.store.lines import check_base
from shardbag.store.manifest import Manifest
from shardbag.store.packing import chunk_ranges
from shardbag.torch.checking import check_table, position_weights
from shardbag.torch.collection import Collection, label
from shardbag.torch.finding import find_collections, match_names, name_tables
from shardbag.torch.publishing.checksums import RowChecksums, differing_rows
from shardbag.torch.publishing.touched import Watcher
from shardbag.torch.ranks import Ask, Ranks
from shardbag.torch.rows import LocalRows, LocalTable, RowGatherer, RowIds, RowValues

T = TypeVar("T")
Read = Callable[[Table, RowIds], RowValues]

_NO_IDS = np.empty(0, np.int64)
_DRIFTING = (
    "rows of {} changed though no batch read them. They are published too, so updates may grow "
    "to whole tables. Momentum, weight decay and tied weights do that; SGD, Adagrad and "
    "SparseAdam do not"
)
_DIFFERING = (
    "version {} of {} differs from this model already, in this many rows of these tables: {}. "
    "Those rows are not published until training touches them; export to publish them all"
)
_MIXED = (
    "the full version {} of {} has other rows in {} than this model. Only the rows that training "
    "touches are published on top of it, so two models are served mixed; export this one, or "
    "load that one and make a new Publisher"
)


class Publisher:
    """Publishes the rows that training has read or changed, as row updates.

    Make it after `export`, with the same `exclude`. With a sharded or data-parallel model, make it
    and call `publish` on every rank; only rank 0 uses the directory. With `base`, the version that
    `export` returned, it refuses to write on top of any other line of versions.
    """

    def __init__(
        self,
        model: nn.Module,
        model_dir: str | Path,
        *,
        exclude: Sequence[str] = (),
        base: int | None = None,
    ) -> None:
        self._model, self._model_dir, self._exclude = model, model_dir, exclude
        self._base = base
        self._ranks = Ranks(model, with_copies=True)
        self._ranks.each(self._find)
        self._names = self._ranks.lead(lambda ask: self._open(), lambda question: None)
        # Only rank 0 fills these.
        self._base_uid = self._last_uid = ""
        self._last_ids: dict[str, RowIds] = {}
        self._snapshot, concerns = self._with_rows(self._compare)
        for concern in concerns:
            warnings.warn(concern, RuntimeWarning, stacklevel=2)
        self._watchers = [Watcher(collection) for collection in self._collections]
        every_set = [rows for watcher in self._watchers for rows in watcher.rows]
        self._touched = dict(zip(self._names, every_set, strict=True))

    def publish(self) -> int:
        """Publish the rows read or changed since the last call, and return their version.

        Call it between the optimizer's steps. It reads every row once, to find the changed ones.
        If it fails, the next call publishes them. With no rows to publish, no version is added.
        """

        def prepare() -> None:
            if not self._watchers:
                raise Error("the publisher is closed")
            self._find()
            if sum(len(each.tables) for each in self._collections) != len(self._names):
                raise InvalidModel("the model has gained or lost a table; make a new Publisher")

        self._ranks.each(prepare)
        self._snapshot, (version, concerns) = self._with_rows(self._write)
        for rows in self._touched.values():
            rows.clear()
        for concern in concerns:
            warnings.warn(concern, RuntimeWarning, stacklevel=2)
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
            if collection.quantized:
                raise InvalidModel(
                    f"{label(collection.path, collection.module)} is quantized, so it is not "
                    "trained; publish from the float model, or list it in exclude=[...]"
                )
            if collection.zch:
                raise InvalidModel(
                    f"{label(collection.path, collection.module)} has ZCH tables, whose rows mean "
                    "nothing without their map; export a full version, or list it in exclude=[...]"
                )

    def _with_rows(self, work: Callable[[Ask, Read], T]) -> tuple[RowChecksums, T]:
        """Take a snapshot on every rank, then run `work` on rank 0, which may read any row.

        Asked for a table's name, a rank gives the ids that it has read, and those that changed.
        """
        local, tables, snapshots = LocalRows(), [], []

        def prepare() -> dict[str, LocalTable]:
            names = iter(self._names)
            for collection in self._collections:
                weights = collection.weights()
                for own in collection.tables:
                    tables.append(table := replace(own, name=next(names)))
                    local.add(table, weights[own.name])
            # Before any row is read, so that one that changes meanwhile is sent again next time.
            snapshots.append(RowChecksums(local))
            return local.held

        def answer(question: Any) -> Any:
            if isinstance(question, str):
                changed = snapshots[0].changed_since(self._snapshot, question)
                return self._touched[question].sorted(), changed
            return local.answer(question, self._ranks.rank)

        held = self._ranks.each(prepare)
        result = self._ranks.lead(
            lambda ask: work(ask, partial(RowGatherer(tables, held).read, ask)), answer
        )
        return snapshots[0], result

    def _open(self) -> list[str]:
        self._directory = ModelDirectory(self._model_dir)
        return self._check(self._directory.newest())

    def _check(self, newest: Manifest) -> list[str]:
        """The version's names for the model's tables, which must match its own."""
        if self._base is not None:
            check_base(self._directory, newest, self._base)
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
        return [name for own_names in names for name in own_names]

    def _compare(self, ask: Ask, read: Read) -> list[str]:
        """Rows that differ already may be another writer's, so they are only warned of."""
        with self._directory.holding():
            chain = self._checked_chain()
            differing = differing_rows(self._directory, chain, self._names, read)
        self._base_uid, self._last_uid = chain[0].uid, chain[-1].uid
        counts = {name: len(ids) for name, ids in differing.items() if len(ids)}
        return [_DIFFERING.format(chain[-1].version, self._model_dir, counts)] if counts else []

    def _checked_chain(self) -> list[Manifest]:
        chain = self._directory.chain(self._directory.newest().version)
        if (names := self._check(chain[-1])) != self._names:
            raise InvalidModel(
                f"the model's tables are now {names!s:.500}, not {self._names!s:.500}; "
                "make a new Publisher"
            )
        return chain

    def _write(self, ask: Ask, read: Read) -> tuple[int, list[str]]:
        """Runs on rank 0. Gives the version, and what to warn of."""
        with self._directory.holding():
            chain = self._checked_chain()
            wanted, drifting = self._gather_ids(ask)
            concerns = [_DRIFTING.format(drifting)] if drifting else []
            # By uid, since a version that is deleted leaves its number to the next.
            if all(link.uid != self._last_uid for link in chain) or chain[0].uid != self._base_uid:
                differing = differing_rows(self._directory, chain, self._names, read)
                if chain[0].uid == self._base_uid:  # Updates of ours are gone.
                    wanted = {name: np.union1d(wanted[name], differing[name]) for name in wanted}
                # Another model's import is not ours to write over.
                elif others := [n for n in wanted if not np.isin(differing[n], wanted[n]).all()]:
                    concerns.append(_MIXED.format(chain[0].version, self._model_dir, others))

            update, version = {}, chain[-1].version
            for name, ids in wanted.items():
                if len(ids):
                    table = chain[-1].schema.by_name[name]
                    _, step = next(chunk_ranges(table))
                    chunks = np.split(ids, range(step, len(ids), step))
                    update[name] = ids, np.vstack([read(table, chunk) for chunk in chunks])
            if update:
                version = publish_update(self._model_dir, update, base=self._base)
            self._base_uid, self._last_uid = chain[0].uid, self._directory.manifest(version).uid
        self._last_ids = wanted
        return version, concerns

    def _gather_ids(self, ask: Ask) -> tuple[dict[str, RowIds], list[str]]:
        """The rows to publish, and the tables whose rows go on moving though they are not read."""
        wanted, drifting = {}, []
        for name in self._names:
            answers = ask(name, range(self._ranks.count))
            touched, changed = map(np.concatenate, zip(*answers, strict=True))
            wanted[name] = np.union1d(touched, changed)
            unread = changed[~np.isin(changed, touched)]
            if len(touched) and np.isin(unread, self._last_ids.get(name, _NO_IDS)).any():
                drifting.append(name)
        return wanted, drifting
