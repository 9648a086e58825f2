"""Which version of a line answers the lookups that name a `base`."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from shardbag.base.errors import NotFound, Unavailable
from shardbag.cluster.choice import best_version
from shardbag.cluster.leases import LEASE_SECONDS
from shardbag.cluster.served_version import ServedVersion
from shardbag.model.line import Line
from shardbag.v1.model_pb2 import Activation, ShardStatus


@dataclass
class LineInUse:
    """A line that lookups name. Both its versions are leased, until the better one takes over."""

    line: Line
    version: ServedVersion
    best: ServedVersion
    named_until: float = 0.0


class ServedLines:
    """One model's lines, as the shards report them. It makes no calls itself."""

    def __init__(self) -> None:
        self.in_use: dict[str, LineInUse] = {}
        """By uid."""
        self._statuses: Sequence[ShardStatus] = ()
        self._versions: Sequence[ServedVersion] = ()
        self._current: ServedVersion | None = None
        self._wanted = Activation()
        self._by_base: dict[int, LineInUse] = {}

    def update(
        self,
        statuses: Sequence[ShardStatus],
        versions: Sequence[ServedVersion],
        current: ServedVersion | None,
        wanted: Activation,
        is_promised: Callable[[ServedVersion], bool],
    ) -> None:
        """A line leaves a working version only for one that every slot has promised to keep."""
        self._statuses, self._versions = statuses, versions
        self._current, self._wanted, self._by_base = current, wanted, {}
        now = time.monotonic()
        self.in_use = {uid: each for uid, each in self.in_use.items() if each.named_until > now}
        for uid, used in self.in_use.items():
            for line in self._reported():
                used.line = used.line.with_runs(line.runs) if line.uid == uid else used.line
            used.best = self._best(used.line, used.version) or used.version
            if used.best is current or not used.version.is_complete or is_promised(used.best):
                used.version = used.best

    def find(self, base: int) -> LineInUse | None:
        """Without leasing it."""
        if (known := self._by_base.get(base)) is not None:
            return known
        if (line := self._line_of(base)) is None:
            return None
        if line.uid in self.in_use:
            known = self._by_base[base] = self.in_use[line.uid]
            return known
        # If only some slots hold the line, the lease has the others load it.
        held = max(self._members(line), key=lambda each: each.model.version, default=None)
        version = self._best(line, None) or held
        return LineInUse(line, version, version) if version else None

    def use(self, base: int, model_name: str) -> tuple[ServedVersion, bool]:
        """The version that answers, and whether its line is not leased yet."""
        if (used := self.find(base)) is None:
            raise self._why_not(base, model_name)
        used.named_until = time.monotonic() + LEASE_SECONDS
        is_new = used.line.uid not in self.in_use
        self.in_use[used.line.uid] = used
        return used.version, is_new

    def is_loading(self, base: int) -> bool:
        line = self._line_of(base)
        return line is not None and line.uid in self.kept_and_loading()

    def kept_and_loading(self) -> set[str]:
        """The kept lines that have no complete version yet, and that no shard has failed on."""
        statuses = self._statuses
        failed = {held.version for status in statuses for held in status.versions if held.problem}
        kept = {
            line.uid
            for status in statuses
            for line in status.lines
            if line.is_kept and line.newest and line.newest not in failed
        }
        return kept - {each.line_uid for each in self._versions if each.is_complete}

    def _best(self, line: Line, in_use: ServedVersion | None) -> ServedVersion | None:
        members = self._members(line)
        if self._current in members:
            return self._current
        # A pin on another line's version says nothing about this line.
        wanted = self._wanted if line.has(self._wanted.version) else Activation()
        return best_version([each for each in members if each.is_complete], in_use, wanted)

    def _members(self, line: Line) -> list[ServedVersion]:
        return [each for each in self._versions if each.line_uid == line.uid and not each.is_behind]

    def _line_of(self, base: int) -> Line | None:
        """None also if two lines claim the number, as they may after a version was deleted."""
        known = [*self._reported(), *(used.line for used in self.in_use.values())]
        # What the shards report now counts for more than what is remembered.
        claims = [line for line in self._reported() if line.has(base)] or known
        found = {line.uid: line for line in claims if line.has(base)}
        if len(found) != 1:
            return None
        (line,) = found.values()
        return line.with_runs(run for each in known if each.uid == line.uid for run in each.runs)

    def _reported(self) -> Iterable[Line]:
        for status in self._statuses:
            for line in status.lines:
                yield Line(line.uid, tuple(zip(line.runs[::2], line.runs[1::2], strict=False)))

    def _why_not(self, base: int, name: str) -> Unavailable | NotFound:
        what = f"the line of version {base} of model {name!r}"
        lines = {line.uid: line for line in self._reported()}.values()
        if not self._statuses:
            return Unavailable(f"no shard holds {what}, or any other")
        if not lines:
            return NotFound("the shards are too old to know lines of versions; upgrade them")
        if sum(line.has(base) for line in lines) > 1:
            return Unavailable(f"two lines of model {name!r} have a version {base}, for now")
        if any(line.has(base) for line in lines):
            problems = [h.problem for each in self._statuses for h in each.versions if h.problem]
            return Unavailable(
                f"{what} is not loaded" + (f": {problems[0]}" if problems else " yet")
            )
        return NotFound(
            f"{what} is not held; the shards hold the lines of versions "
            f"{' and '.join(map(str, lines)):.300}. "
            f"`shardbag keep MODEL_DIR {base}` has them load it"
        )
