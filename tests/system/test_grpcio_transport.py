"""The grpcio transport in a caller's process: beside other event loops, and across forks."""

import subprocess
import sys

import pytest

from tests.support.cluster import environment, free_port, router

PRELUDE = """
import asyncio, os, signal, sys, threading, time
import grpc, uvloop
from shardbag import Error
from shardbag.client.background import BackgroundCall
from shardbag.fanout.hedged_call import RetryBudget, exchange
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
        outgoing = Outgoing(METHOD_GET_CLUSTER, b"", time.monotonic() + 30)
        await exchange(peers.usable, outgoing, RetryBudget())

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
