"""Python runs this at start-up in processes that `tests.support.faults.rigged` starts.

Names ending in `.test` resolve from files in the directory $RIG. SIGUSR1 blocks the event loop, but
not gRPC's own threads, for as long as $RIG/stuck exists.
"""

import os
import signal
import socket
import time
from pathlib import Path

_RIG, _getaddrinfo = Path(os.environ["RIG"]), socket.getaddrinfo


def _resolve(host, port, *arguments, **options):
    if not str(host).endswith(".test"):
        return _getaddrinfo(host, port, *arguments, **options)
    if not (hosts := (_RIG / host).read_text().split()):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
    return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (each, port)) for each in hosts]


def _block(*_):
    while (_RIG / "stuck").exists():
        time.sleep(0.02)


socket.getaddrinfo = _resolve
signal.signal(signal.SIGUSR1, _block)
