"""A client at the end of the interpreter, in finalizers, and under Ctrl-C."""

import pytest

from tests.support.faults import frozen
from tests.support.scripts import run_script

# Each prints 4.
ENDINGS = {
    "closed": """
        with Client(address, 30) as client:
            show(client.lookup({"sum": [[3]]}))
        """,
    "left open": """
        client = Client(address, 30, direct=True)
        show(client.lookup({"sum": [[3]]}))
        """,
    "dropped": """
        show(Client(address, 30).lookup({"sum": [[3]]}))
        """,
    "in use by daemon threads": """
        client = Client(address, 30)
        def forever():
            while True:
                client.lookup({"sum": [[0]]})
        for _ in range(4):
            threading.Thread(target=forever, daemon=True).start()
        show(client.lookup({"sum": [[3]]}))
        """,
    "with lookups of tensors under way": """
        import torch
        client = Client(address, 30, direct=True)
        show(client.lookup({"sum": [[3]]}))
        for _ in range(3000):
            ids, lengths = torch.arange(100), torch.ones(100, dtype=torch.int32)
            client._start_lookup(shardbag.JaggedBatch(["big"], ids, lengths))
        """,
    "used by an atexit handler that is older than the client's own": """
        client = Client(address, 30)
        client.model()
        last_handlers.append(lambda: show(client.lookup({"sum": [[3]]})))
        """,
    "async, left open": """
        show(asyncio.run(AsyncClient(address, 30).lookup({"sum": [[3]]})))
        """,
    "async, with lookups under way": """
        async def main():
            client = AsyncClient(address, 30, direct=True)
            show(await client.lookup({"sum": [[3]]}))
            tasks = [asyncio.create_task(client.lookup({"sum": [[n % 4]]})) for n in range(50)]
            await asyncio.sleep(0)
        asyncio.run(main())
        """,
    "closed by a __del__ at exit": """
        class Owner:
            def __del__(self):
                self.client.close()
        owner = Owner()
        owner.client = Client(address, 30)
        show(owner.client.lookup({"sum": [[3]]}))
        """,
    "asked by a __del__ at exit": """
        class Owner:
            def __del__(self, write=os.write, Error=shardbag.Error):
                try:
                    self.client.lookup({"sum": [[3]]})
                except Error as error:
                    write(1, b"4" * ("shutting down" in str(error)))
        owner = Owner()
        owner.client = Client(address, 30)
        owner.client.model()
        """,
    "closed by a __del__ on the client's own thread": """
        from shardbag.client.background import background
        class Owner:
            def __del__(self):
                assert threading.current_thread().name == "shardbag"
                self.client.close()
        gc.disable()
        owner = Owner()
        owner.client, owner.cycle = Client(address, 30), owner
        owner.client.model()
        del owner
        background.loop.call_soon_threadsafe(gc.collect)
        show(Client(address, 30).lookup({"sum": [[3]]}))
        """,
    "first used by an atexit handler": """
        client = Client(address.replace("127.0.0.1", "localhost"), 30)
        atexit.register(lambda: (show(client.lookup({"sum": [[3]]})), client.close()))
        """,
    "used for a large lookup by a thread that outlives the main one": """
        import numpy
        def late():
            threading.main_thread().join()
            with Client(address.replace("127.0.0.1", "localhost"), 30, direct=True) as client:
                ids = numpy.full((60_000, 20), 3)
                print(int(client.lookup({"mean": ids}).values[0, 0]))
        threading.Thread(target=late).start()
        """,
    "closed by a signal handler during a lookup": """
        client = Client(address, 30)
        show(client.lookup({"sum": [[3]]}))
        signal.signal(signal.SIGALRM, lambda *_: client.close())
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        try:
            while True:
                client.lookup({"sum": [[3]]})
        except shardbag.Error as error:
            assert "closed" in str(error)
        """,
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_interpreter_exits_quietly(cluster, ending):
    assert run_script(ENDINGS[ending], address=cluster.address) == ["4"]


def test_the_exit_does_not_wait_for_lookups_or_name_queries(cluster):
    code = """
        import socket
        socket.getaddrinfo = lambda *_: time.sleep(3600)
        for each in (address, "blocked.invalid:1"):
            lookup = Client(each, 3600, direct=True).lookup
            def ask(lookup=lookup):
                try:
                    lookup({"sum": [[3]]})
                except shardbag.Error:
                    pass
            threading.Thread(target=ask, daemon=True).start()
        time.sleep(0.3)
        print("leaving")
        """
    with frozen(*cluster.shards):
        assert run_script(code, address=cluster.address) == ["leaving"]
    cluster.wait_whole()


def test_ctrl_c_at_any_moment_leaves_the_client_working(cluster, mode):
    code = """
        import random
        random.seed(0)
        client = Client(address, **mode)
        def interrupt(number, frame):
            if is_armed:
                raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt)
        for turn in range(1000):
            try:
                is_armed = True
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, 1e-3))
                while True:
                    assert client.lookup({"big": [[turn]]}).values[0, 0] == turn + 1
            except KeyboardInterrupt:
                is_armed = False
        show(client.lookup({"sum": [[3]]}))
        """
    assert run_script(code, address=cluster.address, mode=mode) == ["4"]


def test_ctrl_c_withdraws_the_lookup(cluster):
    code = """
        client = Client(address, 30, max_pending=1)
        client.model()
        os.kill(router, signal.SIGSTOP)
        try:
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            client.lookup({"sum": [[0]]})
        except KeyboardInterrupt:
            time.sleep(0.1)
            waiting = client._start_lookup({"sum": [[3]]})
            time.sleep(0.1)
        finally:
            os.kill(router, signal.SIGCONT)
        show(waiting.result())
        """
    assert run_script(code, address=cluster.address, router=cluster.router.popen.pid) == ["4"]
