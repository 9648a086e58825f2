import asyncio
import itertools
import random
import time

import pytest
import uvloop

from shardbag.base.errors import Overloaded, Unavailable
from shardbag.loadgen.driver import closed_loop, open_loop
from shardbag.loadgen.tally import Durations, Tally


def drive(loop, send, **options):
    tally = Tally()
    uvloop.run(loop(send, itertools.count(), tally, **options))
    return tally


async def never_answer(_):
    await asyncio.Event().wait()


def arrivals(rate, seconds, seed):
    rng = random.Random(seed)
    moments = itertools.accumulate(rng.expovariate(rate) for _ in itertools.count())
    return list(itertools.takewhile(lambda moment: moment < seconds, moments))


def test_percentiles_are_within_a_tenth_of_a_percent():
    histogram = Durations()
    assert histogram.percentile_ms(50) is None
    for ms in [*range(1, 1000), 60_000]:
        histogram.add(ms / 1000)
    found = [histogram.percentile_ms(p) for p in (50, 99, 99.9, 100)]
    assert found == pytest.approx([500, 990, 999, 60_000], rel=0.0011)


def test_a_closed_loop_counts_each_request_once_and_errors_by_class():
    sent = []

    async def send(number):
        sent.append(number)
        if number % 3 == 0:
            raise Unavailable(f"request {number}")
        await asyncio.sleep(0)
        if number % 3 == 1:
            raise Overloaded(f"request {number}")

    tally = drive(closed_loop, send, callers=4, seconds=0.3)
    assert sent == list(range(len(sent)))
    assert tally.errors == {"Unavailable": len(sent[0::3]), "Overloaded": len(sent[1::3])}
    assert tally.answered == len(sent[2::3])
    assert tally.first_messages == {"Unavailable": "request 0", "Overloaded": "request 1"}


def test_a_closed_loop_ends_with_one_stuck_request_for_each_caller():
    tally = drive(closed_loop, never_answer, callers=7, seconds=0.3, grace=0)
    assert (tally.answered, tally.errors) == (0, {"Unfinished": 7})


def test_a_bug_is_not_counted_as_a_failed_request():
    async def send(_):
        raise KeyError

    with pytest.raises(ExceptionGroup) as raised:
        drive(closed_loop, send, callers=1, seconds=5)
    assert raised.group_contains(KeyError)


def test_an_open_loop_charges_a_stall_to_the_requests_that_it_held_up():
    async def send(number):
        if number == 0:
            time.sleep(0.3)

    schedule = arrivals(200, 0.2, seed=5)
    tally = drive(open_loop, send, rate=200, seconds=0.2, seed=5)
    assert (tally.answered, tally.errors) == (len(schedule), {})
    # A lower bound, which a slow machine cannot break: all were due 0.1 s before the stall ended.
    assert tally.latency.percentile_ms(1) > 99


def test_an_open_loop_that_ends_a_little_late_drops_nothing(monkeypatch):
    clock = itertools.chain([0], itertools.repeat(1.01))
    monkeypatch.setattr("shardbag.loadgen.driver.perf_counter", clock.__next__)
    tally = drive(open_loop, lambda _: asyncio.sleep(0), rate=200, seconds=1)
    assert (tally.answered, tally.errors) == (len(arrivals(200, 1, seed=0)), {})


def test_an_open_loop_holds_a_bounded_number_of_requests():
    tally = drive(open_loop, never_answer, rate=200, seconds=0.2, max_in_flight=5, grace=0)
    assert tally.errors == {"Unfinished": 5, "NotSent": len(arrivals(200, 0.2, seed=0)) - 5}


def test_an_open_loop_ends_and_owns_up_when_it_cannot_keep_the_rate():
    tally = drive(open_loop, lambda _: asyncio.sleep(0), rate=1e9, seconds=0.1)
    assert tally.answered + tally.errors["NotSent"] == pytest.approx(1e8, rel=1e-3)
