"""The JSON report, which is written again after each part, and its summary."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.goals import judge_goals
from benchmarks.gpu_check.part import PARTS, write_json

REHEARSAL = "a rehearsal on CPU tensors: its figures say nothing about a GPU"


class Report:
    def __init__(self, path: Path, device: str, chosen: Sequence[str]) -> None:
        self.path, self.log = path, path.with_suffix(".log")
        self._device, self._is_rehearsal = device, device == "cpu"
        self._date, self._started = datetime.now(UTC), time.monotonic()
        self.parts: dict[str, dict[str, Any]] = {
            name: {"status": "skipped", "reason": "the check ended before this part did"}
            if name == "machine" or name in chosen
            else {"status": "skipped", "reason": "--parts left it out"}
            for name in PARTS
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        self.log.write_bytes(b"")
        self._write()

    @property
    def result(self) -> str:
        parts = self.parts.values()
        if any(part["status"] == "failed" for part in parts):
            return "failed"
        is_whole = all(part["status"] == "passed" and not part["not_run"] for part in parts)
        return "passed" if is_whole else "incomplete"

    def add(self, name: str, result: dict[str, Any]) -> None:
        self.parts[name] = result | ({"label": REHEARSAL} if self._is_rehearsal else {})
        self._write()
        print(*self._lines(name), sep="\n", flush=True)

    def summary(self) -> str:
        lines = ["", *(line for name in self.parts for line in self._lines(name)), ""]
        for goal in judge_goals(self.parts, self._is_rehearsal):
            figure = "" if goal["figure"] is None else f": {goal['figure']:.2f}"
            lines.append(f"{goal['status']:<13}{goal['goal']}{figure} (goal {goal['at_least']:g})")
        where = REHEARSAL if self._is_rehearsal else "on a GPU"
        lines += ["", f"{self.result.upper()} after {self._seconds():.0f} s, {where}."]
        return "\n".join([*lines, f"The report is {self.path}, and the log is {self.log}."])

    def _lines(self, name: str) -> list[str]:
        part = self.parts[name]
        status = "passed" if part["status"] == "passed" else part["status"].upper()
        detail = part["reason"] or f"{part['seconds']:.0f} s"
        gaps = [f"{'':<9}{'':<14}NOT RUN: {what}" for what in part.get("not_run", [])]
        return [f"{status:<9}{name:<14}{detail}", *gaps]

    def _seconds(self) -> float:
        return round(time.monotonic() - self._started, 1)

    def _write(self) -> None:
        content = {
            "result": self.result,
            "device": self._device,
            "rehearsal": self._is_rehearsal,
            "started": self._date.isoformat(timespec="seconds"),
            "seconds": self._seconds(),
            "goals": judge_goals(self.parts, self._is_rehearsal),
            "parts": self.parts,
        }
        write_json(self.path, content)
