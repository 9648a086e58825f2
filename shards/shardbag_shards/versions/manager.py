"""Loads and drops a shard's versions as the model directory and the callers' leases change.

The *wanted* version is the one that the directory asks for: the pinned one, or else the newest. A
*lease* is a caller's request to hold a version for some seconds, renewed with each status call. A
version is *needed* while it is wanted or leased, or is the newest of a line that is kept or leased.
A swap from version 1 to 2 goes like this:

1. `watch_directory` sees that 2 is wanted, and wakes `load_and_drop`.
2. `policy.next_action` says to load 2. `Loader` does so on a thread, while 1 keeps serving.
3. The shard announces the change. A router that sees 2 on every slot leases it, and moves its
   lookups to it once every slot has answered that poll. It then stops leasing 1.
4. Once 1 has not been needed for `keep_previous_seconds`, the policy says to drop it.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from shardbag.base.errors import Error, InvalidModel
from shardbag.base.sizes import format_bytes
from shardbag.store.activations import Activation, VersionId
from shardbag.store.backends.retries import polling
from shardbag.store.blocks import Abandoned
from shardbag.store.directory import ModelDirectory
from shardbag.store.lines import LineHead, find_heads
from shardbag.v1.shards_pb2 import Lease, StatusRequest
from shardbag_shards.kernels.interface import DeviceFault
from shardbag_shards.versions.failures import LoadFailures, file_states
from shardbag_shards.versions.leases import LeaseTable
from shardbag_shards.versions.loaded_version import LoadedVersion
from shardbag_shards.versions.loader import Loader, older_versions
from shardbag_shards.versions.policy import (
    Drop,
    HeldVersion,
    Load,
    PolicyInput,
    next_action,
    next_leased,
    uses_of_copies,
)

log = logging.getLogger(__name__)

# Routers find a new shard within this time, and only they know which versions are in use.
LISTEN_SECONDS = 2.0
# Leases, idle times and pauses run out without an event, so the policy is asked this often.
_RECHECK_SECONDS = 0.5


@dataclass(frozen=True)
class RetentionSettings:
    """How often a shard looks for a new version, and how long it keeps one that is not needed."""

    poll_seconds: float
    keep_previous_seconds: float


class VersionManager:
    """Holds the wanted version and the leased ones. If a load fails, those in use keep serving.

    It gathers the facts, and carries out what `policy.next_action` decides, one action at a time.
    It lives on the event loop, so its state needs no lock; whatever blocks runs on other threads.
    """

    def __init__(
        self,
        directory: ModelDirectory,
        loader: Loader,
        retention: RetentionSettings,
        on_change: Callable[[], None],
    ) -> None:
        self._directory, self._loader, self._retention = directory, loader, retention
        self._on_change = on_change
        self.wanted = directory.wanted()
        self.heads = find_heads(directory, self.wanted.kept, self.wanted.version)
        """By uid: the lines that are wanted, kept or held, as the directory has them."""
        self._heads_are_for: object = None
        self.held: dict[VersionId, LoadedVersion] = {}
        self.by_uid: dict[str, LoadedVersion] = {}
        """The same versions as `held`, by the name that calls use."""
        self.withdrawn: set[VersionId] = set()
        """Held versions that were deleted from the directory, or whose number another now has."""
        self.loading: VersionId | None = None
        self._is_leased_only = False
        self.failures = LoadFailures()
        self.directory_problem = ""
        self._leases = LeaseTable()
        self._needed_at: dict[VersionId, float] = {}
        self._last_needed: set[VersionId] = set()
        self._fallbacks: list[VersionId] | None = None
        """Looked for only once a load has failed, since that reads every manifest."""
        self._is_starting = True
        """Until a version has loaded, or each has been tried."""
        # With only one version to have, routers cannot be using another.
        has_choice = self.wanted.version > 1 or self.wanted.is_pinned
        self._listen_until = time.monotonic() + (LISTEN_SECONDS if has_choice else 0)
        self._wake = asyncio.Event()
        self._times_freed = 0
        self._log_fields = {"fields": {"model": loader.model.name}}

    def record_leases(self, request: StatusRequest) -> None:
        """Replace the caller's leases, unless they are for another model."""
        is_ours = request.model_id in ("", self._loader.model.id)
        if is_ours and self._leases.replace(request.caller, request.leases):
            self._share_gpu()  # The loop may be busy with a long load.
            self._wake.set()

    def is_leased(self) -> bool:
        return bool(self._leases.active())

    def set_leased_only(self, is_leased_only: bool) -> None:
        """Meanwhile, leave the memory to what lookups already use, of this model and of others."""
        if is_leased_only != self._is_leased_only:
            self._is_leased_only = is_leased_only
            self._wake.set()

    def lacks_leased(self) -> bool:
        return bool(self._leased_versions() - self.held.keys() - self.failures.by_version.keys())

    def needed_heads(self) -> list[LineHead]:
        """Without lines that were let go since the last poll, which are not about to be loaded."""
        lines = {*self.wanted.kept, *(lease.line_uid for lease in self._leases.active())}
        lines.update(each.line.uid for each in self.held.values())
        heads = self.heads.items()
        return [head for uid, head in heads if uid in lines or head.line.has(self.wanted.version)]

    def why_unready(self, may_fail: bool = False) -> str:
        """Why this shard should not get traffic yet, or "" if it should.

        It waits for the versions that routers use, and not only for the wanted one, because a
        rolling restart stops the next replica as soon as this one is ready. If the model
        `may_fail`, it waits only until each of them has been tried.
        """
        failures = self.failures.by_version
        if not self.held:
            has_failed = may_fail and self.wanted.id in failures and not self.loading
            return (
                "" if has_failed else f"loading version {(self.loading or self.wanted.id).number}"
            )
        for version in self._newest_of_lines(self.wanted.kept) - self.held.keys() - failures.keys():
            return f"loading version {version.number}, whose line is kept"
        if not self._leases.has_heard_from_a_caller and time.monotonic() < self._listen_until:
            return "waiting to hear which versions routers use"
        for lease in self._leases.active():
            if lease.version_uid in self.by_uid:
                continue
            if failure := failures.get(_leased_id(lease)):
                if lease.is_current and not may_fail:
                    return f"a router serves version {lease.version}, but: {failure.error}"
            else:
                return f"loading version {lease.version}, which a router uses"
        return ""

    async def watch_directory(self) -> None:
        while True:
            await asyncio.sleep(self._retention.poll_seconds)
            await self.poll_directory()

    async def poll_directory(self) -> bool:
        """Look for the wanted version, and at the files of those that failed. True on a change."""
        before = self.wanted, self.heads, self.directory_problem, self.withdrawn
        held, lines, problem = set(self.held), {each.line.uid for each in self.held.values()}, ""
        lines.update(filter(None, (lease.line_uid for lease in self._leases.active())))
        try:
            self.wanted, self.heads = await asyncio.to_thread(self._read_directory, lines)
        except Error as error:
            problem = str(error)
        else:
            # `held` is from before the poll: a version loaded since may be newer than `wanted`.
            self.withdrawn = (self.withdrawn | _withdrawn(held, self.wanted)) - {self.wanted.id}
        if problem and not self.directory_problem:
            log.error("cannot look for new versions: %s", problem, extra=self._log_fields)
        self.directory_problem = problem
        if has_changed := before != (self.wanted, self.heads, problem, self.withdrawn):
            self._wake.set()
            self._on_change()
        loading, wanted = self.loading, self.wanted
        if has_changed and loading and loading not in self._needed_versions():
            is_undone = await asyncio.to_thread(_is_rolled_back, self._directory, loading, wanted)
            if is_undone and self.loading == loading:
                self._loader.give_up.set()
        for version in self.failures.paused() & self._needed_versions():
            files = await asyncio.to_thread(file_states, self._directory, version.number)
            self.failures.retry_if_files_changed(version, files)
        return has_changed

    @polling()
    def _read_directory(self, lines: set[str]) -> tuple[Activation, dict[str, LineHead]]:
        """A line gets a newer version only by becoming the wanted one, so most polls read none."""
        wanted, heads = self._directory.wanted(), self.heads
        # Under a pin, another line may get one unseen.
        newest = self._directory.numbers()[-1:] if wanted.is_pinned else None
        if (wanted, lines, newest) != self._heads_are_for:
            heads = find_heads(self._directory, {*lines, *wanted.kept}, wanted.version)
            self._heads_are_for = wanted, lines, newest
        return wanted, heads

    async def load_and_drop(self, set_ready: Callable[[], None], may_end: bool = True) -> None:
        """Carries out the policy for ever, and calls `set_ready` once the shard can serve.

        Raises if the GPU fails or, if it `may_end`, if no version can be loaded at the start.
        """
        is_ready = False
        while True:
            self._wake.clear()
            self._share_gpu()
            state = self._policy_input()
            action = next_leased(state) if self._is_leased_only else next_action(state)
            if isinstance(action, Drop):
                await self._drop(action.versions)
                continue
            if not is_ready and (is_ready := not self.why_unready()):
                set_ready()
            if isinstance(action, Load):
                await self._load(action.version, may_end)
                continue
            if self._is_starting and may_end:
                raise self.failures.by_version[self.wanted.id].error
            self._is_starting &= self._is_leased_only
            if self._times_freed != self._loader.memory.times_freed:
                self._times_freed = self._loader.memory.times_freed
                self.failures.memory_was_freed()
            self.failures.keep_only(self._needed_versions())
            self.failures.log_new(self._loader.model.name)
            # With just the wanted version, nothing can run out. A root may have many such models.
            is_at_rest = is_ready and self.held.keys() == self._needed_versions() == {
                self.wanted.id
            }
            with suppress(TimeoutError):
                async with asyncio.timeout(None if is_at_rest else _RECHECK_SECONDS):
                    await self._wake.wait()

    async def drop_all(self) -> None:
        """Once `load_and_drop` has been cancelled. The manager is of no use afterwards."""
        await self._drop(list(self.held))

    def _needed_versions(self) -> set[VersionId]:
        return {self.wanted.id, *self._leased_versions()}

    def _leased_versions(self) -> set[VersionId]:
        """A kept line counts as leased."""
        leases = self._leases.active()
        lines = [*self.wanted.kept, *(lease.line_uid for lease in leases if lease.line_uid)]
        return {*map(_leased_id, leases), *self._newest_of_lines(lines)}

    def _newest_of_lines(self, uids: Iterable[str]) -> set[VersionId]:
        """Not of the wanted version's own line, where a pin holds the later ones back."""
        heads = [self.heads[uid] for uid in uids if uid in self.heads]
        is_behind = (wanted := self.held.get(self.wanted.id)) is not None and wanted.is_behind
        return {
            head.newest for head in heads if is_behind or not head.line.has(self.wanted.version)
        }

    def _share_gpu(self) -> None:
        copies = {version: loaded.copy.number for version, loaded in self.held.items()}
        current = {_leased_id(lease) for lease in self._leases.active() if lease.is_current}
        uses = uses_of_copies(copies, self.wanted.id, current, self._leased_versions())
        for loaded in self.held.values():
            loaded.pooler.set_use(uses[loaded.copy.number])

    def _mark_needed(self) -> float:
        """Restarts the idle time of each needed version, and returns the time.

        Those that were needed at the last call count too: a long load may have come in between, and
        their leases may have lasted until its end.
        """
        now, needs = time.monotonic(), self._needed_versions()
        self._needed_at.update(dict.fromkeys((needs | self._last_needed) & self.held.keys(), now))
        self._last_needed = needs
        return now

    def _policy_input(self) -> PolicyInput:
        now, leases, failures = self._mark_needed(), self._leases.active(), self.failures.by_version
        return PolicyInput(
            wanted=self.wanted.id,
            held={
                version: HeldVersion(loaded.copy.number, now - self._needed_at[version])
                for version, loaded in self.held.items()
            },
            keep_seconds=self._retention.keep_previous_seconds,
            leased=self._leased_versions(),
            urgent={_leased_id(lease) for lease in leases if lease.is_urgent},
            # At the start each is tried once, so that a shard with nothing to load comes to an end.
            failed=set(failures) if self._is_starting else self.failures.paused(),
            too_large={version for version, failure in failures.items() if failure.lacks_memory},
            fallbacks=(self._fallbacks or ()) if self._is_starting else (),
        )

    async def _load(self, version: VersionId, may_end: bool) -> None:
        self.loading, started = version, time.monotonic()
        self._loader.give_up.clear()
        leases = self._leases.active()
        is_urgent = any(lease.is_urgent and _leased_id(lease) == version for lease in leases)
        files = await asyncio.to_thread(file_states, self._directory, version.number)
        held = list(self.held.values())
        loading = asyncio.ensure_future(
            asyncio.to_thread(self._loader.load, version, held, is_urgent)
        )
        try:
            outcome = await asyncio.shield(loading)
        except asyncio.CancelledError:
            self._loader.give_up.set()  # The thread goes on for a while, and may yet claim memory.
            loading.add_done_callback(
                lambda _: self._loader.settle_memory(list(self.held.values()))
            )
            raise
        self.loading = None
        for loaded in outcome.loaded:
            self._hold(loaded)
        self._loader.settle_memory(list(self.held.values()))
        if outcome.loaded:
            self._is_starting = False
            model, pooler = outcome.loaded[-1].model, outcome.loaded[-1].pooler
            log.info(
                "loaded %s of version %d of model %r on %s, with %s",
                format_bytes(outcome.loaded[-1].copy.overlay.nbytes),
                *(model.version, model.name, pooler.device, pooler.kernel),
            )
        if isinstance(error := outcome.error, Abandoned):
            log.info(
                "gave up loading version %d: %s", version.number, error, extra=self._log_fields
            )
        elif error is not None:
            # Another version would not mend a broken GPU, or a kernel that does not start.
            is_hopeless = may_end and self._is_starting and not isinstance(error, InvalidModel)
            if isinstance(error, DeviceFault) or is_hopeless:
                raise error
            self.failures.add(version, error, files, time.monotonic() - started)
            await self._narrow_fallbacks(outcome.ruled_out)
        self._on_change()

    async def _narrow_fallbacks(self, ruled_out: list[int]) -> None:
        if self._is_starting and self._fallbacks is None:
            with suppress(InvalidModel):
                wanted = self.wanted.version
                self._fallbacks = await asyncio.to_thread(older_versions, self._directory, wanted)
        if self._fallbacks:
            numbers = set(ruled_out)
            self._fallbacks = [each for each in self._fallbacks if each.number not in numbers]

    def _hold(self, loaded: LoadedVersion) -> None:
        """Start serving a version. A held one with its number but another uid is withdrawn."""
        version = loaded.id
        self.withdrawn |= {other for other in self.held if other.number == version.number}
        self.withdrawn.discard(version)
        if version not in self.held:
            self.held[version] = self.by_uid[loaded.model.version_uid] = loaded
            self._needed_at[version] = time.monotonic()
            self.failures.by_version.pop(version, None)

    async def _drop(self, versions: list[VersionId]) -> None:
        """Stop serving these versions. Calls that are under way keep the rows until they end."""
        dropped = [self.held.pop(version) for version in versions]
        self.by_uid = {loaded.model.version_uid: loaded for loaded in self.held.values()}
        self._needed_at = {version: self._needed_at[version] for version in self.held}
        self.withdrawn -= set(versions)
        numbers = ", ".join(str(each.number) for each in versions) or "none"
        log.info("let go of version %s", numbers, extra=self._log_fields)
        self._on_change()
        await asyncio.to_thread(dropped.clear)  # Unmapping a large file takes a while.
        self._loader.settle_memory(list(self.held.values()))
        self.failures.memory_was_freed()


def _leased_id(lease: Lease) -> VersionId:
    return VersionId(lease.version, lease.version_uid)


def _is_rolled_back(directory: ModelDirectory, loading: VersionId, wanted: Activation) -> bool:
    """A mere newer import does not count, or a stream of them would keep any from loading."""
    with suppress(Error):
        ours, theirs = (directory.chain(n)[0].version for n in (loading.number, wanted.version))
        return theirs < ours or (theirs != ours and wanted.is_pinned)
    return False


def _withdrawn(held: set[VersionId], wanted: Activation) -> set[VersionId]:
    """The held versions whose folders must have been deleted, given what is now wanted."""
    return {
        each
        for each in held
        if (each.number > wanted.version and not wanted.is_pinned)
        or (each.number == wanted.version and wanted.uid not in ("", each.uid))
    }
