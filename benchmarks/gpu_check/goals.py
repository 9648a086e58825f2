"""The goals for speed on a GPU. A missed one is reported, and does not fail the check."""

from collections.abc import Iterator, Mapping
from typing import Any

KERNEL_BATCHES = (1, 256, 16_384)
SERVING_BATCHES = (256, 2048)

_Rows = list[dict[str, Any]]
_Goal = tuple[str, float | None, float]
"""What is measured, its figure if there is one, and the least that it should be."""


def judge_goals(parts: Mapping[str, Any], is_rehearsal: bool) -> _Rows:
    def timings(name: str) -> _Rows:
        return parts[name]["figures"]["timings"] if parts[name]["status"] == "passed" else []

    def status(figure: float | None, least: float) -> str:
        if figure is None:
            return "not measured"
        return "met" if figure >= least else "missed"

    # A rehearsal's figures stay in their parts, where they are labelled.
    names = "kernel-speed", "serving", "single"
    kernels, ours, single = ([] if is_rehearsal else timings(name) for name in names)
    return [
        {"goal": goal, "at_least": least, "figure": figure, "status": status(figure, least)}
        for goal, figure, least in (*_for_kernels(kernels), *_for_serving(ours, single))
    ]


def _for_kernels(rows: _Rows) -> Iterator[_Goal]:
    found = {(row["kernel"], row["dtype"], row["batch"]): row for row in rows}
    largest = KERNEL_BATCHES[-1]
    for kernel in ("triton", "fbgemm"):
        for dtype in ("fp32", "fp16"):
            share = found.get((kernel, dtype, largest), {}).get("share_of_copy")
            yield f"{kernel}'s share of the copy rate, {dtype} rows, batch {largest}", share, 0.7
    for batch in KERNEL_BATCHES:
        ratios = [
            found["fbgemm", dtype, batch]["microseconds"] / row["microseconds"]
            for (kernel, dtype, size), row in found.items()
            if (kernel, size) == ("triton", batch) and ("fbgemm", dtype, batch) in found
        ]
        goal = f"triton's speed over fbgemm's, in its worst dtype, batch {batch}"
        yield goal, min(ratios, default=None), 1


def _for_serving(ours: _Rows, single: _Rows) -> Iterator[_Goal]:
    """With local tables the callers would do some of the pooling, so that mode is not judged."""
    rates = {(row["mode"], row["batch"]): row["samples_per_second"] for row in ours + single}
    for mode in ("direct", "routed"):
        for batch in SERVING_BATCHES:
            above, below = rates.get((mode, batch)), rates.get(("single", batch))
            goal = f"{mode} samples a second over single's, batch {batch}"
            yield goal, above / below if above and below else None, 2
