"""Memory of a router and a CPU shard for a small and a large model, and the shard's load rate."""

import argparse
import asyncio
import itertools
import os
import tempfile
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import Row
from benchmarks.model import CACHE, Model
from benchmarks.processes import launch, memory
from benchmarks.rounds import Case, check, require_success
from benchmarks.system import System, connect
from shardbag.base.sizes import format_bytes, parse_bytes
from shardbag.loadgen.driver import closed_loop
from shardbag.loadgen.random_model import write_random_model
from shardbag.loadgen.shapes import Shape
from shardbag.loadgen.tally import Tally
from shardbag.model.schema import row_bytes

TABLES, DIM = 16, 128


def _write(path: Path, size: int) -> Model:
    """fp32, because it is the quickest to make. Loading treats every dtype as bytes."""
    rows = max(1, size // (TABLES * row_bytes("fp32", DIM)))
    write_random_model(path, Shape((rows,) * TABLES, (10,) * TABLES, DIM).schema("fp32"))
    for file in path.rglob("*.safetensors"):
        with file.open("rb") as stream:
            os.fsync(stream.fileno())  # Write-back must not compete with the load.
            while stream.read(2**24):  # Into the page cache.
                pass
    return Model(path)


async def _measure(model: Model) -> Row:
    size = sum(table.nbytes for table in model.schema.tables)
    slot = ("--index", 0, "--shards", 1, "--device", "cpu")
    with launch("shardbag", "shard", model.path, *slot) as shard:
        shard.wait_until_ready()
        seconds = shard.metric("shardbag_load_seconds")
        with launch("shardbag", "router", "--shard", shard.address) as router:
            router.wait_until_ready()
            await asyncio.sleep(1)
            router_at_rest, shard_at_rest = memory(router.process.pid), memory(shard.process.pid)
            async with connect(router) as lookup:
                requests, tally = model.requests(32), Tally()
                await check(Case("lookups", System("routed", router, lookup), model, requests, 4))
                await closed_loop(lookup, itertools.cycle(requests), tally, callers=4, seconds=2)
                require_success(tally, "routed")
            router_after, shard_after = memory(router.process.pid), memory(shard.process.pid)
    return {
        "model": format_bytes(size),
        "router RSS MB at rest": router_at_rest["resident"] / 1e6,
        "router RSS MB after lookups": router_after["resident"] / 1e6,
        "shard private MB at rest": shard_at_rest["private"] / 1e6,
        "shard private MB after lookups": shard_after["private"] / 1e6,
        "load seconds": seconds,
        "load GiB/s": size / 2**30 / seconds,
    }


async def footprint(options: argparse.Namespace) -> None:
    rows = []
    # Not in the system's temporary folder, which may be memory.
    CACHE.mkdir(parents=True, exist_ok=True)
    for size in options.sizes:
        harness.say(f"Writing and serving a model of {format_bytes(size)}")
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            rows.append(await _measure(_write(Path(folder, "model"), size)))
    harness.publish("footprint", options.out, {"Memory, and loading from the page cache": rows})


def main() -> None:
    flags = harness.parser(__doc__, timed=False)
    flags.add_argument(
        "--sizes", nargs="+", type=parse_bytes, default=[16 * 2**20, 4 * 2**30], help="of models"
    )
    options = flags.parse_args()
    harness.run(lambda: footprint(options))


if __name__ == "__main__":
    main()
