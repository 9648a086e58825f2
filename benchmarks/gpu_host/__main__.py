"""The host's CPU for a ranking batch on a GPU shard, beside the release's. It needs no GPU."""

import argparse
import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import Row
from benchmarks.model import Model, dlrm
from benchmarks.processes import ROOT, Server, launch
from benchmarks.rounds import Case, alternate, at_most, figures, paired_ratio
from benchmarks.system import LOCAL_WARMUP, System, connect

RELEASE = "fe9b7dec4f125582a676589f78d38a46b671359b"
BATCH_SIZE, CALLERS, GOAL = 256, 4, 0.5
_PLAIN = "stored-rows", ["--local-bytes=0"]
# For each case: its shard, the technique that its router goes without, and the router's flags.
CASES = {
    "the release": ("release", "", []),
    "today, the same sums": ("today", *_PLAIN),
    "today, with stored rows": ("today", "", ["--local-bytes=0"]),
    "today, with local tables too (the default)": ("today", "", []),
    "gRPC alone, the same sums": ("floor", *_PLAIN),
}


@dataclass(frozen=True)
class ShardAlone(System):
    """Only its shard's CPU counts."""

    def pids(self) -> dict[str, list[int]]:
        return {"shard": [self.server.process.pid]}


@contextlib.contextmanager
def _release() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        command = ["git", "archive", RELEASE, "service", "shards"]
        archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        yield Path(folder)


def _path(*folders: Path) -> dict[str, str]:
    return {"PYTHONPATH": os.pathsep.join(map(str, folders))}


def _shard(model: Model, code: Path, **variables: str) -> contextlib.AbstractContextManager[Server]:
    environment = _path(Path(__file__).parent, code / "service", code / "shards") | variables
    options = "--index=0", "--shards=1", "--device=cpu"
    return launch("shardbag", "shard", model.path, *options, environment=environment)


def _router(
    shard: Server, without: str, flags: list[str]
) -> contextlib.AbstractContextManager[Server]:
    environment = _path(ROOT / "benchmarks/techniques", ROOT / "service", ROOT / "shards")
    environment["SHARDBAG_BENCHMARK_WITHOUT"] = without
    return launch("shardbag", "router", f"--shard={shard.address}", *flags, environment=environment)


async def host(options: argparse.Namespace) -> dict[str, list[Row]]:
    model, cases = dlrm(options.max_rows), []
    requests = model.requests(BATCH_SIZE)
    async with contextlib.AsyncExitStack() as stack:
        shards = {
            "release": stack.enter_context(_shard(model, stack.enter_context(_release()))),
            "today": stack.enter_context(_shard(model, ROOT)),
            "floor": stack.enter_context(_shard(model, ROOT, SHARDBAG_BENCHMARK_FLOOR="1")),
        }
        for name, (kind, without, flags) in CASES.items():
            (shard := shards[kind]).wait_until_ready()
            router = stack.enter_context(_router(shard, without, flags))
            router.wait_until_ready()
            lookup = await stack.enter_async_context(connect(router, local=False))
            system = ShardAlone(name, shard, lookup, LOCAL_WARMUP)
            cases.append(Case("ranking", system, model, requests, CALLERS))
        measured = await alternate(cases, options.rounds, options.seconds, is_checked=False)
    rows = []
    for case, rounds in zip(cases, measured, strict=True):
        ratio, found = paired_ratio(rounds, measured[0]), figures(rounds)
        row = {"shard": case.system.name} | {name: found[name] for name in ("CPU µs", "spread %")}
        rows.append(row | {"of the release's": ratio} | at_most(ratio, GOAL))
    for row in rows[0], rows[-1]:
        row |= {"goal": "", "met": ""}
    return {f"One shard's CPU for {BATCH_SIZE} dlrm samples, with a GPU that takes no time": rows}


if __name__ == "__main__":
    harness.run_parts("gpu_host", harness.parser(__doc__), {"host": host})
