"""Runs a server process's event loop."""

from collections.abc import Callable, Coroutine
from typing import Any

import uvloop

from shardbag.cli.options.server import ServerOptions
from shardbag.process.allocator import keep_freed_memory
from shardbag.process.logs import set_up_logs


def run_server(
    name: str, options: ServerOptions, main: Callable[[], Coroutine[Any, Any, None]]
) -> None:
    set_up_logs(name, options.log_format, options.log_level)
    keep_freed_memory()
    # The loop is not closed: that would wait for a thread that may be loading a large model.
    uvloop.new_event_loop().run_until_complete(main())
