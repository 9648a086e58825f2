"""Shedding by the time in the queue, on a simulated first-in, first-out server."""

from collections import deque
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


def test_calls_that_come_with_too_little_time_are_refused_only_while_many_expire():
    backlog = module.Backlog()
    for _ in range(100):
        backlog.enter(1)
        backlog.answered(0.02)
    backlog.enter(1)
    for _ in range(3):
        backlog.enter(0.03)
        backlog.failed(has_expired=True)
    with pytest.raises(Overloaded, match=r"this one has 0\.03 s left"):
        backlog.enter(0.03)
    backlog.enter(0.1)
