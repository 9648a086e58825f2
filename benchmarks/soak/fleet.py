"""Two shards with two replicas each and two routers, which can be stopped and started again."""

import asyncio
import json
import random
import socket
import ssl
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from benchmarks.processes import HOST, ROOT, BenchmarkError, Server

_WAIT_SECONDS = 120
# Below the range from which the kernel picks ports, so none is taken while its server is down.
# The tests, which may run beside a soak, take theirs from 12,000 up.
_ports = iter(random.sample(range(10_000, 12_000), 1000))


Https = Callable[[], ssl.SSLContext]
"""Gives the context for each request to a server that has TLS."""


@dataclass(frozen=True)
class _TlsServer(Server):
    https: Https

    def get(self, path: str) -> str:
        secure = urllib.request.HTTPSHandler(context=self.https())
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), secure)
        with opener.open(f"https://{HOST}:{self.http_port}{path}", timeout=5) as reply:
            return str(reply.read().decode())


class Member:
    """A process that keeps its ports when it is started again."""

    def __init__(self, name: str, *arguments: object, https: Https | None = None) -> None:
        self.name, self.role, self._https = name, str(arguments[0]), https
        self._ports = free_port(), free_port()
        self._command = [sys.executable, "-m", "shardbag", *map(str, arguments)]
        self._command += [f"--port={self._ports[0]}", f"--http-port={self._ports[1]}"]
        self._log = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115
        self.start()

    def start(self) -> None:
        self.process = subprocess.Popen(self._command, cwd=ROOT, stdout=self._log, stderr=self._log)
        parts = self.process, *self._ports, Path(self._log.name)
        self.server = Server(*parts) if self._https is None else _TlsServer(*parts, self._https)

    def is_ready(self) -> bool:
        if self.process.poll() is not None:
            output = self.server.log.read_text(errors="replace")[-4000:]
            raise BenchmarkError(f"{self.name} has exited. It printed:\n{output}")
        with suppress(OSError):
            return bool(self.server.get("/readyz"))
        return False

    def has_shards(self, count: int) -> bool:
        if not self.is_ready():
            return False
        replicas = json.loads(self.server.get("/v1/shards"))["replicas"]
        return [replica["state"] for replica in replicas] == ["serving"] * count

    async def exit_status(self) -> int:
        await wait_until(lambda: self.process.poll() is not None, f"{self.name} exits")
        return self.process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.process.kill()
        self.process.wait()
        self._log.close()


class Fleet:
    """`flags` go to every process."""

    def __init__(self, model: Path, flags: Sequence[str] = (), https: Https | None = None) -> None:
        self._flags, self._https = flags, https
        shard = "shard", model, "--shards=2", "--device=cpu", *flags
        self.replicas = [
            [
                Member(f"shard {slot}{letter}", *shard, f"--index={slot}", https=https)
                for letter in "ab"
            ]
            for slot in range(2)
        ]
        self.shards = [member for pair in self.replicas for member in pair]
        self.routers = [self.router(f"router {letter}") for letter in "ab"]
        self.addresses = [router.server.address for router in self.routers]

    def router(self, name: str, *flags: str) -> Member:
        shards = ",".join(shard.server.address for shard in self.shards)
        return Member(name, "router", f"--shard={shards}", *self._flags, *flags, https=self._https)

    async def wait_whole(self, *more_routers: Member) -> None:
        def is_whole() -> bool:
            return all(shard.is_ready() for shard in self.shards) and all(
                router.has_shards(len(self.shards)) for router in (*self.routers, *more_routers)
            )

        try:
            await wait_until(is_whole, "every router has every replica")
        except BenchmarkError as error:
            logs = [member.server.log.read_text()[-1000:] for member in self.shards + self.routers]
            raise BenchmarkError(f"{error}. They printed:\n" + "\n".join(logs)) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for member in self.routers + self.shards:
            member.__exit__()


async def wait_until(condition: Callable[[], bool], what: str) -> None:
    """`condition` may block, so it runs on a thread while the load goes on."""
    give_up_at = time.monotonic() + _WAIT_SECONDS
    while not await asyncio.to_thread(condition):
        if time.monotonic() > give_up_at:
            raise BenchmarkError(f"gave up waiting until {what}")
        await asyncio.sleep(0.05)


def free_port() -> int:
    for port in _ports:
        with socket.socket() as probe, suppress(OSError):
            probe.bind((HOST, port))
            return port
    raise BenchmarkError("there is no free port")
