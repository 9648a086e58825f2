"""Object storage answers only 503 for a time, while lookups go on and an update is published."""

import asyncio
import json
import shutil
from argparse import Namespace
from time import monotonic

import pytest

from benchmarks.harness import Row
from benchmarks.processes import BenchmarkError
from benchmarks.soak.fleet import Fleet, wait_until
from benchmarks.soak.steady import light_lookups
from benchmarks.soak.traffic import Reference
from tests.deploy.support.s3 import aws_variables, seaweedfs
from tests.deploy.support.storage_proxy import StorageProxy

_URL = "s3://models/soak"
# A writer pauses for up to 4 s between tries.
_RESUME_SECONDS = 10


async def storage_outage(
    fleet: Fleet, reference: Reference, options: Namespace, broken: list[str]
) -> dict[str, list[Row]]:
    if shutil.which("weed") is None:
        raise BenchmarkError("the storage outage needs SeaweedFS's `weed` on PATH")
    (folder := reference.path.with_name("storage")).mkdir()
    with (
        pytest.MonkeyPatch.context() as environment,
        seaweedfs(folder, environment) as port,
        StorageProxy(port) as proxy,
    ):
        for name, value in aws_variables(proxy.port).items():
            environment.setenv(name, value)
        environment.setenv("SHARDBAG_CACHE_DIR", str(folder / "cache"))
        own = Reference(_URL, options.seed)
        with Fleet(_URL) as in_bucket:
            await in_bucket.wait_whole()
            async with light_lookups(in_bucket, own, reference, broken) as lookups:
                await wait_until(lambda: lookups.have_reached(1), "lookups are answered")
                proxy.go_down(options.outage_seconds)
                before, update = (
                    lookups.answered,
                    asyncio.create_task(asyncio.to_thread(own.update)),
                )
                await asyncio.sleep(0.9 * options.outage_seconds)
                reporting = await asyncio.to_thread(_shards_reporting, in_bucket)
                await asyncio.sleep(proxy.down_until - monotonic())
                answered = lookups.answered - before
                await update
                await wait_until(lambda: lookups.have_reached(2), "the update is served")
                resumed = monotonic() - proxy.down_until
    if reporting < len(in_bucket.shards):
        broken.append(f"only {reporting} shards reported the storage outage")
    if resumed > _RESUME_SECONDS:
        broken.append(f"an update was served only {resumed:.1f} s after a storage outage")
    row = {
        "answered meanwhile": answered,
        "failed": lookups.errors.total(),
        "requests refused": sum(request.status == 503 for request in proxy.requests),
        "shards that reported it": reporting,
        "update served ms after": 1000 * resumed,
    }
    return {f"Object storage down for {options.outage_seconds:g} s": [row]}


def _shards_reporting(fleet: Fleet) -> int:
    replicas = json.loads(fleet.routers[0].server.get("/v1/shards"))["replicas"]
    return sum(bool(replica["status"] and replica["status"]["problem"]) for replica in replicas)
