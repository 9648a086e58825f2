"""One version under one plan, with the replicas that hold each of its slots."""

from collections.abc import Callable, Iterable
from functools import lru_cache, partial

from shardbag.model.model import Model
from shardbag.request.request import Signature
from shardbag.routing.route import Route
from shardbag.transport.connection import Connection

_CACHED_ROUTES = 256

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
        self.is_withdrawn = False
        """A shard has found that the model directory no longer has it."""
        self.named_until = 0.0
        """Lookups name this version, so it is leased until then."""
        self._route: Callable[[Signature, frozenset[int], int], Route] = next(
            (other._route for other in others if _routes_alike(other.model, model)), None
        ) or lru_cache(_CACHED_ROUTES)(partial(Route, model.schema, model.plan))
        self._turn = 0

    @property
    def is_complete(self) -> bool:
        return len(self.live) == len(self.slots)

    def lost_slots(self) -> list[int]:
        return [slot for slot in range(len(self.slots)) if slot not in self.live]

    def set_replicas(self, holders: list[tuple[int, Connection]]) -> None:
        for slot, replicas in enumerate(self.slots):
            # In place, so that calls under way can fail over to a replica that has just arrived.
            replicas[:] = [connection for held, connection in holders if held == slot]
        self.live = frozenset(slot for slot, replicas in enumerate(self.slots) if replicas)

    def route(self, signature: Signature, live: frozenset[int] | None = None) -> Route:
        return self._route(_any_version(signature), self.live if live is None else live, 0)

    def next_route(self, signature: Signature, live: frozenset[int]) -> Route:
        """For a lookup that any shard could answer: the route to the one whose turn it is."""
        responsive = frozenset(s for s in live if not all(c.is_stalled for c in self.slots[s]))
        live = responsive or live
        self._turn += 1
        return self._route(_any_version(signature), live, self._turn % max(len(live), 1))


def _routes_alike(first: Model, second: Model) -> bool:
    return first.plan.id == second.plan.id and first.schema == second.schema


def _any_version(signature: Signature) -> Signature:
    if signature.options.version is None:
        return signature
    return signature._replace(options=signature.options._replace(version=None))
