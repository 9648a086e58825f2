"""The batcher's rules, on a fake clock. A request's one id is also the value of its answer."""

import asyncio

import numpy as np
import pytest

from shardbag import JaggedBatch
from shardbag.base import context
from shardbag.base.context import CallContext
from shardbag.base.errors import DeadlineExceeded, InvalidRequest, Overloaded
from shardbag.fanout import batcher
from shardbag.fanout.batcher import Batcher
from shardbag.request.combine import combine
from shardbag.request.features import make_request
from shardbag.request.pooled import Group, Pooled
from shardbag.request.request import Options, Request
from tests.support.clock import run_on_fake_clock


class Service:
    """Takes a second over each batch, and refuses one that holds a negative id."""

    def __init__(self, error=InvalidRequest):
        self.batcher, self.error = Batcher(self.run, combine), error
        self.batches, self.contexts, self.cancelled = [], [], []

    async def run(self, request, context):
        ids = request.parts[0].values
        self.batches.append(ids.tolist())
        self.contexts.append(context)
        try:
            await asyncio.sleep(1)
        except asyncio.CancelledError:
            self.cancelled.append(ids.tolist())
            raise
        if ids.min() < 0:
            raise self.error("refused")
        return Pooled(["f"], [1], ids.astype(np.float32)[:, None], 1, [], {})

    def start(self, *ids, seconds=60, key="f"):
        request = Request([JaggedBatch([key], ids, [1] * len(ids))], len(ids), Options())
        context = CallContext(seconds, [f"r{ids[0]}"])
        return asyncio.create_task(self.batcher.lookup(request, context))


def on_fake_clock(scenario):
    return lambda: run_on_fake_clock(scenario, batcher, context)


async def outcomes(lookups):
    results = await asyncio.gather(*lookups, return_exceptions=True)
    return [each.values[0, 0] if isinstance(each, Pooled) else type(each) for each in results]


@on_fake_clock
async def test_a_lone_request_waits_for_nobody(clock):
    started = clock.now
    assert await outcomes([Service().start(7)]) == [7]
    assert clock.now == started + 1


@on_fake_clock
async def test_variable_batches_are_joined_too(clock):
    seen = []

    async def run(request, context):
        seen.append([part.values.tolist() for part in request.parts])
        values = [part.values.astype(np.float32)[:, None] for part in request.parts]
        groups = [Group([at], [key], values[at]) for at, key in enumerate("ab")]
        return Pooled(["a", "b"], [1, 1], np.empty((request.batch_size, 0)), 1, [], {}, groups)

    async def look_up(joiner, n):
        features, inverse = {"a": [[n]], "b": [[n + 1], [n + 2]]}, {"a": [0, 0]}
        request = make_request(features, None, None, Options(), inverse)
        pooled = await joiner.lookup(request, CallContext(60))
        return [group.values.ravel().tolist() for group in pooled._groups]

    joiner = Batcher(run, combine)
    answers = await asyncio.gather(look_up(joiner, 1), look_up(joiner, 5))
    assert answers == [[[1], [2, 3]], [[5], [6, 7]]]
    assert seen == [[[1, 5], [2, 3, 6, 7]]]


@on_fake_clock
async def test_requests_of_one_signature_that_come_together_are_one_batch(clock):
    service = Service()
    lookups = [service.start(1), service.start(2, key="g"), service.start(3)]
    assert await outcomes(lookups) == [1, 2, 3]
    assert service.batches == [[1, 3], [2]]


@on_fake_clock
async def test_requests_queue_only_behind_two_batches_in_flight(clock):
    service, lookups = Service(), []
    for number in range(5):
        lookups.append(service.start(number))
        await asyncio.sleep(0.1)
    assert service.batches == [[0], [1]]
    assert await outcomes(lookups) == [0, 1, 2, 3, 4]
    assert service.batches == [[0], [1], [2, 3, 4]]


@on_fake_clock
async def test_a_batch_keeps_within_its_work_budget(clock):
    service, half = Service(), batcher.MAX_BAGS // 2
    assert await outcomes([service.start(*[n] * half) for n in range(3)]) == [0, 1, 2]
    assert list(map(len, service.batches)) == [2 * half, half]


@on_fake_clock
async def test_a_batch_has_the_latest_deadline_and_every_request_id(clock):
    service, started = Service(), clock.now
    lookups = [service.start(1, seconds=0.5), service.start(2, seconds=3)]
    assert await outcomes(lookups) == [DeadlineExceeded, 2]
    (sent,) = service.contexts
    assert (sent.deadline, list(sent.request_ids)) == (pytest.approx(started + 3), ["r1", "r2"])


@on_fake_clock
async def test_a_request_that_expires_in_the_queue_is_never_sent(clock):
    service, lookups = Service(), []
    for number, seconds in enumerate([60, 60, 0.2]):
        lookups.append(service.start(number, seconds=seconds))
        await asyncio.sleep(0.1)
    assert await outcomes(lookups) == [0, 1, DeadlineExceeded]
    assert service.batches == [[0], [1]]


@on_fake_clock
async def test_a_batch_is_cancelled_when_its_last_caller_has_gone(clock):
    service = Service()
    for lookup in service.start(1), service.start(2):
        await asyncio.sleep(0.1)
        assert service.cancelled == []
        lookup.cancel()
    await asyncio.sleep(0.1)
    assert service.cancelled == [[1, 2]]


@on_fake_clock
async def test_a_bad_request_fails_only_itself_and_is_found_in_few_rounds(clock):
    service, ids, started = Service(), [*range(40), -1, *range(41, 64)], clock.now
    expected = [InvalidRequest if each < 0 else each for each in ids]
    assert await outcomes(map(service.start, ids)) == expected
    assert (len(service.batches), clock.now) == (1 + 3 * 4, started + 4)


@on_fake_clock
async def test_an_overload_is_not_made_worse_by_retries(clock):
    service = Service(Overloaded)
    assert await outcomes(map(service.start, [1, -1, 2])) == [Overloaded] * 3
    assert len(service.batches) == 1
