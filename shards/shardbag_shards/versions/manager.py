"""Keeps a slot's versions: watches the directory and the leases, and does as the policy says."""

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
_RECHECK_SECONDS = 0.5


@dataclass(frozen=True)
class RetentionSettings:
    poll_seconds: float
    keep_previous_seconds: float


class VersionManager:
    """Lives on the event loop. Whatever could block it runs on other threads."""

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
        self.withdrawn: set[VersionId] = set()
        """Held versions that the directory has gone back on, or has given another's number."""
        self.loading: VersionId | None = None
        self.failures = LoadFailures()
        self.directory_problem = ""
        self._leases = LeaseTable()
        self._needed_at: dict[VersionId, float] = {}
        self._last_needed: set[VersionId] = set()
        self._fallbacks = older_versions(directory, self.wanted.version)
        self._has_loaded = False
        has_choice = self.wanted.version > 1 or self.wanted.is_pinned
        self._listen_until = time.monotonic() + (_LISTEN_SECONDS if has_choice else 0)
        self._wake = asyncio.Event()

    def record_leases(self, request: StatusRequest) -> None:
        is_ours = request.model_id in ("", self._loader.model.id)
        if is_ours and self._leases.replace(request.caller, request.leases):
            self._wake.set()

    def why_unready(self) -> str:
        """A rolling restart stops the next replica once this one is ready to take its lookups."""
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
        while True:
            await asyncio.sleep(self._retention.poll_seconds)
            wanted, problem, held = self.wanted, "", set(self.held)
            try:
                wanted = await asyncio.to_thread(self._directory.wanted)
            except Error as error:
                problem = str(error)
            withdrawn = self.withdrawn
            if not problem:
                # Only what was held before the look: a later load may be of a later version.
                self.withdrawn = (withdrawn | _withdrawn(held, wanted)) - {wanted.id}
            if (wanted, problem, withdrawn) != (
                self.wanted,
                self.directory_problem,
                self.withdrawn,
            ):
                if problem and not self.directory_problem:
                    log.error("cannot look for new versions: %s", problem)
                self.wanted, self.directory_problem = wanted, problem
                self._wake.set()
                self._on_change()
            for version in self.failures.paused() & self._needed_versions():
                files = await asyncio.to_thread(file_states, self._directory, version.number)
                self.failures.retry_if_files_changed(version, files)

    async def load_and_drop(self, is_ready: asyncio.Event) -> None:
        """Raises if no version at all can be loaded at the start, or if the GPU fails."""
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
        """What was needed at the last look counts too: a long load may have come in between."""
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
        is_urgent = version in [
            _leased_id(each) for each in self._leases.active() if each.is_urgent
        ]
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
        version = loaded.id
        self.withdrawn |= {other for other in self.held if other.number == version.number}
        self.withdrawn.discard(version)
        if version not in self.held:
            self.held[version] = self.by_uid[loaded.model.version_uid] = loaded
            self._needed_at[version] = time.monotonic()
            self.failures.by_version.pop(version, None)

    async def _drop(self, versions: list[VersionId]) -> None:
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
    """Those whose folders must have been deleted, for this version to be the wanted one."""
    return {
        each
        for each in held
        if (each.number > wanted.version and not wanted.is_pinned)
        or (each.number == wanted.version and wanted.uid not in ("", each.uid))
    }
