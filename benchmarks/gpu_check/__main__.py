"""Checks shardbag on a GPU, in under eight minutes, and writes a JSON report.

It imports only the standard library, so it can report on any machine. Each part is a process.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.part import PARTS, ROOT
from benchmarks.gpu_check.report import Report

_LOG_TAIL_BYTES = 4000


def run_parts(options: argparse.Namespace, report: Report, scratch: Path) -> None:
    """Each part may use all the time that is not set aside for those after it."""
    names = [name for name in PARTS if name == "machine" or name in options.parts]
    scale = options.seconds / sum(PARTS[name].seconds for name in PARTS)
    end = time.monotonic() + options.seconds
    for at, name in enumerate(names):
        if name != "machine" and report.parts["machine"]["status"] != "passed":
            report.add(name, {"status": "skipped", "reason": "the part 'machine' failed"})
            continue
        set_aside = scale * sum(PARTS[later].seconds for later in names[at + 1 :])
        limit = min(end - time.monotonic() - set_aside, PARTS[name].most_seconds * scale)
        settings = {
            "device": options.device,
            "data": str(options.data),
            "scratch": str(scratch),
            "machine": report.parts["machine"].get("figures", {}),
        }
        print(f"Running {name}, for at most {limit:.0f} s", flush=True)
        report.add(name, run_part(name, settings, limit, scratch, report.log))


def run_part(
    name: str, settings: dict[str, Any], limit: float, scratch: Path, log: Path
) -> dict[str, Any]:
    result_file, started = scratch / f"{name}.json", time.monotonic()
    command = [sys.executable, "-m", "benchmarks.gpu_check.child", name, json.dumps(settings)]
    with log.open("ab", buffering=0) as output:
        output.write(f"\n===== {name} =====\n".encode())
        log_start = output.tell()
        child = subprocess.Popen(
            command,
            cwd=ROOT,
            env=_environment(scratch),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        ending = f"its process ended with status {child.wait(limit)}"
    except subprocess.TimeoutExpired:
        ending = f"it did not finish within {limit:.0f} s"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)  # Its servers too.
        child.wait()
    result = {"status": "failed", "reason": ending, "seconds": round(time.monotonic() - started, 1)}
    if result_file.exists():
        result |= json.loads(result_file.read_text())
    if result["status"] == "failed":
        result["log"] = log.read_bytes()[log_start:][-_LOG_TAIL_BYTES:].decode(errors="replace")
    return result


def _environment(scratch: Path) -> dict[str, str]:
    """This checkout's code, and none of the caller's settings for shardbag's commands."""
    paths = [ROOT / "service", ROOT / "shards", ROOT, os.environ.get("PYTHONPATH")]
    kept = {name: value for name, value in os.environ.items() if not name.startswith("SHARDBAG_")}
    return kept | {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
        "PYTHONUNBUFFERED": "1",
        "TMPDIR": str(scratch),
    }


def parse_options() -> argparse.Namespace:
    flags = argparse.ArgumentParser(
        "python -m benchmarks.gpu_check",
        description=__doc__.partition("\n")[0],
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    rehearsal = "cpu is a rehearsal: the GPU's code on CPU tensors, with small models"
    flags.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help=rehearsal)
    flags.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="to run")
    report, data = ROOT / "build" / "gpu-check.json", ROOT.parent / "shared" / "data"
    flags.add_argument(
        "--report", type=Path, default=report, metavar="FILE", help="its log goes beside it"
    )
    flags.add_argument(
        "--data", type=Path, default=data, metavar="DIR", help="with movielens/ and criteo/"
    )
    seconds = sum(part.seconds for part in PARTS.values())
    flags.add_argument("--seconds", type=int, default=seconds, help="the limit for all parts")
    options = flags.parse_args()
    if options.data != data and not options.data.is_dir():
        flags.error(f"--data: {options.data} is not a folder")
    if options.seconds < 1:
        flags.error("--seconds must be at least 1")
    if options.report.suffix == ".log":
        flags.error("--report cannot end in .log, which is the name of its log")
    options.data = options.data.resolve()
    return options


def main() -> None:
    options = parse_options()
    # Unwind as for Ctrl-C, so that the running part is stopped.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        report = Report(options.report, options.device, options.parts)
    except OSError as error:
        sys.exit(f"error: cannot write the report: {error}")
    try:
        with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as folder:
            run_parts(options, report, Path(folder))
    except KeyboardInterrupt:
        sys.exit(130)
    print(report.summary())
    sys.exit(report.result == "failed")


if __name__ == "__main__":
    main()
