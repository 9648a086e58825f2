"""Real shards on the device and a router, on loopback. What they print goes to the check's log."""

import os
import random
import socket
import subprocess
import sys
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from benchmarks.gpu_check.part import Check, Failed, wait_until

HOST = "127.0.0.1"
COMMAND = (sys.executable, "-m", "shardbag")
_REHEARSAL = Path(__file__).with_name("rehearsal")
_START_SECONDS = 120


class Fleet:
    """`address` is the router's, and `shards` are their HTTP ports."""

    def __init__(self, address: str, shards: list[int], processes: list[subprocess.Popen]) -> None:
        self.address, self.shards, self._processes = address, shards, processes

    def samples(self, name: str) -> list[list[Sample]]:
        """Each shard's."""
        self.check_running()
        pages = [text_string_to_metric_families(_get(port, "/metrics")) for port in self.shards]
        return [[s for family in page for s in family.samples if s.name == name] for page in pages]

    def metric(self, name: str) -> list[int]:
        """For each shard, the sum of its samples."""
        by_shard = self.samples(name)
        if not all(by_shard):
            raise Failed(f"a shard's metrics have no {name}")
        return [int(sum(sample.value for sample in samples)) for samples in by_shard]

    def check_running(self) -> None:
        for process in self._processes:
            if process.poll() is not None:
                raise Failed(f"a {process.args[3]} ended with status {process.returncode}")

    def is_ready(self, ports: Sequence[int]) -> bool:
        self.check_running()
        with suppress(OSError):
            return all(_get(port, "/readyz") for port in ports)
        return False


@contextmanager
def start_fleet(check: Check, *arguments: object, processes: int | None = None) -> Iterator[Fleet]:
    """Two shards, with a kernel each if there are two; or else one `shard --processes`.

    It fails unless every shard holds rows on the device, and by the end has pooled some.
    """
    count = processes or 2
    kernels = cycle(check.serving_kernels[: 1 if processes else None])
    asked = [next(kernels) for _ in range(count)]
    first = _free_ports(2 * count + 3)
    # The router's two, the shards' gRPC ports, one for the probes of all, and their HTTP ports.
    ports = range(first + 2, first + 2 + count)
    http_ports = range(ports.stop + 1, ports.stop + 1 + count)
    # With several GPUs too, all take the one whose memory is watched.
    shard = ["shard", *arguments, f"--shards={count}", f"--device={check.device}", "--gpu=0"]
    shard += ["--keep-previous-seconds=0", "--poll-seconds=0.05"]
    if processes:
        own = [[f"--processes={count}", *_options(0, asked[0], ports[0], ports.stop)]]
    else:
        own = list(map(_options, range(count), asked, ports, http_ports))
    router = ["router", "--local-bytes=0", f"--port={first}", f"--http-port={first + 1}"]
    router += [f"--shard={HOST}:{port}" for port in ports]

    with ExitStack() as stack:
        commands = [*([*shard, *each] for each in own), router]
        running = [stack.enter_context(_running(check, *command)) for command in commands]
        fleet = Fleet(f"{HOST}:{first}", list(http_ports), running)
        wait_until(lambda: fleet.is_ready(http_ports), "the shards are ready", _START_SECONDS)
        _check_devices(check, fleet, asked)
        wait_until(lambda: fleet.is_ready([first + 1]), "the router is ready")
        yield fleet
        if not all(pooled := fleet.metric("shardbag_shard_ids_total")):
            raise Failed(f"not every shard pooled rows: they looked up {pooled}")


def _options(index: int, kernel: str, port: int, http_port: int) -> list[str]:
    return [f"--index={index}", f"--kernel={kernel}", f"--port={port}", f"--http-port={http_port}"]


def _check_devices(check: Check, fleet: Fleet, kernels: Sequence[str]) -> None:
    labels = [info.labels for (info,) in fleet.samples("shardbag_shard_info")]
    found = [f"{each['kernel']} on {each['device']}" for each in labels]
    asked = [f"{kernel} on {'cpu' if check.is_rehearsal else 'cuda:0'}" for kernel in kernels]
    check.record(shards=found)
    if found != asked:
        raise Failed(f"the shards report {found}, but were asked for {asked}")
    if not all(sizes := fleet.metric("shardbag_shard_gpu_row_bytes")):
        raise Failed(f"not every shard holds rows on its GPU: they hold {sizes} bytes there")


@contextmanager
def _running(check: Check, *arguments: object) -> Iterator[subprocess.Popen]:
    paths = [os.environ["PYTHONPATH"], *([str(_REHEARSAL)] if check.is_rehearsal else [])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    with subprocess.Popen([*COMMAND, *map(str, arguments)], env=environment) as process:
        try:
            yield process
        finally:
            process.kill()  # The children of `shard --processes` then end by themselves.


def run_command(*arguments: object) -> str:
    """What a `shardbag` command prints."""
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise Failed(f"shardbag {arguments[0]} failed: {done.stderr.strip()}")
    return done.stdout


def _get(port: int, path: str) -> str:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{HOST}:{port}{path}", timeout=30) as reply:
        return reply.read().decode()


def _free_ports(count: int) -> int:
    """The first of a run. It lies below the ports that connections take, and those of the tests."""
    while True:
        first = random.randrange(10_100, 12_000 - count)
        with suppress(OSError), ExitStack() as probes:
            for port in range(first, first + count):
                probes.enter_context(socket.socket()).bind((HOST, port))
            return first
