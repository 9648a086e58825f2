"""One subfolder of a root: whether it holds a model, and when to look at it again."""

import logging
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, replace

from shardbag.base.errors import Error, InvalidModel
from shardbag.store.backends.retries import polling
from shardbag.store.directory import ModelDirectory
from shardbag.store.lines import kept_beside_wanted
from shardbag_shards.versions.loaded_version import Hardware, Planning
from shardbag_shards.versions.loader import Loader, slot_bytes
from shardbag_shards.versions.manager import RetentionSettings, VersionManager
from shardbag_shards.versions.memory import SharedMemory

log = logging.getLogger(__name__)

# Storage that gives no sign of changes is polled at full pace for this long after one.
_BUSY_SECONDS = 60.0


@dataclass(frozen=True)
class ShardSettings:
    """What every model of a shard is loaded with."""

    slot: int
    planning: Planning
    hardware: Hardware
    retention: RetentionSettings


class Folder:
    """Polling every model at full pace would keep an idle shard busy, so quiet ones get less.

    Its methods block.
    """

    def __init__(self, name: str, directory: ModelDirectory) -> None:
        self.name, self.directory = name, directory
        self._stamp: Hashable = None
        self._polled_at = self._changed_at = -float("inf")

    def is_due(self, quiet_seconds: float) -> bool:
        """Whether to poll it now. A quiet folder is polled once in `quiet_seconds`."""
        now, stamp = time.monotonic(), self.directory.files.stamp()
        has_changed = stamp != self._stamp
        is_busy = stamp is None and now - self._changed_at < _BUSY_SECONDS
        if stamp is not None:  # Only a file that is mended in place can go unseen.
            quiet_seconds *= 4
        if not (has_changed or is_busy or now - self._polled_at >= quiet_seconds):
            return False
        self._stamp, self._polled_at = stamp, now
        return True

    def note_change(self) -> None:
        self._changed_at = time.monotonic()

    @polling()
    def has_versions(self) -> bool:
        """A folder that cannot be read may have some."""
        try:
            return bool(self.directory.numbers())
        except InvalidModel:
            return True

    @polling()
    def holds_another_model(self, model_id: str) -> bool:
        try:
            return self.directory.newest().model_id != model_id
        except InvalidModel:
            return False

    @polling()
    def kept_needs(self, settings: ShardSettings) -> list[list[int]]:
        """For each line that is kept beside the wanted version's: its bytes on every slot."""
        planning = replace(settings.planning, name=self.name)
        with suppress(Error):
            kept = kept_beside_wanted(self.directory) if planning.memory else []
            return [slot_bytes(planning.model(each).plan, each) for each in kept]
        return []

    @polling()
    def open(
        self, settings: ShardSettings, memory: SharedMemory, on_change: Callable[[], None]
    ) -> tuple[Loader, VersionManager]:
        """Plans it, and loads no rows yet. Whatever is wrong with it concerns only this model."""
        planning = replace(settings.planning, name=self.name)
        try:
            loader = Loader(self.directory, settings.slot, planning, settings.hardware, memory)
            return loader, VersionManager(self.directory, loader, settings.retention, on_change)
        except Error:
            raise
        except Exception as error:
            log.debug("cannot open model %r", self.name, exc_info=error)
            raise Error(f"{type(error).__name__}: {error}") from None
