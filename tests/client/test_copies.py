"""Pickles and deep copies of a client."""

import asyncio
import copy
import pickle

import pytest

from shardbag import AsyncClient, Client, Unauthenticated
from tests.support.cluster import router, shard

TOKEN = "a-secret-token"
BAGS = {"big": [[4]]}


def pickled(client):
    return pickle.loads(pickle.dumps(client))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_has_the_options_and_a_connection_of_its_own(cluster, mode, duplicate):
    with Client(cluster.address, dtype="fp16", **mode) as client:
        client.lookup(BAGS)
        with duplicate(client) as closed_first:
            closed_first.lookup(BAGS)
        client.lookup(BAGS)
        twin = duplicate(client)
    with twin:
        values = twin.lookup(BAGS).values
    assert values.tolist() == [[5] * 3] and values.dtype == "float16"


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickled])
def test_a_copy_of_an_async_client_works_on_another_loop(cluster, duplicate):
    async def look_up(client):
        async with client:
            return (await client.lookup(BAGS)).values.tolist(), duplicate(client)

    _, twin = asyncio.run(look_up(AsyncClient(cluster.address, 30)))
    assert asyncio.run(look_up(twin))[0] == [[5] * 3]


def test_a_pickle_has_the_token_only_if_asked(counting_dir, tmp_path):
    (tmp_path / "token").write_text(TOKEN)
    flag = f"--token-file={tmp_path / 'token'}"
    with (
        shard(counting_dir, 0, 1, flag) as only,
        router([only], flag).wait_ready() as cluster,
    ):
        private = Client(cluster.address, 30, token=TOKEN)
        shared = Client(cluster.address, 30, token=TOKEN, pickle_token=True)
        for client in (private, shared, copy.deepcopy(private), pickled(shared)):
            assert client.lookup(BAGS).values.tolist() == [[5] * 3]
        assert TOKEN.encode() not in pickle.dumps(private)
        with pytest.raises(Unauthenticated):
            pickled(private).lookup(BAGS)
