"""Shedding by the time in the queue, on a simulated first-in, first-out server."""

from collections import deque
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from shardbag import Overloaded
from shardbag.router import backlog as module


@pytest.fixture
def simulate(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def run(arrivals, service_seconds, deadline):
        """Gives the latency of each lookup that was let in."""
        backlog, ends, latencies = module.Backlog(), deque(), []
        for arrival in arrivals:
            while ends and ends[0] <= arrival:
                clock.now = ends.popleft()
                backlog.answered(service_seconds)
            clock.now = arrival
            try:
                backlog.enter(deadline)
            except Overloaded:
                continue
            ends.append((ends[-1] if ends else arrival) + service_seconds)
            latencies.append(ends[-1] - arrival)
        return latencies

    return run


@pytest.mark.parametrize(("capacity", "deadline"), [(2000, 0.2), (300, 0.5), (20, 1), (100, 5)])
def test_at_three_times_capacity_the_server_stays_busy_and_in_time(simulate, capacity, deadline):
    latencies = simulate([n / (3 * capacity) for n in range(90 * capacity)], 1 / capacity, deadline)
    assert sum(latency <= deadline for latency in latencies) >= 0.97 * 30 * capacity


def test_a_burst_that_can_be_served_in_time_is_let_in_whole(simulate):
    quiet = [n / 10 for n in range(50)]
    assert len(simulate(quiet + [5 + n / 5000 for n in range(900)], 0.005, 5)) == 950


def test_a_long_queue_is_no_fault_while_deadlines_allow_it(simulate):
    assert len(simulate([0] * 500 + [n / 100 for n in range(3000)], 0.01, 30)) == 3500


@pytest.mark.parametrize(
    ("running", "waiting", "is_busy"), [(0.1, 0, False), (0.9, 0, True), (0.2, 0.7, True)]
)
def test_late_calls_are_refused_only_while_many_expire_and_the_loop_is_busy(
    monkeypatch, tmp_path, running, waiting, is_busy
):
    clock = SimpleNamespace(monotonic=lambda: now, thread_time=lambda: running * now)
    monkeypatch.setattr(module, "time", clock)
    backlog, now = module.Backlog(), 100.0
    monkeypatch.setattr(module, "_SCHEDULER_STATS", stats := tmp_path / "schedstat")
    if waiting:
        stats.write_text(f"{running * now * 1e9:.0f} {waiting * now * 1e9:.0f} 7\n")
    for _ in range(100):
        backlog.enter(1)
        backlog.answered(0.002)
    for _ in range(3):
        backlog.enter(0.03)
        backlog.failed(has_expired=True)
    with pytest.raises(Overloaded, match="has only") if is_busy else nullcontext():
        backlog.check(0.1)
    backlog.check(0.3)
    now += 3
    backlog.check(0.1)
