"""The processes that `serve` and `shard --processes` start, and that end when their parent does.

Parent and child share a socket. The child writes JSON lines to it: its port, that it is ready,
and any fatal error. If the parent writes a byte, the child says what its /readyz would. It drains
and exits when the socket closes, as it does even if the parent is killed.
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
        """The process that started this one as a `Child`, if one did."""
        descriptor = os.environ.get(_PARENT_VARIABLE)
        return None if descriptor is None else cls(int(descriptor))

    def tell(self, **news: object) -> None:
        with suppress(OSError):
            self._socket.sendall(json.dumps(news).encode() + b"\n")

    async def report_to_parent(self, server: "Server") -> None:
        """Tell the parent the port, then that we are ready. Stop if the parent goes."""
        loop = asyncio.get_running_loop()

        def heard() -> None:
            with suppress(ConnectionError):
                if self._socket.recv(1):
                    self.tell(unready=server.why_unready())
                    return
            loop.remove_reader(self._socket)
            # As a failure, which skips the drain delay: a successor may be waiting for the ports.
            server.stop(Error("its parent has gone"))

        # `heard` keeps the socket alive. If it closed, the parent would take us for dead.
        loop.add_reader(self._socket, heard)
        self.tell(port=server.address.port)
        await server.is_ready.wait()
        self.tell(ready=True)


class Child:
    """The parent's end. It starts `shardbag ARGUMENTS`; await `follow` next."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self.news: dict[str, Any] = {}
        self._answer: asyncio.Future[str] | None = None
        self._link, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "shardbag", *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=_environment() | {_PARENT_VARIABLE: str(theirs.fileno())},
                # Ctrl-C must reach the parent alone: a router needs its shards while it drains.
                start_new_session=True,
            )

    async def follow(self, on_port: Callable[[int], None] = lambda port: None) -> None:
        """Return once it has exited. Cancelling this ends it."""
        try:
            async for latest in _read_news(self._link):
                self.news |= latest
                if "port" in latest:
                    on_port(latest["port"])
                if "unready" in latest and self._answer is not None:
                    self._answer.set_result(latest["unready"])
                    self._answer = None
        except asyncio.CancelledError:
            if "port" not in self.news:
                self.process.kill()  # Still starting: it has nothing to drain, and is not watching.
            raise
        finally:
            self._link.close()
            await _wait_or_kill(self.process)

    async def why_unready(self) -> str:
        """Its event loop answers, so this waits for as long as that hangs."""
        if self._answer is None:
            self._answer = asyncio.get_running_loop().create_future()
            with suppress(OSError):  # `follow` reports its end.
                self._link.send(b"?")
        return await asyncio.shield(self._answer)

    @property
    def ending(self) -> str:
        code = self.process.returncode
        return f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"


async def keep_running(name: str, arguments: Sequence[str], on_port: Callable[[int], None]) -> None:
    """Run `shardbag ARGUMENTS` until cancelled, and start it again if it dies once it is ready."""
    while True:
        child = Child(arguments)
        await child.follow(on_port)
        news, how = child.news, child.ending
        if not news.get("ready"):
            raise Error(f"{name}: {news.get('error') or f'it {how} before it was ready'}")
        log.warning("%s %s; starting it again. %s", name, how, news.get("error", ""))


async def _read_news(link: socket.socket) -> AsyncIterator[dict[str, Any]]:
    link.setblocking(False)
    unread = b""
    with suppress(ConnectionResetError):  # It died with a question unread.
        while chunk := await asyncio.get_running_loop().sock_recv(link, 2**16):
            *lines, unread = (unread + chunk).split(b"\n")
            for line in lines:
                yield json.loads(line)


def _environment() -> dict[str, str]:
    """A child's settings are all in its arguments; inherited ones were meant for the parent."""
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
