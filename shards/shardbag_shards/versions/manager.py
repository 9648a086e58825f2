"""Loads and drops a shard's versions as the model directory and the callers' leases change.

The *wanted* version is the one that the directory asks for: the pinned one, or else the newest. A
*lease* is a caller's request to hold a version for some seconds, renewed with each status call. A
version is *needed* while it is wanted or leased. A swap from version 1 to 2 goes like this:

1. `watch_directory` sees that 2 is wanted, and wakes `load_and_drop`.
2. `policy.next_action` says to load 2. `Loader` does so on a thread, while 1 keeps serving.
3. The shard announces the change. A router that sees 2 on every slot leases it, and moves its
   lookups to it once every slot has answered that poll. It then stops leasing 1.
4. Once 1 has not been needed for `keep_previous_seconds`, the policy says to drop it.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from shardbag.base.errors import Error, InvalidModel
from shardbag.base.sizes import format_bytes
from shardbag.store.activations import Activation, VersionId
from shardbag.store.directory import ModelDirectory
from shardbag.v1.shards_pb2 import Lease, StatusRequest
from shardbag_shards.kernels.interface import DeviceFault
from shardbag_shards.versions.failures import LoadFailures, file_states
from shardbag_shards.versions.leases import LeaseTable
from shardbag_shards.versions.loaded_version import LoadedVersion
from shardbag_shards.versions.loader import Loader, older_versions
from shardbag_shards.versions.policy import Drop, HeldVersion, Load, PolicyInput, next_action

log = logging.getLogger(__name__)

# Routers find a new shard within this time, and only they know which versions are in use.
_LISTEN_SECONDS = 2.0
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
        self.held: dict[VersionId, LoadedVersion] = {}
        self.by_uid: dict[str, LoadedVersion] = {}
        """The same versions as `held`, by the name that calls use."""
        self.withdrawn: set[VersionId] = set()
        """Held versions that were deleted from the directory, or whose number another now has."""
        self.loading: VersionId | None = None
        self.failures = LoadFailures()
        self.directory_problem = ""
        self._leases = LeaseTable()
        self._needed_at: dict[VersionId, float] = {}
        self._last_needed: set[VersionId] = set()
        self._fallbacks = older_versions(directory, self.wanted.version)
        self._has_loaded = False
        # With only one version to have, routers cannot be using another.
        has_choice = self.wanted.version > 1 or self.wanted.is_pinned
        self._listen_until = time.monotonic() + (_LISTEN_SECONDS if has_choice else 0)
        self._wake = asyncio.Event()

    def record_leases(self, request: StatusRequest) -> None:
        """Replace the caller's leases, unless they are for another model."""
        is_ours = request.model_id in ("", self._loader.model.id)
        if is_ours and self._leases.replace(request.caller, request.leases):
            self._wake.set()

    def why_unready(self) -> str:
        """Why this shard should not get traffic yet, or "" if it should.

        It waits for the versions that routers use, and not only for the wanted one, because a
        rolling restart stops the next replica as soon as this one is ready.
        """
        if not self.held:
            return f"loading version {(self.loading or self.wanted.id).number}"
        if not self._leases.has_heard_from_a_caller and time.monotonic() < self._listen_until:
            return "waiting to hear which versions routers use"
        for lease in self._leases.active():
            if lease.version_uid in self.by_uid:
                continue
            if failure := self.failures.by_version.get(_leased_id(lease)):
                if lease.is_current:
                    return f"a router serves version {lease.version}, but: {failure.error}"
            else:
                return f"loading version {lease.version}, which a router uses"
        return ""

    async def watch_directory(self) -> None:
        """Polls for the wanted version, and for changes to the files of those that failed."""
        while True:
            await asyncio.sleep(self._retention.poll_seconds)
            wanted, problem, held = self.wanted, "", set(self.held)
            try:
                wanted = await asyncio.to_thread(self._directory.wanted)
            except Error as error:
                problem = str(error)
            withdrawn = self.withdrawn
            if not problem:
                # `held` is from before the poll: a version loaded since may be newer than `wanted`.
                self.withdrawn = (withdrawn | _withdrawn(held, wanted)) - {wanted.id}
            is_same = wanted == self.wanted and problem == self.directory_problem
            if not is_same or withdrawn != self.withdrawn:
                if problem and not self.directory_problem:
                    log.error("cannot look for new versions: %s", problem)
                self.wanted, self.directory_problem = wanted, problem
                self._wake.set()
                self._on_change()
            for version in self.failures.paused() & self._needed_versions():
                files = await asyncio.to_thread(file_states, self._directory, version.number)
                self.failures.retry_if_files_changed(version, files)

    async def load_and_drop(self, is_ready: asyncio.Event) -> None:
        """Carries out the policy for ever, and sets `is_ready` once the shard can serve.

        Raises if no version at all can be loaded at the start, or if the GPU fails.
        """
        while True:
            self._wake.clear()
            action = next_action(self._policy_input())
            if isinstance(action, Drop):
                await self._drop(action.versions)
                continue
            if not is_ready.is_set() and not self.why_unready():
                is_ready.set()
            if isinstance(action, Load):
                await self._load(action.version)
                continue
            if not self._has_loaded:
                raise self.failures.by_version[self.wanted.id].error
            self.failures.keep_only(self._needed_versions())
            self.failures.log_new()
            with suppress(TimeoutError):
                async with asyncio.timeout(_RECHECK_SECONDS):
                    await self._wake.wait()

    def _needed_versions(self) -> set[VersionId]:
        return {self.wanted.id, *map(_leased_id, self._leases.active())}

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
            leased=set(map(_leased_id, leases)),
            urgent={_leased_id(lease) for lease in leases if lease.is_urgent},
            # At the start each is tried once, so that a shard with nothing to load comes to an end.
            failed=self.failures.paused() if self._has_loaded else set(failures),
            too_large={version for version, failure in failures.items() if failure.lacks_memory},
            fallbacks=() if self._has_loaded else self._fallbacks,
        )

    async def _load(self, version: VersionId) -> None:
        self.loading, started = version, time.monotonic()
        leases = self._leases.active()
        is_urgent = any(lease.is_urgent and _leased_id(lease) == version for lease in leases)
        files = await asyncio.to_thread(file_states, self._directory, version.number)
        held = list(self.held.values())
        outcome = await asyncio.to_thread(self._loader.load, version, held, is_urgent)
        self.loading = None
        for loaded in outcome.loaded:
            self._hold(loaded)
        if outcome.loaded:
            self._has_loaded = True
            model, pooler = outcome.loaded[-1].model, outcome.loaded[-1].pooler
            log.info(
                "loaded %s of version %d of model %r on %s, with %s",
                format_bytes(outcome.loaded[-1].copy.overlay.nbytes),
                *(model.version, model.name, pooler.device, pooler.kernel),
            )
        if (error := outcome.error) is not None:
            # Another version would not mend a broken GPU, or a kernel that does not start.
            if isinstance(error, DeviceFault) or not (
                self._has_loaded or isinstance(error, InvalidModel)
            ):
                raise error
            self._fallbacks = [v for v in self._fallbacks if v.number not in outcome.ruled_out]
            self.failures.add(version, error, files, time.monotonic() - started)
        self._on_change()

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
        log.info("let go of version %s", ", ".join(str(each.number) for each in versions))
        self._on_change()
        await asyncio.to_thread(dropped.clear)  # Unmapping a large file takes a while.
        self.failures.memory_was_freed()


def _leased_id(lease: Lease) -> VersionId:
    return VersionId(lease.version, lease.version_uid)


def _withdrawn(held: set[VersionId], wanted: Activation) -> set[VersionId]:
    """The held versions whose folders must have been deleted, given what is now wanted."""
    return {
        each
        for each in held
        if (each.number > wanted.version and not wanted.is_pinned)
        or (each.number == wanted.version and wanted.uid not in ("", each.uid))
    }
