"""Shard processes that `serve` starts, and that end with it however it ends.

Parent and child share a socket. The child writes JSON lines to it: its port, that it is ready,
and any fatal error. It drains and exits when the socket closes, as it does even if the parent is
killed.
"""

import asyncio
import json
import logging
import os
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from shardbag.base.errors import Error

if TYPE_CHECKING:
    from shardbag.process.server import Server

log = logging.getLogger(__name__)

_EXIT_SECONDS = 5
_PARENT_VARIABLE = "SHARDBAG_PARENT_FD"


class Parent:
    """The child's end."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=os.dup(descriptor))

    @classmethod
    def find(cls) -> "Parent | None":
        """The process that started this one with `keep_running`, if one did."""
        descriptor = os.environ.get(_PARENT_VARIABLE)
        return None if descriptor is None else cls(int(descriptor))

    def tell(self, **news: object) -> None:
        with suppress(OSError):
            self._socket.sendall(json.dumps(news).encode() + b"\n")

    async def report_to_parent(self, server: "Server") -> None:
        """Tell the parent the port, then that we are ready. Stop if the parent goes."""
        loop = asyncio.get_running_loop()

        def gone() -> None:
            loop.remove_reader(self._socket)
            server.stop()

        # `gone` keeps the socket alive. If it closed, the parent would take us for dead.
        loop.add_reader(self._socket, gone)
        self.tell(port=server.address.port)
        await server.is_ready.wait()
        self.tell(ready=True)


async def keep_running(name: str, arguments: Sequence[str], on_port: Callable[[int], None]) -> None:
    """Run `shardbag ARGUMENTS` until cancelled, and start it again if it dies once it is ready."""
    while True:
        news, code = await _run_once(arguments, on_port)
        how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        if not news.get("ready"):
            raise Error(f"{name}: {news.get('error') or f'it {how} before it was ready'}")
        log.warning("%s %s; starting it again. %s", name, how, news.get("error", ""))


async def _run_once(
    arguments: Sequence[str], on_port: Callable[[int], None]
) -> tuple[dict[str, Any], int]:
    ours, theirs = socket.socketpair()
    with theirs:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "shardbag", *arguments],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=_environment() | {_PARENT_VARIABLE: str(theirs.fileno())},
            # Ctrl-C must reach the router alone, which needs its shards while it drains.
            start_new_session=True,
        )
    news: dict[str, Any] = {}
    try:
        async for latest in _read_news(ours):
            news |= latest
            if "port" in latest:
                on_port(latest["port"])
    except asyncio.CancelledError:
        if "port" not in news:
            child.kill()  # It is still starting: it has nothing to drain, and is not yet watching.
        raise
    finally:
        ours.close()
        await _wait_or_kill(child)
    return news, child.returncode


async def _read_news(link: socket.socket) -> AsyncIterator[dict[str, Any]]:
    link.setblocking(False)
    unread = b""
    while chunk := await asyncio.get_running_loop().sock_recv(link, 2**16):
        *lines, unread = (unread + chunk).split(b"\n")
        for line in lines:
            yield json.loads(line)


def _environment() -> dict[str, str]:
    """A child's settings are all in its arguments; inherited ones were meant for the router."""
    return {name: value for name, value in os.environ.items() if not name.startswith("SHARDBAG_")}


async def _wait_or_kill(child: subprocess.Popen[bytes]) -> None:
    try:
        for _ in range(50 * _EXIT_SECONDS):
            if child.poll() is not None:
                return
            await asyncio.sleep(0.02)
    finally:
        child.kill()
        child.wait()
