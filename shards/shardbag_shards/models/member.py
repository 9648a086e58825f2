"""The life of one model of a root: opened, given memory, served, and let go."""

import asyncio
import logging
import time
from collections.abc import Callable

from shardbag.base.errors import Error
from shardbag.v1.shards_pb2 import StatusRequest
from shardbag_shards.models.folder import Folder, ShardSettings
from shardbag_shards.models.held_model import HeldModel
from shardbag_shards.versions.loader import Loader
from shardbag_shards.versions.manager import VersionManager
from shardbag_shards.versions.memory import SharedMemory

log = logging.getLogger(__name__)

# Lookups that were under way when routers heard of a removal get this long to arrive.
_LINGER_SECONDS = 1.0
# A router that another shard keeps telling of the model would lease it for ever.
_LONGEST_REMOVAL_SECONDS = 15.0
# A router that restarts holds no leases meanwhile, and its models must not lose their place.
_LEASE_MEMORY_SECONDS = 60.0


class Member:
    """Nothing that goes wrong with it ends the process, except a broken GPU."""

    def __init__(
        self,
        folder: Folder,
        settings: ShardSettings,
        memory: SharedMemory,
        on_change: Callable[[], None],
    ) -> None:
        self.folder, self.model = folder, HeldModel(folder.name)
        self._settings, self._memory, self._on_change = settings, memory, on_change
        self._opened: tuple[Loader, VersionManager] | None = None
        self._kept_needs: list[list[int]] = []
        self._loading: asyncio.Task[None] | None = None
        self._leased_at = self._removed_at = -float("inf")

    @property
    def needs(self) -> list[int] | None:
        """Its bytes on every slot, unless it cannot be planned."""
        if self._opened is None:
            return None
        return list(map(sum, zip(self._opened[0].bytes_by_slot, *self._kept_needs, strict=True)))

    @property
    def lacks_leased(self) -> bool:
        return bool(self._opened and self.is_leased and self._opened[1].lacks_leased())

    @property
    def is_leased(self) -> bool:
        return time.monotonic() - self._leased_at < _LEASE_MEMORY_SECONDS

    @property
    def has_rows(self) -> bool:
        return bool(self.model.versions and self.model.versions.held)

    @property
    def is_done(self) -> bool:
        """Whether it has been removed, and no caller needs it any more."""
        waited, versions = time.monotonic() - self._removed_at, self.model.versions
        if not self.model.is_removed or versions is None:
            return self.model.is_removed
        is_unused = time.monotonic() - max(self._removed_at, self._leased_at) > _LINGER_SECONDS
        return (is_unused and not versions.is_leased()) or waited > _LONGEST_REMOVAL_SECONDS

    def record_leases(self, request: StatusRequest) -> None:
        if self._opened:
            versions = self._opened[1]
            was_leased = versions.is_leased()
            versions.record_leases(request)
            if was_leased or versions.is_leased():
                self._leased_at = time.monotonic()

    def set_removed(self, is_removed: bool) -> None:
        if is_removed != self.model.is_removed:
            log.info("model %r %s", self.model.name, "was removed" if is_removed else "is back")
            self.model.is_removed, self._removed_at = is_removed, time.monotonic()
            self._on_change()

    async def poll(self) -> None:
        """Look at its folder. That may show a new version, or another model in its place."""
        if self._opened is None:
            await self._open()
            return
        if has_changed := await (versions := self._opened[1]).poll_directory():
            self.folder.note_change()
            self._kept_needs = await asyncio.to_thread(self.folder.kept_needs, self._settings)
        is_held = versions.wanted.id in versions.held
        is_replaced = not is_held and await asyncio.to_thread(
            self.folder.holds_another_model, self.model.id
        )
        self.set_removed(is_replaced)
        if has_changed and self._loading is None and not is_replaced:
            await self._open()  # Its next version may need less memory.

    def start(self, is_leased_only: bool) -> None:
        """It has been given memory."""
        if self._opened:
            self._opened[1].set_leased_only(is_leased_only)
        if self._opened and self._loading is None:
            self.model.versions = versions = self._opened[1]
            self._loading = asyncio.create_task(versions.load_and_drop(lambda: None, may_end=False))
            self._set_problem("")

    async def stop(self, problem: str = "") -> None:
        """Free its rows, once the calls that are under way have ended."""
        self._set_problem(problem)
        if self._loading is not None and (versions := self.model.versions):
            self._loading.cancel()
            self.model.versions = self._loading = None
            await versions.drop_all()
            if problem:
                await self._open()  # Anew, since the old loader's thread may still be running.

    def raise_if_failed(self) -> None:
        if self._loading is not None and self._loading.done():
            self._loading.result()

    async def _open(self) -> None:
        try:
            arguments = self._settings, self._memory, self._on_change
            opened = await asyncio.to_thread(self.folder.open, *arguments)
            self._kept_needs = await asyncio.to_thread(self.folder.kept_needs, self._settings)
        except Error as error:
            self._opened = self._opened if self._loading else None
            self._set_problem(str(error))
            return
        if self._loading is None:
            self._opened, self.model.id = opened, opened[0].model.id
            self._on_change()

    def _set_problem(self, problem: str) -> None:
        if problem != self.model.problem:
            if problem:
                log.error("cannot serve model %r: %s", self.model.name, problem)
            self.model.problem = problem
            self._on_change()
