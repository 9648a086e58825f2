import pytest

from shardbag.loadgen.search import (
    MAX_STEPS,
    SearchGoal,
    SearchStep,
    highest_met,
    limit_of,
    next_rate,
)
from shardbag.loadgen.tally import Tally


def search(meets, min_rate=10, max_rate=1e9):
    """The highest rate, the ending and the rates tried, if `meets(rate)` says how each goes."""
    goal, steps = SearchGoal(20, min_rate, max_rate, 600), []
    while not isinstance(rate := next_rate(goal, steps), str):
        steps.append(SearchStep(rate, Tally(), 0, None if meets(rate) else "service"))
    best = highest_met(steps)
    return best and best.rate, rate, [step.rate for step in steps]


@pytest.mark.parametrize("capacity", [10, 11, 37, 99.9, 100, 101, 1234, 3200, 987_654])
def test_the_capacity_is_found_within_five_percent(capacity):
    best, ending, tried = search(lambda rate: rate <= capacity)
    assert ending == "found"
    assert capacity / 1.05 < best <= capacity
    assert max(tried) <= max(100, 2 * capacity)


@pytest.mark.parametrize("stalled_step", range(9))
def test_one_stall_does_not_decide_the_result(stalled_step):
    count = iter(range(MAX_STEPS))
    best, ending, _ = search(lambda rate: next(count) != stalled_step and rate <= 1234)
    assert ending == "found"
    assert 1234 / 1.05 < best <= 1234


def test_a_bound_that_every_rate_misses_ends_at_the_lowest():
    assert search(lambda _: False) == (None, "min_rate", [100, 50, 25, 12.5, 10, 10])
    assert search(lambda _: False, min_rate=500) == (None, "min_rate", [500, 500])


def test_no_rate_is_above_the_highest_allowed():
    assert search(lambda _: True, max_rate=333) == (333, "max_rate", [100, 200, 333])
    assert search(lambda _: True, max_rate=20) == (20, "max_rate", [20])


def test_results_that_never_settle_end_the_search():
    seen = set()
    _, ending, tried = search(lambda rate: rate in seen or seen.add(rate))
    assert (ending, len(tried)) == ("max_steps", MAX_STEPS)


def test_a_step_is_long_enough_for_a_p99_and_for_a_queue_to_show():
    assert SearchGoal(20, 1, 1e9, 600).seconds_at(1000, at_least=10) == 10
    assert SearchGoal(20, 1, 1e9, 600).seconds_at(10, at_least=10) == 50
    assert SearchGoal(2000, 1, 1e9, 600).seconds_at(1000, at_least=10) == 40


@pytest.mark.parametrize(
    ("latency_ms", "delay_ms", "busy_share", "error", "limit"),
    [
        (19, 1, 0.2, None, None),
        (19, 15, 1.0, None, None),
        (21, 1, 0.2, None, "service"),
        (900, 30, 0.5, None, "service"),
        (5, 1, 0.2, "Overloaded", "service"),
        (5, 1, 0.2, "DeadlineExceeded", "service"),
        (50, 40, 1.0, "Overloaded", "service"),
        (None, 1, 0.2, "Unfinished", "service"),
        (900, 1, 0.2, "NotSent", "service"),
        (50, 5, 0.95, None, "generator"),
        (50, 30, 0.4, None, "generator"),
        (5, 1, 1.0, "NotSent", "generator"),
        (5, 1, 0.2, "NotSent", "max_in_flight"),
    ],
)
def test_a_miss_names_its_limit(latency_ms, delay_ms, busy_share, error, limit):
    assert limit_of(tally_of(latency_ms, delay_ms, error), busy_share, p99_ms=20) == limit


def test_a_bound_near_the_timers_tick_is_not_blamed_on_the_service():
    assert limit_of(tally_of(1.5, 1), 0.1, p99_ms=1) == "timer"


def tally_of(latency_ms, delay_ms, error=None):
    tally = Tally()
    for _ in range(1000):
        tally.send_delay.add(delay_ms / 1000)
        if latency_ms:
            tally.latency.add(latency_ms / 1000)
    if error:
        tally.fail(error, "one in a thousand")
    return tally
