"""`TableCache`: which tables are held for which versions, within a bound on their bytes."""

import asyncio
import time
from collections import Counter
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
from shardbag.request.pooled import Pooled
from shardbag.request.request import Request, Selector, Signature

DEFAULT_MAX_BYTES = 32 * 2**20
DEFAULT_SHARE_OF_MODEL = 0.1
_MAX_MODELS, _MAX_VERSIONS = 256, 4
_LEAST_DIRECTORY_BYTES = 16


class _Followed:
    """A version that lookups name, or the one that they get for a base or by default."""

    def __init__(self, of_model: "_UsedModel") -> None:
        self.of_model = of_model
        self.calls = 0.0
        """Lately: each refresh halves it."""
        self.answered_uid = ""
        self.copies: Copies | None = None


class _UsedModel:
    """A model that lookups have lately named."""

    def __init__(self) -> None:
        self.demand = Demand()
        self.followed: dict[Selector, _Followed] = {}
        """The one that was used last comes last."""
        self.most_used: Copies | None = None


class _Choice(NamedTuple):
    """The tables to hold for a version, by content id."""

    followed: _Followed
    model: Model
    tables: dict[bytes, Table]


class TableCache:
    """Holds copies for the models and versions that were lately used. They share equal tables.

    Only one `refresh` may run at a time. Rows that it replaces stay in memory until the lookups
    that are using them end.
    """

    def __init__(self, source: RowSource, max_bytes: int | None) -> None:
        self._source, self._max_bytes = source, max_bytes
        self.held: dict[bytes, Copy] = {}
        """By content id."""
        self.fetched_bytes = 0
        self.is_fetching = False
        self._models: dict[str | None, _UsedModel] = {}
        self._key_counts: dict[bytes, int] = {}
        """Of the keyed tables of the versions that are followed, by content id."""

    def copies_for(self, selector: Selector) -> Copies | None:
        if (model := self._models.get(selector[0])) is None:
            return None
        followed = model.followed.get(selector)
        # Another version's copies are a good guess, since updates leave most tables alone.
        return (followed and followed.copies) or model.most_used

    def answered(self, signature: Signature, request: Request, answer: Pooled) -> bool:
        """Count a lookup. Returns whether its version or its keys are new."""
        selector = request.options[:3]
        if (model := self._models.get(selector[0])) is None:
            if len(self._models) >= _MAX_MODELS:
                return False
            model = self._models[selector[0]] = _UsedModel()
        followed = model.followed.pop(selector, None) or _Followed(model)
        model.followed[selector] = followed
        if len(model.followed) > _MAX_VERSIONS:
            del model.followed[next(iter(model.followed))]
        followed.calls += 1
        has_changed = followed.answered_uid != answer._version_uid
        followed.answered_uid = answer._version_uid
        return model.demand.add(signature, request, answer) or has_changed

    def clear(self) -> None:
        self.held, self._models = {}, {}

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
        spent: Counter[str] = Counter()
        every = [item for each in self._models.values() for item in each.followed.items()]
        for selector, followed in sorted(every, key=lambda item: _use_of(item[1]), reverse=True):
            followed.calls /= 2
            try:
                async with asyncio.timeout(CALL_SECONDS):
                    model, content_ids = await self._source.contents(selector)
            except NotFound:
                followed.of_model.followed.pop(selector, None)
                continue
            if not content_ids:
                continue
            ids = dict(zip(model.schema.by_name, split_content_ids(content_ids), strict=True))
            in_use.update(ids.values())
            nbytes = await self._sizes(model, ids)
            room, tables = self._room(model, nbytes, spent), {}
            for table in followed.of_model.demand.rank(model, names, time.monotonic(), nbytes):
                if (content_id := ids[table.name]) not in sizes and nbytes[table.name] <= room:
                    sizes[content_id] = nbytes[table.name]
                    room -= nbytes[table.name]
                    spent[model.name] += nbytes[table.name]
                if content_id in sizes:
                    tables[content_id] = table
            choices.append(_Choice(followed, model, tables))
        self._key_counts = {key: n for key, n in self._key_counts.items() if key in in_use}
        self._models = {name: each for name, each in self._models.items() if each.followed}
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

    def _room(self, model: Model, sizes: dict[str, int], spent: Counter[str]) -> int:
        """One bound holds for all models. By default each also has a share of its own size."""
        if self._max_bytes is not None:
            return self._max_bytes - spent.total()
        share = DEFAULT_SHARE_OF_MODEL * sum(sizes.get(t.name, t.nbytes) for t in model.tables)
        return min(DEFAULT_MAX_BYTES - spent.total(), int(share) - spent[model.name])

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
        for used in self._models.values():
            used.most_used = None
            for followed in used.followed.values():
                followed.copies = offered.get(followed)
        for followed, copies in reversed(offered.items()):
            followed.of_model.most_used = copies


def _use_of(followed: _Followed) -> float:
    """A model's leader keeps its place against a near equal, or the two would take turns."""
    return followed.calls * (2 if followed.copies is followed.of_model.most_used else 1)
