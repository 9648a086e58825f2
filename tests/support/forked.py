"""Starts `shardbag` processes from one that has already imported torch, which takes seconds."""

import multiprocessing
import os
import sys
from pathlib import Path

# The fork server imports before it is given our `sys.path`, and must not find another checkout.
_roots = [str(Path(__file__).parents[2] / folder) for folder in ("service", "shards")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*_roots, os.environ.get("PYTHONPATH")]))

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["pytest", "shardbag_shards.kernels.fbgemm", "shardbag_shards.server.shard", "shardbag.cli.app"]
)


def _main(arguments, environment, log_path):
    log = os.open(log_path, os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["shardbag", *arguments]

    from shardbag.cli.main import main

    main()


class Forked:
    """What the tests use of `subprocess.Popen`."""

    def __init__(self, arguments, environment, log_path):
        self._process = _context.Process(
            target=_main, args=(arguments, environment, log_path), daemon=True
        )
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def wait(self, seconds):
        self._process.join(seconds)
        assert self.poll() is not None, f"process {self.pid} did not end within {seconds} s"
        return self.poll()
