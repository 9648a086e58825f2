"""The planner's options, which `plan` and the servers share."""

from typing import Annotated

import typer

from shardbag.base.sizes import parse_bytes
from shardbag.cli.options.client import option
from shardbag.model.schema import Sharding


def _parse_memory(text: str) -> int:
    try:
        return parse_bytes(text)
    except (ValueError, OverflowError):
        raise typer.BadParameter(f"{text!r} is not a size; write it like 512MiB or 80GiB") from None


ShardingOption = Annotated[
    Sharding,
    option("sharding", "How to place the tables that state no sharding of their own."),
]
MemoryOption = Annotated[
    int | None,
    option(
        "memory",
        "The most table bytes that one shard may hold, such as 80GiB.",
        parser=_parse_memory,
        metavar="SIZE",
    ),
]
GpuMemoryOption = Annotated[
    int | None,
    option(
        "gpu-memory",
        "The most row bytes that one shard keeps on its GPU. The host pools the rest.",
        parser=_parse_memory,
        metavar="SIZE",
    ),
]
