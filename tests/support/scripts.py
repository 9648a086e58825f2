"""Small programs that use a client, each in an interpreter of its own."""

import subprocess
import sys
import textwrap

from tests.support.cluster import environment

_START = """
import asyncio, atexit, gc, os, signal, sys, threading, time, traceback, warnings
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` turns it off.
last_handlers = []
atexit.register(lambda: [handler() for handler in last_handlers])
import shardbag
from shardbag import AsyncClient, Client
warnings.filterwarnings("ignore", ".*multi-threaded, use of fork", DeprecationWarning)

def show(pooled):
    os.write(1, f"{pooled.values[0, 0]:g}\\n".encode())

def fork(work):
    \"""Starts a child that ends as a program does, with all of Python's and C's clean-up.\"""
    if (child := os.fork()) == 0:
        signal.alarm(60)
        work()
        sys.exit(0)
    return child

def join(child):
    assert os.waitpid(child, 0)[1] == 0
"""


def run_script(code, **names):
    """The words that it printed. It must end well, with nothing on stderr."""
    given = "".join(f"{name} = {value!r}\n" for name, value in names.items())
    command = [sys.executable, "-c", _START + given + textwrap.dedent(code)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, env=environment())
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout.split()
