"""What each technique gives: the comparison with `single`, as they are turned on one by one."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import Row
from benchmarks.processes import ROOT

LOADS = ("medium", "ranking", "history")
# Each step's title, what is still off, and the suffix of its systems' names.
STEPS = (
    ("none", "compiled blocks stored-rows", "-no-local"),
    ("+ the compiled module", "blocks stored-rows", "-no-local"),
    ("+ replies that are not merged or copied", "stored-rows", "-no-local"),
    ("+ stored rows", "", "-no-local"),
    ("+ local tables (the default)", "", ""),
    ("all but the compiled module", "compiled", ""),
)


def _measure(without: str, suffix: str, options: argparse.Namespace) -> Row:
    """Each step is a run of its own, so it has its own `single` to be divided by."""
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    changes = {"PYTHONPATH": os.pathsep.join(paths), "SHARDBAG_BENCHMARK_WITHOUT": without}
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "benchmarks.compare", f"--out={out}", "--loads", *LOADS]
        command += ["--systems", "single", f"routed{suffix}", f"direct{suffix}"]
        command += [f"--rounds={options.rounds}", f"--seconds={options.seconds}"]
        command += [f"--max-rows={options.max_rows}"]
        env = os.environ | changes
        subprocess.run(command, cwd=ROOT, env=env, stdout=subprocess.DEVNULL, check=True)
        tables = json.loads(Path(out, "compare.json").read_text())["tables"]
    ratios = {(r["systems"], r["load"]): r["ratio"] for r in tables["Ratios of CPU per request"]}
    return {
        f"{load}, {mode}": ratios[f"single / {mode}{suffix}", load]
        for load in LOADS
        for mode in ("routed", "direct")
    }


def main() -> None:
    options, rows = harness.parser(__doc__).parse_args(), []
    for title, without, suffix in STEPS:
        harness.say(f"Measuring: {title}")
        rows.append({"techniques": title} | _measure(without, suffix, options))
    harness.publish("techniques", options.out, {"single's CPU per request over ours": rows})


if __name__ == "__main__":
    main()
