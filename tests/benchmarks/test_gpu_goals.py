"""How the GPU check judges its goals, and sums up its parts."""

import json

from benchmarks.gpu_check.goals import judge_goals
from benchmarks.gpu_check.part import PARTS
from benchmarks.gpu_check.report import Report


def passed(*timings):
    figures = {"timings": list(timings)}
    return {"status": "passed", "reason": "", "seconds": 1, "not_run": [], "figures": figures}


def kernel(name, dtype, microseconds, share):
    figures = {"microseconds": microseconds, "share_of_copy": share}
    return {"kernel": name, "dtype": dtype, "batch": 16_384} | figures


def rate(mode, samples):
    return {"mode": mode, "batch": 256, "samples_per_second": samples}


MEASURED = {
    "kernel-speed": passed(
        kernel("triton", "fp32", 100, 0.7),
        kernel("fbgemm", "fp32", 200, 0.35),
        kernel("triton", "int8", 50, 0.1),
        kernel("fbgemm", "int8", 40, 0.1),
    ),
    "serving": passed(rate("direct", 200), rate("routed", 150), rate("direct-local", 900)),
    "single": passed(rate("single", 100)),
}


def judged(parts, is_rehearsal=False):
    goals = judge_goals(parts, is_rehearsal)
    return {g["goal"]: (g["figure"], g["status"]) for g in goals if g["status"] != "not measured"}


def test_goals_are_met_or_missed():
    assert judged(MEASURED) == {
        "triton's share of the copy rate, fp32 rows, batch 16384": (0.7, "met"),
        "fbgemm's share of the copy rate, fp32 rows, batch 16384": (0.35, "missed"),
        "triton's speed over fbgemm's, in its worst dtype, batch 16384": (0.8, "missed"),
        "direct samples a second over single's, batch 256": (2, "met"),
        "routed samples a second over single's, batch 256": (1.5, "missed"),
    }


def test_no_goal_is_judged_from_a_rehearsal_or_a_part_that_failed():
    assert judged(MEASURED, is_rehearsal=True) == {}
    failed = {name: MEASURED[name] | {"status": "failed"} for name in ("kernel-speed", "single")}
    assert judged(MEASURED | failed) == {}


def test_the_result_is_passed_only_if_everything_ran_whatever_the_goals(tmp_path):
    report = Report(tmp_path / "report.json", "cuda", list(PARTS))

    def result_after(name, part):
        report.add(name, part)
        return json.loads(report.path.read_text())["result"]

    results = [result_after(name, MEASURED.get(name, passed())) for name in PARTS]
    assert results == ["incomplete"] * (len(PARTS) - 1) + ["passed"]
    assert "missed" in report.summary()
    assert result_after("swaps", passed() | {"not_run": ["a kernel"]}) == "incomplete"
    assert result_after("swaps", {"status": "skipped", "reason": "no data"}) == "incomplete"
    assert "SKIPPED  swaps         no data" in report.summary()
    assert result_after("updates", {"status": "failed", "reason": "wrong"}) == "failed"


def test_the_parts_fit_in_eight_minutes():
    assert sum(part.seconds for part in PARTS.values()) < 8 * 60
