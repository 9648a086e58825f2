"""One model's versions as the shards hold them: which to serve, and which to lease."""

import logging
import time
from collections.abc import Callable, Mapping

from shardbag.base.errors import NotFound, Unavailable
from shardbag.cluster.choice import best_version, later
from shardbag.cluster.leases import LEASE_SECONDS, LeaseSet, leases_for
from shardbag.cluster.lines import ServedLines
from shardbag.cluster.served_version import Key, ServedVersion
from shardbag.cluster.status_poll import PolledStatus, failure_of
from shardbag.model.model import Model
from shardbag.request.request import Options
from shardbag.transport.connection import Connection
from shardbag.transport.windows import Window
from shardbag.v1.model_pb2 import Activation, ShardStatus

log = logging.getLogger(__name__)

# A shard that has gone back to an earlier activation for this long did not just read a stale one.
_STALE_SECONDS = 3.0


class ServedModel:
    """Decides from the shards' statuses which version lookups get. It makes no calls itself.

    It leaves a working version only for one that every slot holds and has promised to keep.
    Once it serves a model, no model with another id takes that one's place.
    """

    def __init__(
        self,
        polled: Mapping[Connection, PolledStatus],
        connection_problems: Callable[[], list[str]],
        on_update: Callable[[], None],
    ) -> None:
        self.current: ServedVersion | None = None
        """What lookups get. It stays when a shard is lost, since other requests still work."""
        self.versions: dict[Key, ServedVersion] = {}
        self.leases = LeaseSet({})
        self.lines = ServedLines()
        self.window = Window()
        self.polled, self._connection_problems = polled, connection_problems
        self._on_update = on_update
        self._activations: dict[str, Activation] = {}
        """By model id: the latest that any shard has seen, so that a stale one cannot undo it."""
        self._forget_at: dict[str, float] = {}
        self._reported: dict[Connection, Activation] = {}

    @property
    def is_at_rest(self) -> bool:
        """Nothing is going to run out."""
        return len(self.leases.versions) <= 1 and not (self.lines.in_use or self._forget_at)

    def take(self, polled: Mapping[Connection, PolledStatus]) -> None:
        """New statuses. Most change nothing, and a root may have hundreds of models."""
        if polled != self.polled or not self.is_at_rest:
            self.polled = polled
            self.update()

    def adopt(self, model: Model) -> None:
        """Start from the model that a router serves, even if some of its shards are lost."""
        if self.current is None:
            version = ServedVersion(model)
            self.current = self.versions.setdefault(version.key, version)
            self.update()

    def version_for(self, options: Options) -> ServedVersion:
        """The version that answers a lookup. Naming a version or a base leases it."""
        if self.current is None:
            raise Unavailable(self.problem())
        model = self.current.model
        if options.model is not None and options.model != model.name:
            raise NotFound(f"model {options.model[:200]!r} is not served here; {model.name!r} is")
        if options.base is not None:
            version, is_new = self.lines.use(options.base, model.name)
            if is_new:
                self.update()
            return version
        if options.version is None:
            return self.current
        if (named := self.find(options.version)) is None:
            numbers = sorted({model.version, *(each.model.version for each in self._complete())})
            raise NotFound(
                f"version {options.version} of model {model.name!r} is not held; "
                f"the shards hold {_in_short(numbers)}"
            )
        named.named_until = time.monotonic() + LEASE_SECONDS
        if named.model.version_uid not in self.leases.versions:
            self.update()
        return named

    def find(self, number: int | None, base: int | None = None) -> ServedVersion | None:
        """Without leasing it. One that is in use stays known when a shard is lost."""
        if base is not None:
            return used.version if (used := self.lines.find(base)) else None
        if self.current is None or number in (None, self.current.model.version):
            return self.current
        alike = [each for each in self._ours() if each.model.version == number]
        usable = [each for each in alike if each.is_complete or self._is_in_use(each)]
        return max(usable, key=lambda each: (each.is_complete, not each.is_withdrawn), default=None)

    def update(self) -> None:
        """Take in the statuses, move to a better version if that is safe, and choose the leases."""
        statuses = [polled.status for polled in self.polled.values()]
        self._update_activations(statuses)
        self._update_replicas()
        complete = self._complete()
        model_id = (self.current or complete[0]).model.id if self.current or complete else ""
        wanted = self._activations.get(model_id, Activation())
        best = best_version(complete, self.current, wanted)
        if best is not None and best is not self.current and self._may_move_to(best):
            self.current, model = best, best.model
            log.info(
                "serving version %d of model %r from %d shards (plan %s)",
                *(model.version, model.name, model.plan.num_shards, model.plan.id),
            )
        ours = [status for status in statuses if status.model_id == model_id]
        self.lines.update(ours, self._ours(), self.current, wanted, self._is_promised)
        used = [each for each in self.versions.values() if each is best or self._is_in_use(each)]
        lines = [(each.version.key[0], uid) for uid, each in self.lines.in_use.items()]
        self.leases = leases_for(self.current, used, statuses)._replace(line_uids=frozenset(lines))
        self._on_update()

    def slots_that_may_load(self, version: ServedVersion) -> set[int]:
        """Slots with a working replica of this plan, which loads this version once it is leased."""
        model, slots = version.model, set()
        for connection, polled in self.polled.items():
            status = polled.status
            is_working = connection.ended is None and not connection.is_stalled
            has_plan = any(plan_id == model.plan.id for _, plan_id in polled.ready)
            has_failed = any(
                # Older shards give no uid for a version that failed.
                v.problem and v.version == model.version and v.version_uid in ("", version.key[0])
                for v in status.versions
            )
            if is_working and has_plan and status.model_id == model.id and not has_failed:
                slots.add(status.slot)
        return slots

    def problem(self) -> str:
        """Why some or all lookups fail, or nothing if none do."""
        if (current := self.current) is not None:
            return "; ".join(self.describe_loss(current, slot) for slot in current.lost_slots())
        reasons = self._connection_problems()
        failures = [failure_of(polled.status) for polled in self.polled.values()]
        reasons += filter(None, dict.fromkeys(failures))
        if nearest := max(self.versions.values(), key=lambda each: len(each.live), default=None):
            lacking = ", ".join(map(str, nearest.lost_slots()))
            reasons.insert(0, f"waiting for shard {lacking} of {len(nearest.slots)}")
        if len({frozenset(each.ready) for each in self.polled.values() if each.ready}) > 1:
            reasons.insert(1, "the shards disagree on the model, the version or the plan")
        return f"no complete model yet: {'; '.join(reasons) or 'no shard has loaded its rows'}"

    def load_failure(self) -> str:
        """Why some shard cannot load the model or its newest version, or nothing."""
        return next(filter(None, (failure_of(each.status) for each in self.polled.values())), "")

    def describe_loss(self, version: ServedVersion, slot: int) -> str:
        loss = f"shard {slot} of {len(version.slots)} has no live replica"
        for connection, (status, *_) in self.polled.items():
            if status.slot == slot and status.model_id not in ("", version.model.id):
                return (
                    f"{loss}; {connection.address} holds another model, {status.model_name!r} "
                    f"with id {status.model_id} (restart the router to serve that one)"
                )
            if status.slot == slot and (failure := failure_of(status)):
                return f"{loss}; {connection.address} failed to load {failure}"
        return loss

    def _update_activations(self, statuses: list[ShardStatus]) -> None:
        """A shard that is late must not undo one, but a folder may be replaced by an older copy."""
        before, self._reported = self._reported, {}
        for connection, (status, *_) in self.polled.items():
            if status.HasField("activation"):
                now = self._reported[connection] = status.activation
                if later(now, before.get(connection, now)) is not now:
                    self._forget_at[status.model_id] = time.monotonic() + _STALE_SECONDS
        for model_id in [each for each, at in self._forget_at.items() if at < time.monotonic()]:
            del self._forget_at[model_id], self._activations[model_id]
        for status in statuses:
            seen = self._activations.get(status.model_id, status.activation)
            self._activations[status.model_id] = later(seen, status.activation)

    def _update_replicas(self) -> None:
        """Tell each version which connections hold it, and forget versions that nobody needs."""
        held = {key: each for polled in self.polled.values() for key, each in polled.ready.items()}
        self.versions.update(held | self.versions)
        # A process that is reached at two addresses counts as one replica.
        processes = {
            polled.status.instance: (connection, polled)
            for connection, polled in self.polled.items()
            if connection.ended is None
        }
        holders: dict[Key, list[tuple[int, Connection]]] = {}
        for connection, polled in processes.values():
            for key in polled.ready:
                holders.setdefault(key, []).append((polled.status.slot, connection))
        statuses = [polled.status for _, polled in processes.values()]
        withdrawn = {v.version_uid for each in statuses for v in each.versions if v.is_withdrawn}
        for key, version in list(self.versions.items()):
            version.is_withdrawn = version.model.version_uid in withdrawn
            version.set_replicas(holders.get(key, []))
            if key not in held and not self._is_in_use(version):
                del self.versions[key]

    def _may_move_to(self, version: ServedVersion) -> bool:
        """Not before every slot has promised to keep it, unless there is nothing to lose."""
        return self.current is None or not self.current.is_complete or self._is_promised(version)

    def _is_promised(self, version: ServedVersion) -> bool:
        uid = version.model.version_uid
        return all(
            any(uid in self.polled[each].leased and not each.is_stalled for each in replicas)
            for replicas in version.slots
        )

    def _is_in_use(self, version: ServedVersion) -> bool:
        is_of_line = any(
            version in (each.version, each.best) for each in self.lines.in_use.values()
        )
        return version is self.current or is_of_line or version.named_until > time.monotonic()

    def _ours(self) -> list[ServedVersion]:
        versions, current = self.versions.values(), self.current
        return [each for each in versions if current is None or each.model.id == current.model.id]

    def _complete(self) -> list[ServedVersion]:
        return [version for version in self._ours() if version.is_complete]


def _in_short(numbers: list[int]) -> str:
    if len(numbers) > 8:
        return f"{len(numbers)} versions from {numbers[0]} to {numbers[-1]}"
    return ", ".join(map(str, numbers))
