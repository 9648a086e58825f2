"""A client among threads and event loops."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torchrec import KeyedJaggedTensor

from shardbag import AsyncClient, Client, Error, InvalidRequest


def test_threads_that_share_a_client_each_get_their_own_answers(client, counting):
    def work(seed):
        random = np.random.default_rng(seed)
        for _ in range(25):
            features, weights = counting.request(random, 1 + seed % 3, ["big", "mean", "tags"])
            counting.check(client.lookup(features, weights), features, weights, tolerance=1e-4)
            with pytest.raises(InvalidRequest, match=f"id {1000 + seed} "):
                client.lookup(features | {"big": [[1000 + seed]] * (1 + seed % 3)}, weights)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))


def test_closing_ends_the_lookups_of_other_threads_and_may_be_repeated(client):
    def until_closed():
        with pytest.raises(Error, match="closed"):
            while True:
                assert client.lookup({"sum": [[0, 3]]}).values.tolist() == [[5, 5]]

    with ThreadPoolExecutor(4) as threads:
        loops = [threads.submit(until_closed) for _ in range(4)]
        for _ in range(10):
            client.lookup({"sum": [[1]]})
        client.close()
        for loop in loops:
            loop.result()
    client.close()
    with pytest.raises(Error, match="closed"):
        client.model()


def test_a_blocking_client_works_inside_an_event_loop_beside_an_async_one(cluster, mode):
    async def main():
        with Client(cluster.address, **mode) as blocking:
            async with AsyncClient(cluster.address, **mode) as client:
                lookups = [client.lookup({"big": [[row]]}) for row in range(50)]
                return [*await asyncio.gather(*lookups), blocking.lookup({"big": [[50]]})]

    assert [pooled.values[0, 0] for pooled in asyncio.run(main())] == list(range(1, 52))


def test_an_async_client_connects_again_once_its_loop_has_closed(cluster, mode):
    client = AsyncClient(cluster.address, **mode)
    for row in range(3):
        assert asyncio.run(client.lookup({"big": [[row]]})).values[0, 0] == row + 1
    asyncio.run(client.close())
    with pytest.raises(Error, match="closed"):
        asyncio.run(client.lookup({"big": [[0]]}))


def test_an_async_client_refuses_a_second_loop_while_its_own_is_open(cluster):
    client = AsyncClient(cluster.address, 30)
    with asyncio.Runner() as runner:
        runner.run(client.model())
        with ThreadPoolExecutor(1) as thread, pytest.raises(Error, match="one event loop"):
            thread.submit(asyncio.run, client.model()).result()
        assert runner.run(client.lookup({"big": [[4]]})).values[0, 0] == 5


def test_a_dropped_async_client_closes_its_connections(cluster, mode):
    async def main():
        before = asyncio.all_tasks()
        await AsyncClient(cluster.address, **mode).lookup({"big": [[0]]})
        assert asyncio.all_tasks() > before
        async with asyncio.timeout(20):
            while asyncio.all_tasks() > before:
                await asyncio.sleep(0.01)

    asyncio.run(main())


def test_tensors_are_read_on_the_callers_thread(client):
    """A copy from a GPU on any other thread would not wait for the caller's CUDA stream."""
    readers = set()

    class Watched(torch.Tensor):
        def cpu(self):
            readers.add(threading.current_thread())
            return super().cpu().as_subclass(torch.Tensor)

    ids = torch.tensor([[3], [4]]).as_subclass(Watched)
    kjt = KeyedJaggedTensor(["big"], ids.flatten(), lengths=torch.tensor([1, 1]))
    for features in ({"big": ids}, kjt):
        for lookup in (client.lookup, lambda given: client._start_lookup(given).result()):
            readers.clear()
            assert lookup(features).values[:, 0].tolist() == [4, 5]
            assert readers == {threading.current_thread()}


def test_a_second_wait_for_one_call_is_refused(client):
    call = client._start_lookup({"big": [[3]]})
    assert call.result().values[0, 0] == 4
    with pytest.raises(Error, match="already been waited for"):
        call.result()
