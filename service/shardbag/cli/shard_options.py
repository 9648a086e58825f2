"""Options of the commands that run shards: `serve` and `shard`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from shardbag.cli.options import option
from shardbag.cli.plan import MemoryOption, ShardingOption
from shardbag_shards.kernels.interface import DeviceChoice, KernelChoice

if TYPE_CHECKING:
    from shardbag_shards.loading import Hardware, Planning

_SHARDS = "Shards"


@dataclass(frozen=True)
class ShardOptions:
    sharding: ShardingOption = "auto"
    memory: MemoryOption = None
    plan: Annotated[
        Path | None, option("plan", "A plan from `plan --json`, in place of deriving one.", _SHARDS)
    ] = None
    device: Annotated[
        DeviceChoice, option("device", "Where rows are held; auto takes a GPU if any.", _SHARDS)
    ] = "auto"
    kernel: Annotated[KernelChoice, option("kernel", "What pools them.", _SHARDS)] = "auto"
    threads: Annotated[
        int | None,
        option("threads", "Threads that pool; by default one a core.", _SHARDS, min=1, max=1024),
    ] = None

    def planning(self, num_shards: int) -> "Planning":
        from shardbag_shards.loading import Planning

        return Planning(num_shards, self.sharding, self.memory, self.plan)

    def hardware(self, gpu: int) -> "Hardware":
        from shardbag_shards.loading import Hardware

        return Hardware(self.device, self.kernel, gpu, self.threads)
