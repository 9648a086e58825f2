"""Routers restart and freeze behind HAProxy, which clients know as one TCP address."""

import asyncio
import itertools
import shutil
import signal
import tempfile
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from benchmarks.harness import Row
from benchmarks.processes import HOST, BenchmarkError, run_server
from benchmarks.soak.fleet import Fleet, Member, free_port
from benchmarks.soak.steady import SteadyLookups
from benchmarks.soak.traffic import Reference
from shardbag import AsyncClient

_DEADLINE_SECONDS, _FREEZE_SECONDS, _SETTLE_SECONDS = 2.0, 5.0, 1.0
# Without health checks, so that it goes on picking a router that is frozen or gone.
_CONFIG = """
global
  maxconn 200
listen routers
  mode tcp
  bind {host}:{port}
  balance roundrobin
  retries 0
  timeout connect 1s
  timeout client 5m
  timeout server 5m
"""


async def behind_haproxy(
    fleet: Fleet, reference: Reference, options: Namespace, broken: list[str]
) -> dict[str, list[Row]]:
    longest: dict[str, list[float]] = defaultdict(list)
    faults = list(itertools.product(("terminate", "freeze", "kill"), fleet.routers))
    with _haproxy(fleet) as address:
        clients = [
            AsyncClient(address, _DEADLINE_SECONDS),
            AsyncClient(address, _DEADLINE_SECONDS, transport="grpcio"),
            AsyncClient(address, _DEADLINE_SECONDS, direct=True),
        ]
        async with SteadyLookups(reference, clients, broken, "behind HAProxy") as lookups:
            await asyncio.sleep(_SETTLE_SECONDS)
            stop_at = monotonic() + options.network_seconds
            # The routers take turns, so each fault hits the one that the clients have moved to.
            for number, (fault, router) in enumerate(itertools.cycle(faults)):
                if number >= len(faults) and monotonic() > stop_at:
                    break
                lookups.longest_seconds = 0
                await _inflict(fault, router, broken)
                await fleet.wait_whole()
                await asyncio.sleep(_SETTLE_SECONDS)
                longest[fault].append(lookups.longest_seconds)
    return {
        "Requests behind HAProxy": [
            {"answered": lookups.answered, "failed": lookups.errors.total()}
        ],
        "Longest lookup during each fault of a router behind HAProxy": [
            {"fault": fault, "times": len(seconds), "longest ms": 1000 * max(seconds)}
            for fault, seconds in longest.items()
        ],
    }


async def _inflict(fault: str, router: Member, broken: list[str]) -> None:
    if fault == "freeze":
        router.process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(_FREEZE_SECONDS)
        router.process.send_signal(signal.SIGCONT)
        return
    router.process.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGTERM)
    if (status := await router.exit_status()) and fault == "terminate":
        broken.append(f"{router.name} exited with status {status} on SIGTERM")
    router.start()


@contextmanager
def _haproxy(fleet: Fleet) -> Iterator[str]:
    if (program := shutil.which("haproxy")) is None:
        raise BenchmarkError("this part needs `haproxy` on the PATH, from the package haproxy")
    port = free_port()
    with tempfile.NamedTemporaryFile("w", suffix=".cfg") as config:
        config.write(_CONFIG.format(host=HOST, port=port))
        config.writelines(f"  server r{n} {each}\n" for n, each in enumerate(fleet.addresses))
        config.flush()
        with run_server([program, "-db", "-f", config.name], port) as server:
            server.wait_until_ready()
            yield server.address
