"""How many cores this process may keep busy."""

import math
import os
from contextlib import suppress
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """A container's CPU limit is a quota of time, which leaves every core visible."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *_quotas(root)])


def _quotas(root: Path) -> list[int]:
    """Of this process's cgroup, and of each above it. Only cgroup v2 is read."""
    quotas = []
    with suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
        own = Path(next((line[4:] for line in lines if line.startswith("0::/")), ""))
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):  # No limit is written as "max".
                quota, period = (root / "sys/fs/cgroup" / group / "cpu.max").read_text().split()
                quotas.append(math.ceil(int(quota) / int(period)))
    return quotas
