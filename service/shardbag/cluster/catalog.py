"""The models that the shards serve, and which of them a lookup gets."""

import logging
import time
from collections.abc import Callable, Collection, Mapping

from shardbag.base.errors import InvalidRequest, NotFound, Unavailable
from shardbag.cluster.served_model import ServedModel
from shardbag.cluster.status_poll import SINGLE, PolledShard
from shardbag.transport.connection import Connection
from shardbag.v1.model_pb2 import ShardStatus
from shardbag.v1.shards_pb2 import StatusRequest

log = logging.getLogger(__name__)

# A removed model stays leased for this long, so that its lookups that are under way can finish.
_FINISH_SECONDS = 2.0


class Catalog:
    """Either the one model of shards on a model directory, or the models of shards on a root.

    The first kind of shard that serves a model decides which. Stray shards of the other kind then
    answer no lookup. It makes no calls itself.
    """

    def __init__(
        self,
        polled: Mapping[Connection, PolledShard],
        connection_problems: Callable[[], list[str]],
        on_update: Callable[[], None],
    ) -> None:
        """Whoever changes `polled` must then call `update`."""
        self._polled, self._connection_problems = polled, connection_problems
        self._on_update = on_update
        self.single = self._new_model()
        self.is_root = self.has_served = self.are_several = False
        self.default_name = ""
        self.of_root: dict[str, ServedModel] = {}
        self._removed_at: dict[str, float] = {}
        self._followed: set[str] | None = None
        """In a direct client: the models that it uses, and so asks the shards about."""
        self._is_updating = False

    def model_for(self, name: str | None) -> ServedModel:
        if (model := self.find(name)) is not None:
            return model
        if not any(status.root.has_looked for status in self._root_statuses()):
            raise Unavailable(self.problem())
        names = self.by_name()
        served = f"the models are {', '.join(map(repr, names)):.1000}" if names else "there is none"
        if name or self.default_name:
            raise NotFound(f"model {(name or self.default_name)[:200]!r} is not served; {served}")
        raise InvalidRequest(f"name a model, since the shards have no --default-model; {served}")

    def find(self, name: str | None) -> ServedModel | None:
        if not self.is_root:
            return self.single
        name = name or self.default_name
        return None if name in self._removed_at else self.of_root.get(name)

    def by_name(self) -> dict[str, ServedModel]:
        """On a root, also those that cannot be served."""
        if self.is_root:
            return {n: self.of_root[n] for n in sorted(self.of_root) if n not in self._removed_at}
        return {self.single.current.model.name: self.single} if self.single.current else {}

    def label_for(self, name: str | None) -> str:
        """A served model's name, or nothing, so that callers cannot make up labels."""
        if self.is_root:
            return (name or self.default_name) if self.find(name) else ""
        return self.single.current.model.name if self.single.current else ""

    @property
    def is_at_rest(self) -> bool:
        """Whether nothing here changes unless a shard does."""
        models = self.single, *self.of_root.values()
        return not self._removed_at and all(model.is_at_rest for model in models)

    def is_ready(self) -> bool:
        """On a root, once every model has had its try."""
        if self.is_root:
            return not self.problem()
        return self.single.current is not None and not self.single.lines.kept_and_loading()

    def problem(self) -> str:
        """What is wrong with the shards as a whole, or nothing."""
        if not self.is_root:
            is_loading = self.single.lines.kept_and_loading()
            return self.single.problem() or ("loading a kept line" if is_loading else "")
        statuses = self._root_statuses()
        if not statuses:
            return f"no shard can be reached: {'; '.join(self._connection_problems())}"
        started = {(each.num_shards, each.slot) for each in statuses if each.root.has_started}
        lacking = {
            count: [slot for slot in range(count) if (count, slot) not in started]
            for count in {each.num_shards for each in statuses}
        }
        count, slots = min(lacking.items(), key=lambda item: len(item[1]))
        return f"waiting for shard {', '.join(map(str, slots))} of {count}" if slots else ""

    def follow_router(self, is_root: bool, default_name: str) -> None:
        """For a direct client, which must give a lookup the model that its router would."""
        self.is_root, self.default_name = is_root, default_name
        self._followed = self._followed or set()

    def follow(self, name: str) -> ServedModel:
        if not self.is_root or self._followed is None:
            return self.single
        self._followed.add(name)
        if self.find(name) is None:
            self._removed_at.pop(name, None)
            self.of_root[name] = self._new_model()
        return self.of_root[name]

    def status_request(self, caller: str, slot: int | None) -> StatusRequest:
        """With every model's leases."""
        request = self.single.leases.request(caller, slot)
        request.knows_roots = self.is_root or self._followed is None
        for name, model in self.of_root.items():
            if model.leases.versions:
                own = model.leases.request(caller, slot)
                request.models.add(name=name, model_id=own.model_id, leases=own.leases)
        if self._followed is not None:
            request.is_filtered = True
            request.only_models.extend(sorted(self._followed))
        return request

    def known_to(self, name: str) -> ServedModel | None:
        """The model that a shard's status of this name is about."""
        return self.single if name == SINGLE else self.of_root.get(name)

    def update(self) -> None:
        self._is_updating = True
        try:
            listed = {name for each in self._polled.values() for name in each.models} - {SINGLE}
            self._feed(self.single, SINGLE)
            for name in listed | self.of_root.keys():
                self._update_of_root(name)
            if self._followed is None:
                self._choose_kind_and_default()
        finally:
            self._is_updating = False
        self.has_served = self.has_served or any(m.current for m in self.by_name().values())
        self.are_several = self.is_root and len(self.of_root) > 1
        self._on_update()

    def _update_of_root(self, name: str) -> None:
        model = self.of_root.get(name)
        statuses = [
            each.models[name].status for each in self._polled.values() if name in each.models
        ]
        ids = {model.current.model.id} if model and model.current else None
        if ids and name not in self._removed_at:
            ids.add("")  # A shard that cannot open the folder does not know whose it is.
        if any(not each.is_removed and (ids is None or each.model_id in ids) for each in statuses):
            self._removed_at.pop(name, None)
            model = self.of_root[name] = model or self._new_model()
        elif model is None:
            return
        elif name in self._removed_at:
            if time.monotonic() - self._removed_at[name] > _FINISH_SECONDS:
                del self.of_root[name], self._removed_at[name]
                (self._followed or set()).discard(name)
                return
        elif any(each.would_list(name) for each in self._polled.values()):
            log.info("model %r was removed", name)
            self._removed_at[name] = time.monotonic()
        self._feed(model, name)

    def _feed(self, model: ServedModel, name: str) -> None:
        """A model that has been removed may finish, but must not be taken up anew."""
        polled = {
            connection: each.models[name]
            for connection, each in self._polled.items()
            if name in each.models and (model.current or not each.models[name].status.is_removed)
        }
        model.take(polled)

    def _choose_kind_and_default(self) -> None:
        statuses = self._root_statuses()
        # While shards disagree, as in a rolling restart, lookups keep the model that they had.
        if len(defaults := {status.root.default_model for status in statuses}) == 1:
            (self.default_name,) = defaults
        if not self.has_served:
            self.is_root = bool(statuses) and self.single.current is None
        elif (single := self.single.current) is not None:
            # The shards may be moved from a directory to a root that has it, or back.
            names: Collection[str] = [self.default_name] if self.default_name else self.of_root
            versions = [self.of_root[name].current for name in names if name in self.of_root]
            same = [each for each in versions if each and each.model.id == single.model.id]
            if same and any(each.is_complete for each in same) != single.is_complete:
                self.is_root = not single.is_complete

    def _root_statuses(self) -> list[ShardStatus]:
        return [each.status for each in self._polled.values() if each.status.HasField("root")]

    def _new_model(self) -> ServedModel:
        return ServedModel({}, self._connection_problems, self._model_updated)

    def _model_updated(self) -> None:
        if not self._is_updating:
            self._on_update()
