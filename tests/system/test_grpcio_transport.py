"""The grpcio transport in a caller's process: beside other event loops, and across forks."""

import subprocess
import sys

import pytest

from shardbag import Client, Error
from tests.support.cluster import Cluster, environment, free_port, router, wait_until

PRELUDE = """
import asyncio, os, signal, sys, threading, time
import grpc, uvloop
from shardbag import Error
from shardbag.base.context import CallContext
from shardbag.client.background import BackgroundCall
from shardbag.fanout.hedged_call import RetryBudget, call_any
from shardbag.transport.channels import ROUTER_STREAM
from shardbag.transport.connection import Outgoing
from shardbag.transport.peers import Peers, targets_of
from shardbag.transport.security import Security
from shardbag.v1.stream_pb2 import METHOD_GET_CLUSTER

async def connect(transport="grpcio"):
    peers = Peers(ROUTER_STREAM, Security(), transport=transport)
    peers.set_targets(targets_of([sys.argv[1]], Security()))
    await peers.wait_for_any()
    return peers

async def call(peers, times=1):
    for _ in range(times):
        outgoing = Outgoing(METHOD_GET_CLUSTER, b"", CallContext(30))
        await call_any(peers.usable, outgoing, RetryBudget())

async def visit(transport="grpcio", times=1):
    await call(peers := await connect(transport), times)
    await peers.close()

def wait(function, *arguments):
    return BackgroundCall(function, *arguments).result()

def fork(transport, leave=sys.exit):
    if not (pid := os.fork()):
        signal.alarm(30)
        try:
            wait(visit, transport)
            print("served", flush=True)
        except Error as error:
            print(error, flush=True)
        leave(0)
    assert os.waitpid(pid, 0)[1] == 0
"""
REFUSAL = "the grpcio transport cannot work in a process that was forked"


@pytest.fixture(scope="module")
def run():
    """Runs a program that must end well and in silence. Returns the lines that it printed."""

    def run_program(program, **variables):
        command = [sys.executable, "-c", PRELUDE + program, front.address]
        options = {"env": environment(**variables), "timeout": 120}
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.splitlines()

    with router([f"127.0.0.1:{free_port()}"]) as front:
        front.wait_ready("/healthz")
        yield run_program


def test_several_event_loops_use_it_at_once_and_one_is_left_open_at_exit(run):
    run("""
busy = BackgroundCall(call, wait(connect), 300)
for run in [asyncio.run, uvloop.run] * 3:
    run(visit(times=20))
busy.result()
""")


def test_a_child_is_told_to_use_the_builtin_transport_which_works(run):
    lines = run("""
peers = wait(connect)
for leave in [os._exit] * 9 + [sys.exit]:
    fork("grpcio", leave)
    wait(call, peers)
    fork("builtin", leave)
    wait(call, peers)
""")
    assert [REFUSAL in line for line in lines[::2]] == [True] * 10
    assert lines[1::2] == ["served"] * 10


def test_it_works_in_a_child_whose_parent_has_not_used_it(run):
    assert run('wait(visit, "builtin"); fork("grpcio"); wait(visit)') == ["served"]


def test_a_child_is_told_too_if_the_application_has_a_channel_of_its_own(run):
    program = """
async def open_channel():
    await (channel := grpc.aio.insecure_channel(sys.argv[1])).channel_ready()
    return channel

channel = wait(open_channel)
fork("grpcio", os._exit)
"""
    (line,) = run(program, GRPC_ENABLE_FORK_SUPPORT="0")
    assert REFUSAL in line


def test_clients_and_a_router_on_it_give_the_same_rows_and_ask_for_the_proxy(counting_dir):
    program = """
from shardbag import Client
for direct in False, True:
    with Client(sys.argv[1], 30, direct=direct, transport="grpcio") as client:
        print(client.lookup({"sum": [[0, 3], [1]]})["sum"][:, 0].tolist())
os.environ["grpc_proxy"] = f"http://127.0.0.1:{sys.argv[2]}"
try:
    Client(sys.argv[1], 30, transport="grpcio").model()
except Error as error:
    print("proxy" in str(error))
"""
    with Cluster(counting_dir, 2, router_arguments=["--transport=grpcio"]) as cluster:
        command = [sys.executable, "-c", PRELUDE + program, cluster.address, str(free_port())]
        done = subprocess.run(command, capture_output=True, text=True, env=environment())
    assert done.stdout.splitlines() == ["[5.0, 2.0]", "[5.0, 2.0]", "True"], done.stderr


@pytest.mark.parametrize("transport", ["builtin", "grpcio"])
def test_a_routers_flag_decides_whether_it_calls_shards_through_a_proxy(transport):
    proxy = {"grpc_proxy": f"http://127.0.0.1:{free_port()}"}
    with router(
        [f"127.0.0.1:{free_port()}"], f"--transport={transport}", env=proxy, fork=False
    ) as up:
        up.wait_ready("/healthz")
        with Client(up.address, 30) as client:
            wait_until(lambda: "cannot reach" in client.status()["problem"], "it has dialled")
            assert ("proxy" in client.status()["problem"]) == (transport == "grpcio")


def test_an_unknown_transport_is_refused_when_the_client_is_made():
    with pytest.raises(Error, match="no transport 'grpc'; choose 'builtin' or 'grpcio'"):
        Client("127.0.0.1:1", transport="grpc")
