"""The parts that run those of the project's tests that use the device."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from importlib.util import find_spec

import pytest

from benchmarks.gpu_check.part import Check, Failed

_KERNEL_TESTS = ("tests/shards/kernels", "tests/system/keyed/test_keyed_history.py")
# It is too large to run on CPU tensors.
_NEEDS_A_GPU = "test_the_last_row_of_a_table_of_more_than_2_to_the_31_elements"
_REASONS_SHOWN = 3


def run_kernel_tests(check: Check) -> None:
    backend = "gpu_code_on_cpu" if check.is_rehearsal else "cuda"

    def is_wanted(item: pytest.Item) -> bool:
        parameters = _parameters(item)
        if check.is_rehearsal and item.name.startswith(_NEEDS_A_GPU):
            return False
        if "backend" in parameters:
            return parameters["backend"].device == backend
        device = parameters.get("device", "")
        return item.path.name == "test_gpu.py" and device.startswith(check.device)

    passed = _run(check, _KERNEL_TESTS, is_wanted)
    for kernel in check.installed_kernels:
        if not passed[kernel]:
            raise Failed(f"{kernel} is installed, but none of its cases ran")


def run_shard_tests(check: Check) -> None:
    paths = ["tests/gpu"]
    if not find_spec("psutil"):
        paths.append("--ignore=tests/gpu/test_operating.py")
        check.not_run("tests/gpu/test_operating.py, since psutil is not installed")
    _run(check, paths, lambda item: "TRITON_INTERPRET" not in item.name)


def _run(
    check: Check, arguments: Sequence[str], is_wanted: Callable[[pytest.Item], bool]
) -> Counter[str]:
    """How many cases passed, by kernel."""
    # Whatever plugins the machine has would cost time, or fail to load.
    os.environ |= {"SHARDBAG_TEST_DEVICE": check.device, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    cases = _Cases(check, is_wanted)
    options = ["-v", "--tb=short", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    status = pytest.main([*options, *arguments], plugins=[cases])
    if problems := [f"{case} {problem}" for case, problem in cases.problems.items()]:
        more = len(problems) - _REASONS_SHOWN
        raise Failed("; ".join(problems[:_REASONS_SHOWN]) + f"; and {more} more" * (more > 0))
    if status or not cases.passed:
        raise Failed(f"pytest ended with status {status:d}, after {cases.passed.total()} cases")
    return cases.passed


def _parameters(item: pytest.Item) -> dict:
    return item.callspec.params if hasattr(item, "callspec") else {}


class _Cases:
    """A pytest plugin. A case may be skipped only because FBGEMM is not installed."""

    def __init__(self, check: Check, is_wanted: Callable[[pytest.Item], bool]) -> None:
        self.passed = Counter[str]()
        self.problems: dict[str, str] = {}
        self._check, self._is_wanted = check, is_wanted
        self._kernels: dict[str, str] = {}

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = filter(self._is_wanted, items)
        for item in items:
            if backend := _parameters(item).get("backend"):
                self._kernels[item.nodeid] = backend.kernel

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.problems[report.nodeid] = f"cannot be imported: {_cause(report)}"

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self.problems[report.nodeid] = f"failed: {_cause(report)}"
        elif report.skipped:
            reason = report.longrepr[2].removeprefix("Skipped: ")
            if "fbgemm" in reason.lower() and "fbgemm" not in self._check.installed_kernels:
                self._check.not_run("the cases that need FBGEMM, which is not installed")
            else:
                self.problems[report.nodeid] = f"was skipped: {reason}"
        elif report.when == "call":
            self.passed[self._kernels.get(report.nodeid, "other")] += 1
        self._check.record(passed=self.passed, problems=self.problems)


def _cause(report: pytest.CollectReport | pytest.TestReport) -> str:
    """The lines that pytest marks as the error."""
    lines = [line[1:] for line in report.longreprtext.splitlines() if line.startswith("E ")]
    return " ".join(" ".join(lines or [report.longreprtext]).split())[:300]
