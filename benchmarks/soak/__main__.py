"""Kill, freeze, overload and update a cluster. Exits 1 on a wrong answer or a broken promise."""

import sys
import tempfile
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import Row, positive
from benchmarks.soak.balancer import behind_haproxy
from benchmarks.soak.certificates import renewed_certificates
from benchmarks.soak.faults import random_faults
from benchmarks.soak.fleet import Fleet
from benchmarks.soak.neighbours import neighbours
from benchmarks.soak.outage import outage
from benchmarks.soak.overload import overload
from benchmarks.soak.storage import storage_outage
from benchmarks.soak.traffic import Reference
from benchmarks.soak.updates import many_updates
from benchmarks.soak.versions import changing_versions

PARTS = {
    "faults": random_faults,
    "outage": outage,
    "overload": overload,
    "versions": changing_versions,
    "certificates": renewed_certificates,
    "balancer": behind_haproxy,
    "storage": storage_outage,
    "updates": many_updates,
    "neighbours": neighbours,
}


def main() -> None:
    flags = harness.parser(__doc__, timed=False)
    flags.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="to run")
    flags.add_argument("--seed", type=int, default=0, help="of the requests and the faults")
    flags.add_argument("--requests", type=positive(int), default=10**6, help="under faults")
    flags.add_argument("--updates", type=positive(int), default=10_000, help="of a few rows each")
    for name, default, text in (
        ("--fault-seconds", 90, "after this, no further fault starts, however few the requests"),
        ("--outage-seconds", 30, "with no replica of a shard, or no storage"),
        ("--overload-seconds", 10, "of each case"),
        ("--version-seconds", 60, "of updates, swaps, rollbacks and restarts"),
        ("--network-seconds", 45, "of certificate renewals, and of faults behind HAProxy"),
        ("--deadline", 0.5, "seconds for each request in the overload"),
    ):
        flags.add_argument(name, type=positive(float), default=default, help=text)
    options = flags.parse_args()
    broken: list[str] = []

    async def soak() -> None:
        sections: dict[str, list[Row]] = {}
        with tempfile.TemporaryDirectory() as directory:
            reference = Reference(Path(directory) / "soak", options.seed)
            with Fleet(reference.path) as fleet:
                await fleet.wait_whole()
                for part in options.parts:
                    harness.say(f"Running: {part}")
                    sections |= await PARTS[part](fleet, reference, options, broken)
        if reference.wrong:
            broken.append(f"{reference.wrong} answers were wrong")
        sections["Answers"] = [{"checked": reference.checked, "wrong": reference.wrong}]
        harness.publish("soak", options.out, sections)

    harness.run(soak)
    if broken:
        sys.exit("error: " + "; ".join(broken))


if __name__ == "__main__":
    main()
