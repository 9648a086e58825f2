"""Which rate to try next, and what a step shows. It sends nothing and reads no clock."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from shardbag.loadgen.tally import Tally

MAX_STEPS = 30
_FIRST_RATE = 100.0
# The search ends when a rate that missed is at most this many times one that met the bound.
_PRECISION = 1.05
# Of these, five are slower than the p99.
_MIN_REQUESTS = 500
# A rate 5% over capacity needs this many times the bound to build a queue as long as the bound.
_MIN_BOUNDS = 20
# A request waits for the generator's event loop about this often, and the send delay is one wait.
_LOOP_WAITS = 4
_BUSY_SHARE = 0.9
# Timers tick in milliseconds, so even an idle generator may send this late.
_IDLE_DELAY_MS = 2

Limit = Literal["service", "generator", "timer", "max_in_flight"]
Ending = Literal[
    "found", "min_rate", "max_rate", "max_steps", "max_seconds", "interrupted", "unavailable"
]


@dataclass(frozen=True)
class SearchGoal:
    """The bound that a rate must meet, and how far the search may go."""

    p99_ms: float
    min_rate: float
    max_rate: float
    max_seconds: float

    @property
    def first_rate(self) -> float:
        return min(max(_FIRST_RATE, self.min_rate), self.max_rate)

    def seconds_at(self, rate: float, at_least: float) -> float:
        """How long a step must last for its p99 to mean something."""
        return max(at_least, _MIN_REQUESTS / rate, _MIN_BOUNDS * self.p99_ms / 1000)


@dataclass(frozen=True)
class SearchStep:
    """One open-loop run of a search."""

    rate: float
    tally: Tally
    busy_share: float
    """Of the run's time, the share for which the generator's event loop was on a CPU."""
    limit: Limit | None
    """Why the rate missed the bound; None if it met it."""


def limit_of(tally: Tally, busy_share: float, p99_ms: float) -> Limit | None:
    """Why a run missed the bound, or None if it met it. One failed request is a miss."""
    latency = tally.latency.percentile_ms(99) or math.inf
    is_fast = latency <= p99_ms
    if is_fast and not tally.errors:
        return None
    if tally.errors.keys() - {"NotSent", "DeadlineExceeded", "Unfinished"}:
        return "service"
    if busy_share >= _BUSY_SHARE:
        return "generator"
    if is_fast:
        return "max_in_flight" if tally.errors.keys() == {"NotSent"} else "service"
    # This catches a generator that is late without being busy, as when it shares a CPU.
    delay = tally.send_delay.percentile_ms(99) or 0
    if _LOOP_WAITS * delay < latency:
        return "service"
    return "generator" if delay > _IDLE_DELAY_MS else "timer"


def highest_met(steps: Sequence[SearchStep]) -> SearchStep | None:
    met = [step for step in steps if step.limit is None]
    return max(met, key=lambda step: step.rate, default=None)


def nearest_misses(steps: Sequence[SearchStep]) -> list[SearchStep]:
    """The steps at the lowest rate above all that met the bound."""
    best = highest_met(steps)
    above = [step for step in steps if best is None or step.rate > best.rate]
    lowest = min((step.rate for step in above), default=None)
    return [step for step in above if step.rate == lowest]


def next_rate(goal: SearchGoal, steps: Sequence[SearchStep]) -> float | Ending:
    """Double or halve until one rate has met the bound and another has missed, then bisect."""
    best, misses = highest_met(steps), nearest_misses(steps)
    if not misses:
        if best and best.rate >= goal.max_rate:
            return "max_rate"
        rate = min(2 * best.rate, goal.max_rate) if best else goal.first_rate
    elif best is None and misses[0].rate > goal.min_rate:
        rate = max(misses[0].rate / 2, goal.min_rate)
    elif best and misses[0].rate > _PRECISION * best.rate:
        rate = float(f"{math.sqrt(best.rate * misses[0].rate):.3g}")
    elif len(misses) == 1:
        # Otherwise one stall, early on, would cap the whole search.
        rate = misses[0].rate
    else:
        return "found" if best else "min_rate"
    return rate if len(steps) < MAX_STEPS else "max_steps"
