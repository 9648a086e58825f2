"""The life of a client: threads, closing, forks and the end of the interpreter."""

import asyncio
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from shardbag import AsyncClient, Client, Error, InvalidRequest
from tests.support.cluster import environment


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


def run_script(cluster, code, **variables):
    """What it printed. It must end well, with nothing on stderr."""
    start = f"import asyncio, os, threading, shardbag\naddress = {cluster.address!r}\n"
    start += "def show(pooled): print(pooled.values.tolist(), flush=True)\n"
    command = [sys.executable, "-c", start + textwrap.dedent(code)]
    env = environment(**variables)
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, env=env)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


ENDINGS = {
    "closed": """
        with shardbag.Client(address, 30) as client:
            show(client.lookup({"sum": [[3]]}))
        """,
    "left open": """
        client = shardbag.Client(address, 30, direct=True)
        show(client.lookup({"sum": [[3]]}))
        """,
    "dropped": """
        show(shardbag.Client(address, 30).lookup({"sum": [[3]]}))
        """,
    "in use by a daemon thread": """
        client = shardbag.Client(address, 30)
        def forever():
            while True:
                client.lookup({"sum": [[0]]})
        threading.Thread(target=forever, daemon=True).start()
        show(client.lookup({"sum": [[3]]}))
        """,
    "async, left open": """
        show(asyncio.run(shardbag.AsyncClient(address, 30).lookup({"sum": [[3]]})))
        """,
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_interpreter_exits_quietly(cluster, ending):
    assert run_script(cluster, ENDINGS[ending]) == ["[[4.0, 4.0]]"]


def test_a_fork_works_before_the_first_lookup_and_says_what_to_do_after_it(cluster):
    code = """
        client = shardbag.Client(address, 30)
        for _ in range(2):
            if (child := os.fork()) == 0:
                try:
                    show(client.lookup({"sum": [[0]]}))
                except shardbag.Error as error:
                    print(error, flush=True)
                os._exit(0)
            os.waitpid(child, 0)
            show(client.lookup({"sum": [[3]]}))
        """
    early, parent, late, parent_again = run_script(cluster, code)
    assert early == "[[1.0, 1.0]]"
    assert "start workers with spawn" in late
    assert parent == parent_again == "[[4.0, 4.0]]"
