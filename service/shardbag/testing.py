"""A temporary cluster for your own tests."""

import asyncio
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from torch import nn

from shardbag.base.errors import DeadlineExceeded, InvalidModel, Unavailable
from shardbag.client.sync_client import Client
from shardbag.model.schema import Sharding
from shardbag.process.children import keep_running
from shardbag.store.directory import ModelDirectory
from shardbag.torch.exporting import export

__all__ = ["serve"]


@contextmanager
def serve(
    model: nn.Module | str | Path,
    *,
    shards: int = 2,
    sharding: Sharding = "auto",
    timeout: float = 120.0,
    **export_options: Any,
) -> Iterator[str]:
    """Serve a module, or a model directory, from real processes on loopback. Gives the address.

    A module is exported to a temporary directory, with `export_options`, and is not changed.
    `timeout` is the seconds that starting may take. The processes end with the block, or with
    this process.
    """
    with ExitStack() as cleanup:
        if isinstance(model, nn.Module):
            scratch = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="shardbag-"))
            directory: str | Path = Path(scratch, "model")
            export(model, directory, **export_options)
        elif export_options:
            raise InvalidModel(
                f"{model} is exported already, so {list(export_options)} do not apply"
            )
        else:
            directory = model
            ModelDirectory(directory).newest()  # Says what is wrong with it before anything starts.
        options = [f"--shards={shards}", f"--sharding={sharding}", "--port=0", "--http-port=0"]
        arguments = ["serve", *options, "--log-level=error", "--", str(directory)]

        # On a thread, since the caller's own may be running an event loop.
        ports: list[int] = []
        stop: Future[None] = Future()
        thread = cleanup.enter_context(ThreadPoolExecutor(1, "shardbag-testing"))
        cleanup.callback(stop.set_result, None)
        running = thread.submit(asyncio.run, _run(arguments, ports, stop))
        yield _wait_until_ready(ports, running, timeout)


async def _run(arguments: Sequence[str], ports: list[int], stop: Future[None]) -> None:
    """Ends when told to stop, or raises why the server did."""
    server = asyncio.create_task(keep_running("the test cluster", arguments, ports.append))
    asyncio.wrap_future(stop).add_done_callback(lambda _: server.cancel())
    with suppress(asyncio.CancelledError):
        await server


def _wait_until_ready(ports: list[int], running: Future[None], timeout: float) -> str:
    give_up_at = time.monotonic() + timeout
    while time.monotonic() < give_up_at:
        if ports:
            address = f"127.0.0.1:{ports[-1]}"
            with suppress(Unavailable, DeadlineExceeded), Client(address) as client:
                client.model()
                return address
        if wait([running], timeout=0.1).done:
            running.result()
    raise DeadlineExceeded(f"the test cluster was not ready within {timeout:g} s")
