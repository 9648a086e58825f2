"""What a lookup and an idle shard cost with many small models loaded, beside just one."""

import argparse
import asyncio
import contextlib
import json
import shutil
import tempfile
from itertools import product
from pathlib import Path

from benchmarks import harness
from benchmarks.compare import LOADS
from benchmarks.harness import Row, positive
from benchmarks.model import dlrm
from benchmarks.processes import BenchmarkError, Server, cpu_seconds, launch
from benchmarks.rounds import Case, alternate, at_most, figures, paired_ratio
from benchmarks.system import MODES, both_modes

MEASURED = ("lone", "concurrent", "medium")
ROWS = 1000
LOOKUP_GOAL, IDLE_PERCENT_GOAL = 1.1, 5
# A file that has just been written is polled closely for a while.
SETTLE_SECONDS, IDLE_SECONDS = 5, 20


async def many_models(options: argparse.Namespace) -> dict[str, list[Row]]:
    model, flags = dlrm(ROWS), ("--shards=2", "--sharding=table_wise", "--device=cpu")
    async with contextlib.AsyncExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for number in range(options.models):
            shutil.copytree(model.path, root / f"model-{number}")
        sources = {1: [model.path], options.models: [f"--root={root}", "--default-model=model-0"]}
        servers = {
            count: stack.enter_context(launch("shardbag", "serve", *source, *flags))
            for count, source in sources.items()
        }
        for count, server in servers.items():
            server.wait_until_ready()
            served = [each["version"] for each in json.loads(server.get("/v1/models"))["models"]]
            if served != [1] * count:
                raise BenchmarkError(f"not all {count} models are served: {served}")
        idle = await _idle(servers)
        cases = {}
        for count, server in servers.items():
            systems = await stack.enter_async_context(both_modes(server))
            for load, system in product(MEASURED, systems):
                _, batch_size, callers = LOADS[load]
                case = Case(load, system, model, model.requests(batch_size), callers)
                cases[load, system.name, count] = case
        cases = dict(sorted(cases.items()))
        measured = await alternate(list(cases.values()), options.rounds, options.seconds)

    rounds, ratios = dict(zip(cases, measured, strict=True)), []
    for load, mode in product(MEASURED, MODES):
        ratio = paired_ratio(rounds[load, mode, options.models], rounds[load, mode, 1])
        ratios.append({"load": load, "mode": mode, "ratio": ratio} | at_most(ratio, LOOKUP_GOAL))
    return {
        "CPU per request, in the median round": [
            dict(zip(("load", "mode", "models"), key, strict=True)) | figures(each)
            for key, each in rounds.items()
        ],
        f"CPU of a lookup with {options.models} models, over that with one": ratios,
        "Idle, in % of a core": idle,
    }


async def _idle(servers: dict[int, Server]) -> list[Row]:
    await asyncio.sleep(SETTLE_SECONDS)
    pids = {
        count: [server.process.pid, *(worker.pid for worker in server.workers())]
        for count, server in servers.items()
    }
    before = {pid: cpu_seconds([pid]) for each in pids.values() for pid in each}
    await asyncio.sleep(IDLE_SECONDS)
    percent = {pid: 100 * (cpu_seconds([pid]) - before[pid]) / IDLE_SECONDS for pid in before}
    rows = []
    for count, (router, *shards) in pids.items():
        busiest = max(percent[pid] for pid in shards)
        row: Row = {"models": count, "router": percent[router], "busiest shard": busiest}
        rows.append(row | at_most(busiest, IDLE_PERCENT_GOAL))
    return rows


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--models", type=positive(int), default=50, help="in the root")
    harness.run_parts("many_models", parser, {"models": many_models})
