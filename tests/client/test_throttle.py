"""The throttle's rules, on a fake clock, for a client whose timeout is one second."""

import asyncio

from shardbag.base.errors import Overloaded
from shardbag.client import throttle as module
from shardbag.client.throttle import Throttle
from tests.support.clock import run_on_fake_clock


def on_fake_clock(scenario):
    return lambda: run_on_fake_clock(scenario, module)


def fill(throttle, count=1000):
    """The starts of as many of `count` lookups as it lets in."""
    starts = []
    try:
        while len(starts) < count:
            starts.append(throttle.enter(1))
    except Overloaded:
        pass
    return starts


def empty(throttle, starts):
    for _ in starts:
        throttle.leave(1)


async def after_a_miss(pending=100, seconds=1.0):
    """An empty throttle, in which one of this many lookups has just expired."""
    throttle = Throttle(500, 1.0)
    starts = fill(throttle, pending)
    await asyncio.sleep(1)
    throttle.expired(starts[0], seconds)
    empty(throttle, starts)
    return throttle


@on_fake_clock
async def test_only_max_pending_applies_until_a_lookup_expires(clock):
    assert len(fill(Throttle(500, 1.0))) == 500


@on_fake_clock
async def test_a_missed_deadline_halves_the_lookups_that_may_be_pending(clock):
    assert len(fill(await after_a_miss(100))) == 50


@on_fake_clock
async def test_sixteen_may_always_be_pending(clock):
    assert len(fill(await after_a_miss(20))) == 16


@on_fake_clock
async def test_a_lookup_with_a_shorter_timeout_says_nothing_about_the_queue(clock):
    assert len(fill(await after_a_miss(seconds=0.9))) == 500


@on_fake_clock
async def test_each_quick_answer_lets_one_more_in_and_a_slow_one_does_not(clock):
    throttle = await after_a_miss()
    starts = fill(throttle)
    await asyncio.sleep(0.2)
    for started in starts[:3]:
        throttle.answered(started)
    await asyncio.sleep(0.2)
    throttle.answered(starts[3])
    assert len(fill(throttle)) == 3


@on_fake_clock
async def test_the_bound_is_lifted_after_a_quiet_second(clock):
    throttle = await after_a_miss()
    await asyncio.sleep(1.1)
    assert len(fill(throttle)) == 500


@on_fake_clock
async def test_time_for_which_the_callers_loop_was_blocked_is_not_held_against_the_service(clock):
    throttle = Throttle(500, 1.0)
    starts = fill(throttle, 100)
    clock.now += 2
    throttle.expired(starts[0], 1.0)
    assert len(fill(throttle)) == 400
