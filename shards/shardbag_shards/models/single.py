"""The one model of a shard that was started on a model directory."""

import asyncio
from collections.abc import Callable

from shardbag.store.directory import ModelDirectory
from shardbag.v1.model_pb2 import ShardStatus
from shardbag.v1.shards_pb2 import StatusRequest
from shardbag_shards.models.folder import ShardSettings
from shardbag_shards.models.held_model import HeldModel
from shardbag_shards.versions.loader import Loader
from shardbag_shards.versions.manager import VersionManager


class SingleModel:
    """The `Models` of one directory. If no version of it can be loaded, the process ends."""

    def __init__(self, directory: ModelDirectory, settings: ShardSettings) -> None:
        loader = Loader(directory, settings.slot, settings.planning, settings.hardware)
        self._on_change: Callable[[], None] = lambda: None
        self._versions = VersionManager(
            directory, loader, settings.retention, lambda: self._on_change()
        )
        self._model = HeldModel(loader.model.name, loader.model.id, self._versions)
        self.all, self.are_several, self.only_name = [self._model], False, self._model.name

    def find(self, name: str) -> HeldModel:
        return self._model  # A call also names its version, by uid.

    def answer_status(self, request: StatusRequest, status: ShardStatus) -> None:
        self._versions.record_leases(request)
        self._model.describe(status)

    def why_unready(self) -> str:
        return self._versions.why_unready()

    async def run(self, on_change: Callable[[], None], set_ready: Callable[[], None]) -> None:
        self._on_change = on_change
        watching = asyncio.create_task(self._versions.watch_directory())
        loading = asyncio.create_task(self._versions.load_and_drop(set_ready))
        try:
            await asyncio.gather(watching, loading)
        finally:
            watching.cancel()
            loading.cancel()
