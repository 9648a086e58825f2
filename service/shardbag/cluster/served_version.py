"""One version under one plan, with the replicas that hold each of its slots."""

from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache, partial

from shardbag.model.model import CONTENT_ID_BYTES, Model, split_content_ids
from shardbag.request.request import Signature
from shardbag.routing.padding import KeyPadding
from shardbag.routing.route import Route
from shardbag.transport.connection import Connection

_CACHED_ROUTES = 256
_CACHED_MATCHES = 32

Key = tuple[str, str]
"""A version's uid and a plan's id."""


class ServedVersion:
    """A version as the caller of the shards knows it: who holds each slot, and the routes to them.

    A lookup is answered from one of these alone, so no answer mixes versions or plans.
    """

    def __init__(self, model: Model, others: Iterable["ServedVersion"] = ()) -> None:
        """It shares the routes of any of `others` that has the same tables and plan."""
        self.model = model
        self.key: Key = model.version_uid, model.plan.id
        self.slots: list[list[Connection]] = [[] for _ in range(model.plan.num_shards)]
        self.live: frozenset[int] = frozenset()
        """The slots that have a replica."""
        self.description_id = ""
        self.content_ids = b""
        """One for each table. Empty until a shard has told them, which older shards cannot."""
        self.serves_rows = False
        """Whether every replica can send stored rows."""
        self._matches: dict[bytes, tuple[frozenset[str], bytes]] = {}
        self.is_withdrawn = False
        """A shard has found that the model directory no longer has it."""
        self.line_uid, self.is_behind = "", False
        """Until a shard has told them, which older shards cannot."""
        self.named_until = 0.0
        """Lookups name this version, so it is leased until then."""
        self._route: Callable[[Signature, frozenset[int], int], Route] = next(
            (other._route for other in others if _routes_alike(other.model, model)), None
        ) or lru_cache(_CACHED_ROUTES)(partial(Route, model.schema, model.plan))
        self._turn = 0

    @property
    def is_complete(self) -> bool:
        return len(self.live) == len(self.slots)

    @cached_property
    def padding(self) -> KeyPadding:
        return KeyPadding(self.model.schema)

    def lost_slots(self) -> list[int]:
        return [slot for slot in range(len(self.slots)) if slot not in self.live]

    def set_replicas(self, holders: list[tuple[int, Connection]]) -> None:
        for slot, replicas in enumerate(self.slots):
            # In place, so that calls under way can fail over to a replica that has just arrived.
            replicas[:] = [connection for held, connection in holders if held == slot]
        self.live = frozenset(slot for slot, replicas in enumerate(self.slots) if replicas)
        self.serves_rows = all(connection.serves_rows for _, connection in holders)

    def replicas_with_rows(self, slot: int) -> list[Connection]:
        return [connection for connection in self.slots[slot] if connection.serves_rows]

    def match(self, copies: bytes) -> tuple[frozenset[str], bytes]:
        """Of a caller's copies, those that are of this version: their tables and content ids."""
        if not self.content_ids or len(copies) > CONTENT_ID_BYTES * len(self.model.tables):
            return frozenset(), b""
        if (known := self._matches.get(copies)) is None:
            offered = set(split_content_ids(copies))
            ours = zip(self.model.tables, split_content_ids(self.content_ids), strict=True)
            same = {t.name: each for t, each in ours if each in offered and t.can_be_copied}
            if len(self._matches) >= _CACHED_MATCHES:
                self._matches.clear()
            known = self._matches[copies] = frozenset(same), b"".join(same.values())
        return known

    def route(self, signature: Signature, live: frozenset[int] | None = None) -> Route:
        return self._route(_any_version(signature), self.live if live is None else live, 0)

    def next_route(self, signature: Signature, live: frozenset[int]) -> Route:
        """For a lookup that any shard could answer: the route to the one whose turn it is."""
        responsive = frozenset(s for s in live if not all(c.is_stalled for c in self.slots[s]))
        live = responsive or live
        self._turn += 1
        return self._route(_any_version(signature), live, self._turn % max(len(live), 1))

    def has_rows(self, slots: frozenset[int]) -> bool:
        """A plan may leave a slot empty."""
        return any(self.model.plan.by_shard[slot] for slot in slots)

    def next_slot(self, live: frozenset[int]) -> int:
        """For a call that any slot with rows could answer: the one whose turn it is."""
        usable = [slot for slot in live if self.model.plan.by_shard[slot]]
        slots = [s for s in usable if not all(c.is_stalled for c in self.slots[s])] or usable
        self._turn += 1
        return slots[self._turn % len(slots)]


def _routes_alike(first: Model, second: Model) -> bool:
    return first.plan.id == second.plan.id and first.schema == second.schema


def _any_version(signature: Signature) -> Signature:
    options = signature.options
    if options.version is None and options.base is None and options.copies is None:
        return signature
    return signature._replace(options=options._replace(version=None, base=None, copies=None))
