"""One caller's fault must not become another's."""

import asyncio
import time

import pytest

from shardbag import AsyncClient, DeadlineExceeded, InvalidRequest, Unavailable
from tests.support.cluster import Cluster, free_port


async def outcomes(client, rows):
    """For each row, the first value of its answer, or its error."""
    lookups = [client.lookup({"big": [[row]]}) for row in rows]
    answers = await asyncio.gather(*lookups, return_exceptions=True)
    return [each if isinstance(each, Exception) else each.values[0, 0] for each in answers]


def check_only_the_bad_fail(address, mode, count, bad):
    async def main():
        async with AsyncClient(address, **mode) as client:
            return await outcomes(client, [-1 - n if n in bad else n % 1000 for n in range(count)])

    for n, outcome in enumerate(asyncio.run(main())):
        if n in bad:
            assert isinstance(outcome, InvalidRequest)
            assert f"id {-1 - n} (sample 0)" in str(outcome)
        else:
            assert outcome == n % 1000 + 1


def test_one_bad_lookup_among_thousands_costs_the_others_few_calls(cluster, mode):
    def calls():
        return sum(each.metric("shardbag_shard_requests_total") for each in cluster.shards)

    before = calls()
    check_only_the_bad_fail(cluster.address, mode, 3000, {1234})
    assert calls() - before <= 20


def test_the_router_counts_each_of_them_once(cluster):
    def counted():
        metric = cluster.router.metric
        return [metric("shardbag_requests_total", outcome=o) for o in ("ok", "invalid_request")]

    ok, invalid = counted()
    check_only_the_bad_fail(cluster.address, {"timeout": 30}, 500, {7, 300})
    assert counted() == [ok + 498, invalid + 2]


def test_very_many_bad_lookups_fail_only_themselves(cluster, mode):
    check_only_the_bad_fail(cluster.address, mode, 2400, range(0, 2400, 3))


def test_retries_make_do_with_a_short_queue(counting_dir):
    limit = "--max-queued-requests=2"
    with Cluster(counting_dir, 1, limit, router_arguments=[limit]) as cluster:
        for direct in (False, True):
            mode = {"timeout": 30, "direct": direct}
            check_only_the_bad_fail(cluster.address, mode, 300, range(0, 300, 7))


@pytest.mark.parametrize("host", ["127.0.0.1", "a..b"])
def test_an_outage_that_concerns_all_is_not_searched_for_a_culprit(host):
    async def main():
        async with AsyncClient(f"{host}:{free_port()}", 10) as client:
            return await outcomes(client, [0] * 3000)

    assert all(isinstance(outcome, Unavailable) for outcome in asyncio.run(main()))


@pytest.mark.parametrize("blocks", [[1.0], [0.52], [0.2, 0.2, 0.2]])
def test_a_client_whose_own_loop_was_blocked_sheds_nothing(cluster, blocks):
    async def main():
        async with AsyncClient(cluster.address, timeout=0.5) as client:
            await client.lookup({"big": [[0]]}, timeout=30)
            pending = [asyncio.create_task(client.lookup({"big": [[0]]})) for _ in range(100)]
            for seconds in blocks:
                await asyncio.sleep(0)
                time.sleep(seconds)
            first = await asyncio.gather(*pending, return_exceptions=True)
            assert all(isinstance(each, DeadlineExceeded) for each in first)
            lookups = [client.lookup({"big": [[row]]}, timeout=30) for row in range(100)]
            return [pooled.values[0, 0] for pooled in await asyncio.gather(*lookups)]

    assert asyncio.run(main()) == list(range(1, 101))
