"""The latest release, taken from git history and run beside today's code."""

import os
import pickle
import subprocess
import sys
from contextlib import contextmanager

from tests.support.cluster import ROOT, Process

COMMIT = "fe9b7dec4f125582a676589f78d38a46b671359b"
PINS = ROOT / "tests/fixtures/release-1"

_PACKAGES = ("service/shardbag", "shards/shardbag_shards")
_GIT = {"cwd": ROOT, "capture_output": True}


def is_in_history():
    if not (ROOT / ".git").exists():
        return False
    found = subprocess.run(["git", "rev-parse", "-q", "--verify", f"{COMMIT}^{{commit}}"], **_GIT)
    assert found.returncode in (0, 1), found.stderr  # A git that fails is no reason to skip.
    return found.returncode == 0


class Today:
    """The checkout's code, behind the same two methods as `Release`."""

    def call(self, function, *arguments):
        return function(*arguments)

    def start(self, *arguments):
        return Process(*arguments)


class Release:
    """Runs functions and servers with the release's packages in place of today's."""

    def __init__(self, folder, worker, env):
        self.folder, self._worker, self._env = folder, worker, env

    def call(self, function, *arguments):
        """`function` is sent by name, so it must be at the top level of a module."""
        pickle.dump((function, arguments), self._worker.stdin)
        self._worker.stdin.flush()
        result, failure = pickle.load(self._worker.stdout)
        assert not failure, failure
        return result

    def start(self, *arguments):
        return Process(*arguments, env=self._env, fork=False)


@contextmanager
def unpacked_release(folder):
    archive = subprocess.run(["git", "archive", COMMIT, *_PACKAGES], check=True, **_GIT).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    # The only edit: each process says in its log whose packages it has imported.
    for package in _PACKAGES:
        with (folder / package / "__init__.py").open("a") as file:
            file.write('print("imported", __file__, file=__import__("sys").stderr)\n')
    roots = [folder / "service", folder / "shards", ROOT]
    env = {"PYTHONPATH": os.pathsep.join(map(str, roots))}
    command = [sys.executable, "-m", "tests.compatibility.worker"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | env, **pipes) as worker:
        try:
            yield Release(folder, worker, env)
        finally:
            worker.kill()
