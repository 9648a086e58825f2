"""`TableCache`: which tables are held for which versions, within a bound on their bytes."""

import asyncio
import time
from typing import NamedTuple

from shardbag.base.errors import NotFound
from shardbag.local.copies import Copies
from shardbag.local.copy import Copy
from shardbag.local.demand import Demand
from shardbag.local.fetch import count_keys, fetch
from shardbag.local.receivers import KeyReceiver, RowReceiver, TableReceiver
from shardbag.local.source import CALL_SECONDS, RowSource
from shardbag.model.cost import held_row_bytes
from shardbag.model.model import Model, split_content_ids
from shardbag.model.schema import Table

DEFAULT_MAX_BYTES = 32 * 2**20
DEFAULT_SHARE_OF_MODEL = 0.1
_MAX_VERSIONS = 4
_LEAST_DIRECTORY_BYTES = 16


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
        self._key_counts: dict[bytes, int] = {}
        """Of the keyed tables of the versions that are followed, by content id."""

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
            for content_id, receiver in missing.items():
                if receiver.table.name not in fetched.failures:
                    self.held[content_id] = receiver.finish(content_id, model.version_uid)
            missing.clear()  # Frees the outdated copies.
            self._offer(choices)
        if failures:
            raise failures[0]

    async def _choose(self) -> list[_Choice]:
        """The version that is used most chooses first, and the others share what room is left."""
        names = {copy.table.name for copy in self.held.values()}
        choices, sizes, in_use = [], dict[bytes, int](), set[bytes]()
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
            in_use.update(ids.values())
            nbytes = await self._sizes(model, ids)
            room, tables = self._budget(model, nbytes) - sum(sizes.values()), {}
            for table in self.demand.rank(model, names, time.monotonic(), nbytes):
                if (content_id := ids[table.name]) not in sizes and nbytes[table.name] <= room:
                    sizes[content_id] = nbytes[table.name]
                    room -= nbytes[table.name]
                if content_id in sizes:
                    tables[content_id] = table
            choices.append(_Choice(followed, model, tables))
        self._key_counts = {key: n for key, n in self._key_counts.items() if key in in_use}
        return choices

    async def _sizes(self, model: Model, ids: dict[str, bytes]) -> dict[str, int]:
        """The bytes of each table that can be copied. Only the shards know a keyed table's."""
        tables, counts = [table for table in model.tables if table.can_be_copied], self._key_counts
        if uncounted := [
            table for table in tables if table.keyed and ids[table.name] not in counts
        ]:
            told = await count_keys(self._source, model, uncounted)
            counts.update((ids[name], count) for name, count in told.items())
        sizes = {table.name: table.nbytes for table in tables if not table.keyed}
        for table in tables:
            if table.keyed and (count := counts.get(ids[table.name])) is not None:
                rows = count + (len(table.keyed.default_rows) or 1)
                sizes[table.name] = rows * held_row_bytes(table) + _LEAST_DIRECTORY_BYTES
        return sizes

    def _use_of(self, item: tuple[int | None, _Followed]) -> float:
        """The leader keeps its place against a near equal, or the two would take turns."""
        followed = item[1]
        return followed.calls * (2 if followed.copies is self._most_used else 1)

    def _budget(self, model: Model, sizes: dict[str, int]) -> int:
        if self._max_bytes is not None:
            return self._max_bytes
        share = DEFAULT_SHARE_OF_MODEL * sum(sizes.get(t.name, t.nbytes) for t in model.tables)
        return min(DEFAULT_MAX_BYTES, int(share))

    def _make_room(self, choices: list[_Choice]) -> list[dict[bytes, TableReceiver]]:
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
            missing.append(
                {key: self._receiver(key, t, outdated.pop(t, None)) for key, t in tables.items()}
            )
            covered.update(tables)
        return missing

    def _receiver(self, content_id: bytes, table: Table, outdated: Copy | None) -> TableReceiver:
        if table.keyed:
            return KeyReceiver(table, outdated, self._key_counts[content_id])
        return RowReceiver(table, outdated)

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
