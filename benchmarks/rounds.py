"""Checks answers, and times cases in alternating rounds."""

import asyncio
import gc
import itertools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks.harness import Row, say
from benchmarks.model import Model
from benchmarks.processes import BenchmarkError, Meter, cpu_seconds, tcp_bytes_received
from benchmarks.system import TIMEOUT, InProcess, System
from shardbag.loadgen.driver import closed_loop
from shardbag.loadgen.tally import Tally
from shardbag.loadgen.workload import Arrays


@dataclass(frozen=True)
class Case:
    """One system under one closed-loop load."""

    load: str
    system: System | InProcess
    model: Model
    requests: Sequence[Arrays]
    callers: int


@dataclass(frozen=True)
class Round:
    cpu_us: dict[str, float]
    """For one request, by role."""
    requests_per_second: float
    p50_ms: float | None
    p99_ms: float | None

    @property
    def cost(self) -> float:
        return sum(self.cpu_us.values())


async def check(case: Case) -> None:
    """Send as many requests at once as the load does, so that batched answers are checked too."""
    requests = case.requests[: max(2, case.callers)]
    answers = await asyncio.gather(*map(case.system.lookup, requests))
    for request, answer in zip(requests, answers, strict=True):
        expected = case.model.expected(request)
        if isinstance(answer, list):
            answer = np.hstack([rows.reshape(len(expected), -1) for rows in answer])
        rtol = 1e-3 if answer.dtype == np.float16 else 1e-5
        if answer.shape != expected.shape or not np.allclose(answer, expected, rtol, atol=1e-4):
            raise BenchmarkError(f"{case.system.name} gave a wrong answer on {case.load}")


async def warm_up(cases: Sequence[Case]) -> None:
    """Bring each system to its steady state, under the largest requests that it will get."""
    by_size = sorted(cases, key=lambda case: len(case.requests[0].values))
    for case in {id(case.system): case for case in by_size}.values():
        if case.system.warmup:
            await _drive(case, itertools.cycle(case.requests), case.system.warmup)


async def alternate(
    cases: Sequence[Case], rounds: int, seconds: float, *, is_checked: bool = True
) -> list[list[Round]]:
    """Every round of each case. Taking turns spreads a noisy spell over all of them."""
    # Before the check, so that it sees answers made as the timed ones are.
    await warm_up(cases)
    for case in cases if is_checked else ():
        await check(case)
    # A full collection over torch's modules and the request pools would land on one case.
    gc.collect()
    gc.freeze()
    pools = [itertools.cycle(case.requests) for case in cases]
    measured: list[list[Round]] = [[] for _ in cases]
    for number in range(rounds):
        say(f"Round {number + 1} of {rounds}")
        for case, pool, results in zip(cases, pools, measured, strict=True):
            await _drive(case, pool, seconds / (2 if number == 0 else 10))  # Warm up.
            tally, cpu = await _metered(case, pool, seconds, cpu_seconds)
            results.append(
                Round(
                    {role: 1e6 * used for role, used in cpu.items()},
                    tally.answered / tally.seconds,
                    tally.latency.percentile_ms(50),
                    tally.latency.percentile_ms(99),
                )
            )
    return measured


def median(rounds: Sequence[Round]) -> Round:
    return sorted(rounds, key=lambda round_: round_.cost)[len(rounds) // 2]


def figures(rounds: Sequence[Round]) -> Row:
    """The median round, and how far the rounds lie apart."""
    middle, costs = median(rounds), [round_.cost for round_ in rounds]
    return {
        "CPU µs": middle.cost,
        **middle.cpu_us,
        "spread %": round(100 * (max(costs) - min(costs)) / middle.cost),
        "requests/s": middle.requests_per_second,
        "p50 ms": middle.p50_ms,
        "p99 ms": middle.p99_ms,
    }


def latency(tally: Tally) -> Row:
    percentiles = {"p50 ms": 50, "p99 ms": 99, "max ms": 100}
    return {name: tally.latency.percentile_ms(percent) for name, percent in percentiles.items()}


def paired_ratio(above: Sequence[Round], below: Sequence[Round]) -> float:
    """The median ratio of costs within a round, where the machine's drift mostly cancels."""
    return statistics.median(a.cost / b.cost for a, b in zip(above, below, strict=True))


def at_most(figure: float, goal: float) -> Row:
    return {"goal": f"at most {goal:g}", "met": "yes" if figure <= goal else "no"}


def in_pairs(
    cases: Sequence[Case], measured: Sequence[Sequence[Round]], column: str, goal: float
) -> tuple[list[Row], list[Row]]:
    """A row for each case, and one for each pair with its second's cost over its first's."""
    rows = [
        {"mode": case.system.name, column: case.load} | figures(rounds)
        for case, rounds in zip(cases, measured, strict=True)
    ]
    ratios = map(paired_ratio, measured[1::2], measured[::2])
    return rows, [
        {"mode": case.system.name, "ratio": ratio} | at_most(ratio, goal)
        for case, ratio in zip(cases[::2], ratios, strict=True)
    ]


async def wire_bytes(case: Case, seconds: float) -> dict[str, float]:
    """The TCP payload that each role receives for one request. Their sum is all that is sent."""
    return (await _metered(case, itertools.cycle(case.requests), seconds, tcp_bytes_received))[1]


def require_success(tally: Tally, name: str) -> None:
    if tally.errors or not tally.answered:
        raise BenchmarkError(f"{name} answered {tally.answered}; errors: {tally.first_messages}")


async def _metered(
    case: Case, pool: Iterator[Arrays], seconds: float, meter: Meter
) -> tuple[Tally, dict[str, float]]:
    """No request is in flight at either reading, so the use belongs to exactly those answered."""
    roles = case.system.pids()
    before = {role: meter(pids) for role, pids in roles.items()}
    tally = await _drive(case, pool, seconds)
    used = {role: meter(pids) - before[role] for role, pids in roles.items()}
    return tally, {role: amount / tally.answered for role, amount in used.items()}


async def _drive(case: Case, pool: Iterator[Arrays], seconds: float) -> Tally:
    tally = Tally()
    lookup = case.system.lookup
    await closed_loop(lookup, pool, tally, callers=case.callers, seconds=seconds, grace=TIMEOUT)
    require_success(tally, f"{case.system.name} on {case.load}")
    return tally
