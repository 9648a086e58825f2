"""Options of the commands that run shards: `serve` and `shard`."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shardbag.base.errors import Error
from shardbag.cli.options.client import option
from shardbag.cli.options.planner import GpuMemoryOption, MemoryOption, ShardingOption
from shardbag_shards.kernels.interface import DeviceChoice, KernelChoice
from shardbag_shards.kernels.spare_rows import DEFAULT_GPU_SHARE

if TYPE_CHECKING:
    from shardbag_shards.models.interface import Models
    from shardbag_shards.versions.loaded_version import Hardware, Planning
    from shardbag_shards.versions.manager import RetentionSettings

_SHARDS, _VERSIONS = "Shards", "Versions"


def _a_number(value: float) -> float:
    if math.isnan(value):  # It passes every check of a range.
        raise typer.BadParameter("nan is not a number")
    return value


def _version_option(name: str, text: str, **limits: float) -> Any:
    return option(name, text, _VERSIONS, callback=_a_number, **limits)


@dataclass(frozen=True)
class ShardOptions:
    """The flags that every shard takes. Its methods sort them into the shard's own settings."""

    root: Annotated[
        str | None,
        option(
            "root",
            "Serve every model directory in this folder, or s3://, gs:// or az:// prefix.",
            _SHARDS,
            metavar="DIR",
        ),
    ] = None
    default_model: Annotated[
        str | None,
        option(
            "default-model",
            "With --root: the model for requests that name none.",
            _SHARDS,
            metavar="NAME",
        ),
    ] = None
    sharding: ShardingOption = "auto"
    memory: MemoryOption = None
    plan: Annotated[
        Path | None, option("plan", "A plan from `plan --json`, in place of deriving one.", _SHARDS)
    ] = None
    device: Annotated[
        DeviceChoice, option("device", "Where rows are held; auto takes a GPU if any.", _SHARDS)
    ] = "auto"
    kernel: Annotated[KernelChoice, option("kernel", "What pools them.", _SHARDS)] = "auto"
    gpu_memory: GpuMemoryOption = None
    threads: Annotated[
        int | None,
        option(
            "threads", "Threads that pool; by default one a usable core.", _SHARDS, min=1, max=1024
        ),
    ] = None
    cache_dir: Annotated[
        Path | None,
        option("cache-dir", "Where rows from a bucket are kept on this machine.", _SHARDS),
    ] = None
    cache_volume: Annotated[
        bool,
        option("cache-volume", "Serve a mounted volume's rows from --cache-dir too.", _SHARDS),
    ] = False
    poll_seconds: Annotated[
        float,
        _version_option("poll-seconds", "How often to look for a new version.", min=0.01, max=3600),
    ] = 0.2
    keep_previous_seconds: Annotated[
        float,
        _version_option("keep-previous-seconds", "How long an unused version stays.", min=0),
    ] = 60.0
    update_room: Annotated[
        float,
        _version_option(
            "update-room", "GPU memory for row updates, as a share of the rows.", min=0, max=16
        ),
    ] = DEFAULT_GPU_SHARE

    def check_source(self, model_dir: str | None) -> None:
        if (model_dir is None) == (self.root is None):
            raise Error("give either a model directory, or --root and a folder of them")
        if self.root is None and self.default_model is not None:
            raise Error("--default-model only applies with --root")
        if self.root is not None and self.plan is not None:
            raise Error("--plan is one model's, so it does not go with --root")

    def models(self, model_dir: str | None, slot: int, num_shards: int, gpu: int) -> "Models":
        from shardbag.store.directory import ModelDirectory
        from shardbag.store.root import Root
        from shardbag_shards.models.folder import ShardSettings
        from shardbag_shards.models.root import RootOfModels
        from shardbag_shards.models.single import SingleModel

        settings = ShardSettings(
            slot, self.planning(num_shards), self.hardware(gpu), self.retention()
        )
        cache = self.cache_dir, self.cache_volume
        if model_dir is not None:
            return SingleModel(ModelDirectory(model_dir, *cache), settings)
        return RootOfModels(Root(self.root or "", *cache), self.default_model or "", settings)

    def planning(self, num_shards: int) -> "Planning":
        from shardbag_shards.versions.loaded_version import Planning

        return Planning(num_shards, self.sharding, self.memory, self.plan)

    def hardware(self, gpu: int) -> "Hardware":
        from shardbag_shards.versions.loaded_version import Hardware

        return Hardware(
            self.device, self.kernel, gpu, self.threads, self.update_room, self.gpu_memory
        )

    def retention(self) -> "RetentionSettings":
        from shardbag_shards.versions.manager import RetentionSettings

        return RetentionSettings(self.poll_seconds, self.keep_previous_seconds)
