"""Starts servers on loopback, and reads what they use."""

import contextlib
import ctypes
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).resolve().parent.parent
HOST = "127.0.0.1"
START_TIMEOUT = 300

_libc = ctypes.CDLL(None)
_handed_out: set[int] = set()


class BenchmarkError(Exception):
    """The measurement cannot be made, or would not mean anything."""


@dataclass(frozen=True)
class Server:
    """A front process, and any workers that it starts."""

    process: subprocess.Popen[bytes]
    port: int
    http_port: int | None
    log: Path

    @property
    def address(self) -> str:
        return f"{HOST}:{self.port}"

    def workers(self) -> list[psutil.Process]:
        return psutil.Process(self.process.pid).children(recursive=True)

    def get(self, path: str) -> str:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{HOST}:{self.http_port}{path}", timeout=5) as reply:
            return str(reply.read().decode())

    def metric(self, name: str) -> float:
        """The sum of its samples."""
        families = text_string_to_metric_families(self.get("/metrics"))
        values = [each.value for family in families for each in family.samples if each.name == name]
        if not values:
            raise BenchmarkError(f"/metrics has no {name}")
        return float(sum(values))

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + START_TIMEOUT
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                if self.http_port is None:
                    socket.create_connection((HOST, self.port), timeout=5).close()
                else:
                    self.get("/readyz")
                return
            except OSError:
                time.sleep(0.1)
        raise self._failure()

    def check_running(self) -> None:
        if self.process.poll() is not None:
            raise self._failure()

    def _failure(self) -> BenchmarkError:
        output = self.log.read_text(errors="replace")[-4000:]
        return BenchmarkError(f"{self.process.args!r} did not become ready. It printed:\n{output}")


def launch(
    module: str,
    *arguments: object,
    python: str | Path = sys.executable,
    environment: Mapping[str, str] = {},
) -> contextlib.AbstractContextManager[Server]:
    """Run `python -m module` on free ports. It starts in the background, so several can at once."""
    port = free_port()
    http_port = free_port() if module == "shardbag" else None
    command = [str(python), "-m", module, *map(str, arguments), "--port", str(port)]
    command += ["--http-port", str(http_port)] if http_port else []
    return run_server(command, port, http_port, environment)


@contextlib.contextmanager
def run_server(
    command: list[str], port: int, http_port: int | None = None, environment: Mapping[str, str] = {}
) -> Iterator[Server]:
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen(
            command, cwd=ROOT, stdout=log, stderr=log, env={**os.environ, **environment}
        )
        server = Server(process, port, http_port, Path(log.name))
        try:
            yield server
        finally:
            # Nothing is worth draining, and a polite stop of many servers takes seconds.
            workers = server.workers() if process.poll() is None else []
            process.kill()
            for worker in workers:
                with contextlib.suppress(psutil.NoSuchProcess):
                    worker.kill()
            process.wait()


def free_port() -> int:
    while True:
        with socket.socket() as probe:
            probe.bind((HOST, 0))
            port: int = probe.getsockname()[1]
        if port not in _handed_out:
            _handed_out.add(port)
            return port


def cpu_seconds(pids: list[int]) -> float:
    """User and system time of all threads, to the nanosecond. /proc counts in 10 ms ticks."""
    total = 0
    for pid in pids:
        clock = ctypes.c_int()
        if error := _libc.clock_getcpuclockid(pid, ctypes.byref(clock)):
            raise BenchmarkError(f"process {pid} has no CPU clock: {os.strerror(error)}")
        total += time.clock_gettime_ns(clock.value)
    return total / 1e9


def tcp_bytes_received(pids: list[int]) -> float:
    """The payload that these processes' open TCP connections have received, says the kernel."""
    command = ["ss", "--tcp", "--info", "--numeric", "--processes", "--oneline"]
    try:
        sockets = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except FileNotFoundError:
        raise BenchmarkError("counting TCP bytes needs `ss`, from the package iproute2") from None
    found = re.findall(r"pid=(\d+),.* bytes_received:(\d+)", sockets)
    return sum(int(count) for pid, count in found if int(pid) in pids)


Meter = Callable[[list[int]], float]


def memory(pid: int) -> dict[str, int]:
    """Resident bytes: in all, and those that are the process's own, not pages of a file."""
    status = Path(f"/proc/{pid}/status").read_text()
    kib = {name: int(size) for name, size in re.findall(r"(\w+):\s+(\d+) kB", status)}
    return {"resident": 1024 * kib["VmRSS"], "private": 1024 * (kib["RssAnon"] + kib["RssShmem"])}
