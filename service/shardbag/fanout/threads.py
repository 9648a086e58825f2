"""Work that would hold up an event loop."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


async def off_the_loop(work: Callable[..., T], *arguments: Any) -> T:
    try:
        running = asyncio.get_running_loop().run_in_executor(None, work, *arguments)
    except RuntimeError:  # Thread pools take no work once the main thread has ended.
        return work(*arguments)
    return await running
