"""Runs the steps of a search for the highest rate, and reports on it."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from shardbag import AsyncClient
from shardbag.base.errors import Error
from shardbag.loadgen.run import Pace, run, send_one, summarize
from shardbag.loadgen.search import (
    MAX_STEPS,
    Ending,
    SearchGoal,
    SearchStep,
    highest_met,
    limit_of,
    nearest_misses,
    next_rate,
)
from shardbag.loadgen.workload import RequestArrays

# The client's throttle forgets an overload after a second of quiet.
_QUIET_SECONDS = 1.1
_DRAIN_TRIES = 10

_LIMITS = {
    "service": "the service",
    "generator": "this load generator, which was busy or short of CPU, so the service may take "
    "more. Run several, on CPUs of their own",
    "timer": "this load generator's timer, whose tick of 1 ms is too coarse for this bound",
    "max_in_flight": "this load generator's --max-in-flight, so the service may take more",
}
_ENDINGS = {
    "found": "the highest rate was found",
    "min_rate": "even --min-rate missed the bound",
    "max_rate": "--max-rate met the bound, so the service may take more",
    "max_steps": f"early, since the results had not settled after {MAX_STEPS} steps",
    "max_seconds": "early, for lack of time. Raise --max-seconds",
    "interrupted": "early, since it was interrupted",
    "unavailable": "early, since the service no longer answered",
}


class RateFinder:
    """One search. Its steps stay here, so that they can be reported after an interruption."""

    def __init__(self, goal: SearchGoal, pace: Pace, progress: Callable[[str], None]) -> None:
        self._goal, self._pace, self._progress = goal, pace, progress
        self.steps: list[SearchStep] = []
        self.ending: Ending = "interrupted"

    async def search(self, client: AsyncClient, requests: Sequence[RequestArrays]) -> None:
        try:
            async with asyncio.timeout(self._goal.max_seconds):
                self.ending = await self._run_steps(client, requests)
        except TimeoutError:
            self.ending = "max_seconds"
        except Error as error:
            if not self.steps:
                raise
            self._progress(f"a lookup between steps failed: {error}")
            self.ending = "unavailable"

    async def _run_steps(self, client: AsyncClient, requests: Sequence[RequestArrays]) -> Ending:
        end = time.monotonic() + self._goal.max_seconds
        while not isinstance(rate := next_rate(self._goal, self.steps), str):
            if self.steps and self.steps[-1].limit:
                await _drain(client, requests[0])
            seconds = self._goal.seconds_at(rate, self._pace.seconds)
            if self.steps and time.monotonic() + self._pace.warmup + seconds > end:
                return "max_seconds"
            name = f"step {len(self.steps) + 1}"
            self._progress(f"{name}: {rate:,g} requests/s for {seconds:.3g} s")
            pace = replace(self._pace, rate=rate, seconds=seconds)
            wall, cpu = time.monotonic(), time.thread_time()
            tally = await run(client, requests, pace, lambda *_: None)
            busy_share = (time.thread_time() - cpu) / (time.monotonic() - wall)
            limit = limit_of(tally, busy_share, self._goal.p99_ms)
            self.steps.append(SearchStep(rate, tally, busy_share, limit))
            verdict = f"missed ({limit})" if limit else "met"
            self._progress(f"{name}: {verdict}, {_figures(self.steps[-1])}")
        return rate

    def summarize(self, batch_size: int) -> dict[str, Any]:
        """The result, as `--json` prints it."""
        best, miss = highest_met(self.steps), self._deciding_miss()
        return {
            "highest_rate": best.rate if best else None,
            "limit": miss.limit if miss else None,
            "ending": self.ending,
            **asdict(self._goal),
            "steps": [
                summarize(step.tally, replace(self._pace, rate=step.rate), batch_size)
                | {"met": not step.limit, "limit": step.limit, "busy_share": step.busy_share}
                for step in self.steps
            ],
        }

    def describe(self, batch_size: int) -> list[str]:
        """The result as lines of text."""
        lines = [f"bound       p99 of {self._goal.p99_ms:g} ms and no errors, batch {batch_size}"]
        if best := highest_met(self.steps):
            rates = f"{best.rate:,g} requests/s, {best.rate * batch_size:,.0f} samples/s"
            lines.append(f"met at      {rates}: {_figures(best)}")
        if (miss := self._deciding_miss()) and miss.limit:
            lines.append(f"missed at   {miss.rate:,g} requests/s: {_figures(miss)}")
            for kind, count in miss.tally.errors.items():
                lines.append(f"  {count:,} {kind}, the first: {miss.tally.first_messages[kind]}")
            lines.append(f"limit       {_LIMITS[miss.limit]}")
        return [*lines, f"ended       {_ENDINGS[self.ending]}"]

    def _deciding_miss(self) -> SearchStep | None:
        """The service is named as the limit only if it was so each time."""
        misses = nearest_misses(self.steps)
        return min(misses, key=lambda step: step.limit == "service", default=None)


async def _drain(client: AsyncClient, request: RequestArrays) -> None:
    """The service may still hold requests that were given up. They are ahead of a new one."""
    for _ in range(_DRAIN_TRIES):
        await asyncio.sleep(_QUIET_SECONDS)
        with suppress(Error):  # If it lasts, the next step's first lookup reports it.
            await send_one(client, request)
            return


def _figures(step: SearchStep) -> str:
    tally = step.tally
    latency, delay = tally.latency.percentile_ms(99), tally.send_delay.percentile_ms(99)
    times = "no answers" if latency is None else f"p99 {latency:.2f} ms, send delay {delay:.2f} ms"
    return f"{times}, {tally.errors.total():,} errors, generator {step.busy_share:.0%} busy"
