"""Writes the pins by running the release: python -m tests.compatibility.regenerate

Run it after adding a case. No existing pin may change. A model directory has random ids, so it is
written only if it is missing.
"""

import json
import tempfile
from itertools import product
from pathlib import Path

from tests.compatibility import plans, surface, write_directories
from tests.compatibility.release import PINS, unpacked_release

SAVED_PLANS = {
    "dlrm": "--shards=4 --memory=32GiB",
    "traffic": "--shards=3 --sharding=row_wise",
    "past_int32": "--shards=2",
}
OTHER_CASES = {
    "dlrm": [
        *(f"--shards=4 --memory={size}" for size in ("32GiB", "25Gi", "27GB", "26.2GB", "24GiB")),
        *(f"--shards=8 --dtype={dtype}" for dtype in ("fp16", "int8", "int4")),
        "--shards=64",
    ],
    "one_row": ["--shards=0", "--shards=4096", "--shards=4097"],
}


def cases(total_bytes):
    """Options for a model of this size, from ample memory to too little."""
    yield from (f"--shards={count}" for count in (1, 2, 3, 4, 8, 16))
    for count, kind in product((2, 5), ("table_wise", "row_wise", "data_parallel")):
        yield f"--shards={count} --sharding={kind}"
    for count, percent in [*product((2, 3, 7), (160, 110, 101)), (2, 99)]:
        yield f"--shards={count} --memory={total_bytes * percent // (100 * count)}"
    for kind, percent in (("table_wise", 140), ("row_wise", 102)):
        yield f"--shards=3 --sharding={kind} --memory={total_bytes * percent // 300}"


def pin_plans(release, scratch):
    ids = {}
    for name in plans.MODELS:
        model = plans.model_arguments(name, scratch)
        whole = release.call(plans.plan, model, "--shards=1")
        options = [*cases(whole["bytes"])] if whole else ["--shards=1", "--shards=8"]
        ids[name] = release.call(plans.plan_ids, model, options + OTHER_CASES.get(name, []))
    save("plan-ids.json", ids)
    for name, options in SAVED_PLANS.items():
        plan = release.call(plans.plan, plans.model_arguments(name, scratch), options)
        save(f"plans/{name}.json", {"options": options, "plan": plan})


def pin_directories(release, scratch):
    for name in write_directories.DIRECTORIES:
        if not (path := PINS / name).exists():
            expected = release.call(write_directories.write, path, scratch)
            expected["plan_id"] = release.call(plans.plan, [path], "--shards=2")["id"]
            (PINS / f"{name}.expected.json").write_text(json.dumps(expected) + "\n")
    options = "--shards=2 --sharding=row_wise"
    save("imported.plan.json", release.call(plans.plan, [PINS / "imported"], options))


def save(name, document):
    (PINS / name).parent.mkdir(parents=True, exist_ok=True)
    (PINS / name).write_text(json.dumps(document, indent=2) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, unpacked_release(Path(folder)) as release:
        pin_plans(release, Path(folder))
        pin_directories(release, Path(folder))
        save("surface.json", {name: release.call(part) for name, part in surface.PARTS.items()})
