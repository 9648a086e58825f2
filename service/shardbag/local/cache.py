"""`TableCache`: which tables are held for which versions, within a bound on their bytes."""

import asyncio
import time
from typing import NamedTuple

import numpy as np

from shardbag.base.errors import NotFound
from shardbag.local.copies import Copies, Copy
from shardbag.local.demand import Demand
from shardbag.local.fetch import Wanted, fetch
from shardbag.local.source import CALL_SECONDS, RowSource
from shardbag.model.model import Model, split_content_ids
from shardbag.model.schema import Table

DEFAULT_MAX_BYTES = 32 * 2**20
DEFAULT_SHARE_OF_MODEL = 0.1
_MAX_VERSIONS = 4


class _Followed:
    """A version that lookups name, or the one that they get if they name none."""

    def __init__(self) -> None:
        self.calls = 0.0
        """Lately: each refresh halves it."""
        self.answered_uid = ""
        self.copies: Copies | None = None


class _Choice(NamedTuple):
    """The tables to hold for a version, by content id."""

    followed: _Followed
    model: Model
    tables: dict[bytes, Table]


class TableCache:
    """Holds copies for the few versions that lookups have lately used. They share equal tables.

    Only one `refresh` may run at a time. Rows that it replaces stay in memory until the lookups
    that are using them end.
    """

    def __init__(self, source: RowSource, max_bytes: int | None) -> None:
        self._source, self._max_bytes = source, max_bytes
        self.demand = Demand()
        self.held: dict[bytes, Copy] = {}
        """By content id."""
        self.fetched_bytes = 0
        self.is_fetching = False
        self._followed: dict[int | None, _Followed] = {}
        self._most_used: Copies | None = None

    def copies_for(self, version: int | None) -> Copies | None:
        followed = self._followed.get(version)
        # Another version's copies are a good guess, since updates leave most tables alone.
        return (followed and followed.copies) or self._most_used

    def answered(self, version: int | None, uid: str) -> bool:
        """Count a lookup that named this version. Returns whether the answer's uid is new."""
        followed = self._followed.pop(version) if version in self._followed else _Followed()
        self._followed[version] = followed
        if len(self._followed) > _MAX_VERSIONS:
            del self._followed[next(iter(self._followed))]
        followed.calls += 1
        has_changed, followed.answered_uid = followed.answered_uid != uid, uid
        return has_changed

    def clear(self) -> None:
        self.held, self._followed, self._most_used = {}, {}, None

    async def refresh(self) -> None:
        """Choose again, drop the other tables, and fetch what is missing, or as much as can be."""
        choices = await self._choose()
        failures: list[Exception] = []
        for choice, missing in zip(choices, self._make_room(choices), strict=True):
            model = choice.model
            self.is_fetching = bool(missing)
            try:
                fetched = await fetch(self._source, model, list(missing.values()))
            finally:
                self.is_fetching = False
            self.fetched_bytes += fetched.nbytes
            failures += fetched.failures.values()
            for content_id, (table, rows, *_) in missing.items():
                if table.name not in fetched.failures:
                    self.held[content_id] = Copy(table, content_id, model.version_uid, rows)
            self._offer(choices)
        if failures:
            raise failures[0]

    async def _choose(self) -> list[_Choice]:
        """The version that is used most chooses first, and the others share what room is left."""
        names = {copy.table.name for copy in self.held.values()}
        choices, sizes = [], dict[bytes, int]()
        for version, followed in sorted(self._followed.items(), key=self._use_of, reverse=True):
            followed.calls /= 2
            try:
                async with asyncio.timeout(CALL_SECONDS):
                    model, content_ids = await self._source.contents(version)
            except NotFound:
                self._followed.pop(version, None)
                continue
            if not content_ids:
                continue
            ids = dict(zip(model.schema.by_name, split_content_ids(content_ids), strict=True))
            room, tables = self._budget(model) - sum(sizes.values()), {}
            for table in self.demand.rank(model, names, time.monotonic()):
                if (content_id := ids[table.name]) not in sizes and table.nbytes <= room:
                    sizes[content_id] = table.nbytes
                    room -= table.nbytes
                if content_id in sizes:
                    tables[content_id] = table
            choices.append(_Choice(followed, model, tables))
        return choices

    def _use_of(self, item: tuple[int | None, _Followed]) -> float:
        """The leader keeps its place against a near equal, or the two would take turns."""
        followed = item[1]
        return followed.calls * (2 if followed.copies is self._most_used else 1)

    def _budget(self, model: Model) -> int:
        if self._max_bytes is not None:
            return self._max_bytes
        share = DEFAULT_SHARE_OF_MODEL * sum(table.nbytes for table in model.tables)
        return min(DEFAULT_MAX_BYTES, int(share))

    def _make_room(self, choices: list[_Choice]) -> list[dict[bytes, Wanted]]:
        """For each choice, what to fetch. Copies that were not chosen are reused or freed."""
        chosen = {content_id for choice in choices for content_id in choice.tables}
        outdated = {
            each.table: each for each in self.held.values() if each.content_id not in chosen
        }
        self.held = {key: copy for key, copy in self.held.items() if key in chosen}
        self._offer(choices)
        covered, missing = set(self.held), []
        for choice in choices:
            tables = {key: table for key, table in choice.tables.items() if key not in covered}
            missing.append({key: _wanted(t, outdated.pop(t, None)) for key, t in tables.items()})
            covered.update(tables)
        return missing

    def _offer(self, choices: list[_Choice]) -> None:
        """Let lookups use those of the chosen tables that are held."""
        offered: dict[_Followed, Copies] = {}
        for followed, model, tables in choices:
            held = {tables[key].name: self.held[key] for key in sorted(tables) if key in self.held}
            before = followed.copies
            # An unchanged set keeps its routes.
            offered[followed] = before if before and before.is_of(held) else Copies(model, held)
        for followed in self._followed.values():
            followed.copies = offered.get(followed)
        self._most_used = next(iter(offered.values()), None)


def _wanted(table: Table, outdated: Copy | None) -> Wanted:
    # Not in place, since lookups that are under way may still pool the old rows.
    rows = np.empty((table.num_embeddings, table.row_bytes), np.uint8)
    if outdated is None:
        return Wanted(table, rows, rows, "")
    return Wanted(table, rows, outdated.rows, outdated.version_uid)
