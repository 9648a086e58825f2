"""What every benchmark's `main` shares: the environment, the flags and the output files."""

import argparse
import json
import os
import platform
import re
import signal
import sys
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import uvloop

from benchmarks.processes import ROOT, BenchmarkError
from shardbag.base.errors import Error

# By default glibc hands large blocks back to the kernel and faults them in again, which can
# triple the cost of a large message. These are the values that shardbag's servers choose for
# themselves. Here every process gets them, the caller and the peers too.
ALLOCATOR = {
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(128 * 2**20),
    "MALLOC_ARENA_MAX": "4",
}

# A shared machine's speed drifts within seconds, so cases take many short turns.
ROUNDS, SECONDS = 9, 0.4

Row = dict[str, Any]
Part = Callable[[argparse.Namespace], Awaitable[dict[str, list[Row]]]]


def run(benchmark: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Run on uvloop, first starting this process again if it lacks the allocator settings."""
    if not ALLOCATOR.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | ALLOCATOR)
    # Unwind as for Ctrl-C, so that the servers are stopped.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        uvloop.run(benchmark())
    except (BenchmarkError, Error) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def run_parts(name: str, flags: argparse.ArgumentParser, parts: Mapping[str, Part]) -> None:
    """Run a benchmark whose parts each give titled tables, and publish them together."""
    flags.add_argument("--parts", nargs="+", choices=parts, default=list(parts), help="to run")
    options = flags.parse_args()

    async def measure() -> None:
        sections: dict[str, list[Row]] = {}
        for part in options.parts:
            say(f"Measuring: {part}")
            sections |= await parts[part](options)
        publish(name, options.out, sections)

    run(measure)


def positive(kind: type[int] | type[float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < float("inf"):
            raise argparse.ArgumentTypeError(f"{text} is not a positive number")
        return kind(text)

    return number


def parser(description: str | None, *, timed: bool = True) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    flags.add_argument("--out", type=Path, default=ROOT / "build" / "bench", help="for results")
    if timed:
        flags.add_argument("--rounds", type=positive(int), default=ROUNDS, help="of each case")
        flags.add_argument("--seconds", type=positive(float), default=SECONDS, help="of a round")
        flags.add_argument(
            "--max-rows", type=positive(int), default=200_000, help="cap on each table's rows"
        )
    return flags


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def publish(name: str, out: Path, sections: dict[str, list[Row]], **details: object) -> None:
    """Print a table for each section, and write them to `name.md` and `name.json`."""
    command = " ".join(["python -m", f"benchmarks.{name}", *sys.argv[1:]])
    machine = _machine()
    parts = [f"`{command}` on {machine}"]
    parts += [f"## {title}\n\n{table(rows)}" for title, rows in sections.items() if rows]
    text = "\n\n".join(parts) + "\n"
    print(text)
    out.mkdir(parents=True, exist_ok=True)
    (out / f"{name}.md").write_text(text)
    record = {"command": command, "machine": machine, "allocator": ALLOCATOR, "tables": sections}
    (out / f"{name}.json").write_text(json.dumps(record | details, indent=1) + "\n")
    say(f"Results are in {out}")


def table(rows: Sequence[Row]) -> str:
    """Markdown that also lines up in a terminal."""
    columns = []
    for heading in rows[0]:
        cells = [heading, *(_cell(row[heading]) for row in rows)]
        width = max(3, *map(len, cells))
        text = isinstance(rows[0][heading], str)
        padded = [cell.ljust(width) if text else cell.rjust(width) for cell in cells]
        columns.append([padded[0], "-" * (width - 1) + ("-" if text else ":"), *padded[1:]])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 or value == 0 else f"{value:.2f}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def _machine() -> str:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "grpcio", "numpy"))
    return (
        f"{len(os.sched_getaffinity(0))} cores of {cpu[1] if cpu else platform.machine()}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB; "
        f"Python {platform.python_version()}, {packages}"
    )
