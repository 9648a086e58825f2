import subprocess
import sys

from tests.support.cluster import environment, free_port, router

PROGRAM = """
import asyncio, sys, threading
import shardbag

def look_up(client):
    for _ in range(100):
        client.lookup({}, batch_size=1)

async def look_up_too():
    async with shardbag.AsyncClient(sys.argv[1], 30) as client:
        for _ in range(20):
            await client.lookup({}, batch_size=1)

async def fail_in_a_callback():
    def fail():
        raise BlockingIOError("the caller's own")
    asyncio.get_running_loop().call_soon(fail)
    await asyncio.sleep(0)

with shardbag.Client(sys.argv[1], 30) as client:
    thread = threading.Thread(target=look_up, args=(client,))
    thread.start()
    for _ in range(5):
        asyncio.run(look_up_too())
    thread.join()
asyncio.run(fail_in_a_callback())
"""


def test_a_client_and_async_clients_share_a_process_in_silence():
    with router([f"127.0.0.1:{free_port()}"]) as front:
        command = [sys.executable, "-c", PROGRAM, front.wait_ready("/healthz").address]
        done = subprocess.run(command, capture_output=True, text=True, env=environment())
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Traceback") == 1, done.stderr
    assert done.stderr.endswith("BlockingIOError: the caller's own\n")
