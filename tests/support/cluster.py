"""Real shardbag processes on loopback. Needs only the base dependencies."""

import itertools
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.support.forked import Forked

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "shardbag"]
START_SECONDS = 120

# Below the range from which the kernel picks ports, so that no connection can take one meanwhile.
# For the same reason each pytest worker has its own, and the soak has those below.
_worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_own_ports = range(12_000 + _worker, 32_000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))
_ports = itertools.cycle(random.SystemRandom().sample(_own_ports, len(_own_ports)))
_direct = urllib.request.ProxyHandler({})


def free_port():
    while True:
        port = next(_ports)
        with socket.socket() as probe:
            try:
                probe.bind(("0.0.0.0", port))
            except OSError:
                continue
            return port


def environment(**extra):
    """Runs the checkout's code, whether or not it is installed."""
    roots = [str(ROOT / "service"), str(ROOT / "shards"), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, roots))} | extra


def run(*arguments, stdin=None, env=None, timeout=START_SECONDS):
    """One `shardbag` command, to its end."""
    command = [*COMMAND, *map(str, arguments)]
    options = {"input": stdin, "env": environment(**env or {}), "timeout": timeout}
    return subprocess.run(command, capture_output=True, text=True, **options)


def wait_until(condition, what, seconds=30):
    give_up_at = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < give_up_at, f"gave up waiting until {what}"
        time.sleep(0.02)
    return result


class Process:
    """A `serve`, `shard` or `router` process. As a context manager, it is killed at the end."""

    def __init__(self, *arguments, host="127.0.0.1", port=None, env=None, ssl=None, fork=True):
        self._is_forked = fork
        self.port, self.http_port = port or free_port(), free_port()
        self.address = f"{host}:{self.port}"
        self.http = f"http{'s' if ssl else ''}://{host}:{self.http_port}"
        ports = [f"--host={host}", f"--port={self.port}", f"--http-port={self.http_port}"]
        self._arguments = [*map(str, arguments), *ports]
        self._env, self._ssl = environment(**env or {}), ssl
        self._log = tempfile.NamedTemporaryFile("a+")  # noqa: SIM115
        self.start()

    def start(self):
        if self._is_forked:
            self.popen = Forked(self._arguments, self._env, self._log.name)
        else:
            log, command = self._log, [*COMMAND, *self._arguments]
            self.popen = subprocess.Popen(command, stdout=log, stderr=log, env=self._env)
        return self

    def wait_ready(self, path="/readyz"):
        def is_ready():
            assert self.popen.poll() is None, f"it exited:\n{self.log()}"
            try:
                return self.request(path)[0] == 200
            except OSError:
                return False

        wait_until(is_ready, f"{self._arguments} answers {path}", START_SECONDS)
        return self

    def request(self, path, body=None, headers=None, ssl=None):
        """The status and text of a GET, or of a POST of `body`, which is bytes or JSON data."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        https = urllib.request.HTTPSHandler(context=ssl or self._ssl) if self._ssl else _direct
        opener = urllib.request.build_opener(*{_direct, https})
        request = urllib.request.Request(self.http + path, data, headers or {})
        try:
            with opener.open(request, timeout=60) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            with error:
                return error.code, error.read().decode()

    def json(self, path, body=None):
        status, text = self.request(path, body)
        assert status == 200, text
        return json.loads(text)

    def metric(self, name, **labels):
        """The sum of the samples with this name and these labels."""
        families = text_string_to_metric_families(self.request("/metrics")[1])
        values = [
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        assert values, f"there is no {name} with {labels}"
        return sum(values)

    def log(self):
        self._log.seek(0)
        return self._log.read()

    def send_signal(self, number):
        self.popen.send_signal(number)

    def stop(self, number=signal.SIGTERM):
        """Returns the exit status."""
        self.send_signal(number)
        return self.popen.wait(60)

    def kill(self):
        self.stop(signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
        print(self.log())  # pytest shows it when the test has failed
        self._log.close()


def shard(model_dir, index, count, *arguments, **options):
    return Process(
        "shard", model_dir, f"--index={index}", f"--shards={count}", *arguments, **options
    )


def router(shards, *arguments, **options):
    """`shards` are processes or addresses."""
    flags = [f"--shard={getattr(each, 'address', each)}" for each in shards]
    return Process("router", *flags, *arguments, **options)


@contextmanager
def serve(model_dir, *arguments, **options):
    with Process("serve", model_dir, *arguments, fork=False, **options) as process:
        try:
            yield process.wait_ready()
        finally:
            process.stop()


class Cluster:
    """A router and its shards. `replicas[slot]` are the processes that hold that slot."""

    def __init__(self, model_dir, count, *arguments, replicas=1, router_arguments=()):
        self.replicas = [
            [shard(model_dir, slot, count, *arguments) for _ in range(replicas)]
            for slot in range(count)
        ]
        self.shards = [process for group in self.replicas for process in group]
        self.router = router(self.shards, *router_arguments)
        self.address = self.router.address

    def wait_whole(self):
        """Until the router has every replica."""

        def is_whole():
            states = [replica["state"] for replica in self.router.json("/v1/shards")["replicas"]]
            return states == ["serving"] * len(self.shards)

        for process in [*self.shards, self.router]:
            process.wait_ready()
        wait_until(is_whole, "the router has every replica")
        return self

    def __enter__(self):
        try:
            return self.wait_whole()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception):
        for process in [self.router, *self.shards]:
            process.__exit__()
