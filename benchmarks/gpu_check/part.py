"""The list of parts, and what a part is given."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[2]


class Part(NamedTuple):
    function: str
    """In this package. It takes a `Check`."""
    seconds: int
    """What is set aside for it."""

    @property
    def most_seconds(self) -> int:
        """If earlier parts left time over. One that hangs must not take it all."""
        return 3 * self.seconds


PARTS = {
    "machine": Part("machine:describe", 45),
    "kernel-tests": Part("cases:run_kernel_tests", 60),
    "kernel-speed": Part("kernel_speed:measure", 45),
    "real-models": Part("real_models:serve", 30),
    "updates": Part("changes:update_rows", 30),
    "swaps": Part("changes:swap_versions", 50),
    "gpu-memory": Part("changes:bound_gpu_memory", 30),
    "serving": Part("throughput:measure_shardbag", 70),
    "single": Part("throughput:measure_single", 40),
    "shard-tests": Part("cases:run_shard_tests", 70),
}


class Failed(Exception):
    """The product did something wrong."""


class Skipped(Exception):
    """This machine lacks something that the whole part needs."""


@dataclass
class Check:
    """A part's settings and findings. These are saved as they come, since it may be killed."""

    name: str
    device: str
    data: Path
    scratch: Path
    """Shared by all parts."""
    machine: dict[str, Any]
    """The figures of the part `machine`."""
    _result: dict[str, Any] = field(default_factory=lambda: {"not_run": [], "figures": {}})

    @property
    def is_rehearsal(self) -> bool:
        return self.device == "cpu"

    @property
    def installed_kernels(self) -> list[str]:
        return [name for name, kernel in self.machine["kernels"].items() if kernel["installed"]]

    @property
    def serving_kernels(self) -> list[str]:
        """Those that shards should use. Triton's interpreter is too slow to serve."""
        problems = {name: kernel["problem"] for name, kernel in self.machine["kernels"].items()}
        if self.is_rehearsal:
            if problems["fbgemm"]:
                raise Skipped(f"a rehearsal serves with FBGEMM, but {problems['fbgemm']}")
            return ["fbgemm"]
        if all(problems.values()):
            raise Failed(f"no kernel can run on the GPU: {problems}")
        return [name for name, problem in problems.items() if not problem]

    def record(self, **figures: object) -> None:
        self._result["figures"] |= figures
        self.save()

    def not_run(self, what: str) -> None:
        """Something that this part would cover on another machine."""
        if what not in self._result["not_run"]:
            self._result["not_run"].append(what)
        self.save()

    def save(self, **verdict: str) -> None:
        write_json(self.scratch / f"{self.name}.json", self._result | verdict)


def write_json(path: Path, content: object) -> None:
    """A reader finds the old file or the new one, even if this process is killed."""
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps(content, indent=1) + "\n")
    partial.replace(path)


def wait_until(condition: Callable[[], object], what: str, seconds: float = 60) -> None:
    give_up_at = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > give_up_at:
            raise Failed(f"gave up after {seconds:g} s of waiting until {what}")
        time.sleep(0.05)
