"""A client in forked processes: before, during and after use, in gunicorn and in a DataLoader."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx

from tests.support.cluster import environment, free_port, wait_until
from tests.support.scripts import run_script


def test_a_child_looks_up_whenever_it_was_forked(cluster, mode):
    code = """
        client = Client(address.replace("127.0.0.1", "localhost"), **mode)
        def grandchild():
            show(client.lookup({"big": [[0]]}))
            join(fork(lambda: show(client.lookup({"big": [[1]]}))))
        for _ in range(2):
            join(fork(grandchild))
            show(client.lookup({"big": [[2]]}))
        """
    assert run_script(code, address=cluster.address, mode=mode) == ["1", "2", "3"] * 2


def test_a_child_leaves_its_parents_connections_alone(cluster, mode):
    code = """
        import psutil
        def connections():
            return {each.laddr for each in psutil.Process().net_connections("tcp")}
        client = Client(address, **mode)
        show(client.lookup({"big": [[0]]}))
        before = connections()
        def use_and_close():
            assert not connections()
            show(client.lookup({"big": [[1]]}))
            assert connections() and not connections() & before
            client.close()
            gc.collect()
        for work in (use_and_close, client.close, gc.collect):
            join(fork(work))
        show(client.lookup({"big": [[2]]}))
        assert connections() == before
        """
    assert run_script(code, address=cluster.address, mode=mode) == ["1", "2", "3"]


def test_a_child_exits_well_after_its_parent_closed_the_client(cluster):
    code = """
        with Client(address, 30) as client:
            show(client.lookup({"big": [[0]]}))
        def work():
            try:
                client.model()
            except shardbag.Error as error:
                print("closed" in str(error))
        join(fork(lambda: None))
        join(fork(work))
        """
    assert run_script(code, address=cluster.address) == ["1", "True"]


def test_forks_amid_the_lookups_of_other_threads(cluster, mode):
    code = """
        client, is_done = Client(address, **mode, max_pending=4), False
        def check(row):
            assert client.lookup({"big": [[row]] * 3}).values[2, 0] == row + 1
        def repeat(row):
            while not is_done:
                check(row)
        threads = [threading.Thread(target=repeat, args=(row,)) for row in range(4)]
        for thread in threads:
            thread.start()
        children = [fork(lambda: [check(row) for _ in range(10)]) for row in range(100, 110)]
        is_done = True
        for child in children:
            join(child)
        print("done")
        """
    assert run_script(code, address=cluster.address, mode=mode) == ["done"]


def test_a_lookup_that_was_under_way_belongs_to_the_parent(cluster):
    code = """
        waiting = Client(address, 30)._start_lookup({"big": [[0]]})
        def work():
            try:
                waiting.result()
            except shardbag.Error as error:
                print("forked" in str(error))
        join(fork(work))
        show(waiting.result())
        """
    assert run_script(code, address=cluster.address) == ["True", "1"]


def test_an_async_client_works_in_a_child_of_its_running_loop(cluster, mode):
    code = """
        import multiprocessing, uvloop
        client = AsyncClient(address, **mode)
        def work():
            show(asyncio.run(client.lookup({"big": [[1]]})))
        async def main():
            show(await client.lookup({"big": [[0]]}))
            child = multiprocessing.get_context("fork").Process(target=work)
            child.start()
            child.join()
            show(await client.lookup({"big": [[2]]}))
        asyncio.run(main())
        uvloop.run(main())
        """
    assert run_script(code, address=cluster.address, mode=mode) == ["1", "2", "3"] * 2


def test_workers_do_not_repeat_each_others_request_ids(cluster):
    code = """
        client = Client(address, 30)
        def work():
            try:
                client.lookup({"big": [[-1]]})
            except shardbag.InvalidRequest as error:
                print(error.request_id, flush=True)
        for _ in range(2):
            join(fork(work))
        work()
        """
    assert len(set(run_script(code, address=cluster.address))) == 3


def test_a_data_loader_with_workers(cluster):
    code = """
        from torch.utils.data import DataLoader
        clients = [Client(address, 30, direct=direct) for direct in (False, True)]
        def embed(rows):
            pooled = [each.lookup({"big": [[row] for row in rows]}) for each in clients]
            return os.getpid(), [each.values[:, 0].tolist() for each in pooled]
        expected = [[[float(row + 1) for row in range(n, n + 10)]] * 2 for n in range(0, 200, 10)]
        for epoch in range(2):
            assert embed(range(10))[1] == expected[0]
            loader = DataLoader(range(200), 10, num_workers=2, collate_fn=embed, timeout=60)
            workers, batches = zip(*loader)
            assert list(batches) == expected
            print(len(set(workers) - {os.getpid()}))
        """
    assert run_script(code, address=cluster.address) == ["2", "2"]


APP = """
import os, shardbag

client = shardbag.Client({address!r}, 30)
client.lookup({{"big": [[0]]}})

def app(request, respond):
    pooled = client.lookup({{"big": [[int(request["QUERY_STRING"])]]}})
    respond("200 OK", [])
    return [f"{{os.getpid()}} {{pooled.values[0, 0]:g}}".encode()]
"""


def test_gunicorn_with_preload_and_workers_that_are_replaced(cluster, tmp_path):
    (tmp_path / "app.py").write_text(APP.format(address=cluster.address))
    port, log = free_port(), tmp_path / "log"
    options = ["--preload", "--workers=2", "--max-requests=15", f"--bind=127.0.0.1:{port}"]
    command = [sys.executable, "-m", "gunicorn", *options, "app:app"]
    env = environment(HOME=str(tmp_path), XDG_RUNTIME_DIR=str(tmp_path))
    with log.open("w") as file:
        server = subprocess.Popen(command, cwd=tmp_path, env=env, stderr=file)
    try:
        wait_until(lambda: "Booting worker" in log.read_text(), "gunicorn listens")
        with httpx.Client(trust_env=False, timeout=60) as http, ThreadPoolExecutor(4) as threads:
            urls = [f"http://127.0.0.1:{port}/?{row}" for row in range(80)]
            answers = [response.text.split() for response in threads.map(http.get, urls)]
    finally:
        server.send_signal(signal.SIGTERM)
        status = server.wait(60)
    assert [int(value) for _, value in answers] == list(range(1, 81))
    assert len({worker for worker, _ in answers}) > 4
    assert status == 0
    assert not [word for word in ("Traceback", "SIGSEGV", "SIGKILL") if word in log.read_text()]
