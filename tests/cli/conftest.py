import os
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest
from safetensors.numpy import save_file

from shardbag.model.schema import Table
from tests.support.cluster import COMMAND, environment
from tests.support.forked import Forked
from tests.support.models import Reference, counting_rows

# Every column of row i holds i + 1.
ITEMS = Reference([Table("item", 10, 2, ("item",), "sum")], counting_rows)


@pytest.fixture(scope="session")
def items_dir(tmp_path_factory):
    return ITEMS.write(tmp_path_factory.mktemp("models") / "shop")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoints") / "shop.safetensors"
    save_file({"ebc.embedding_bags.item.weight": ITEMS.source["item"]}, path)
    return path


@pytest.fixture
def command(tmp_path):
    """Runs `shardbag` without the cost of its imports. Gives its status and all that it printed."""

    def run(*arguments, **variables):
        (output := tmp_path / "output").write_text("")
        process = Forked(list(map(str, arguments)), environment(COLUMNS="300", **variables), output)
        try:
            return process.wait(60), output.read_text()
        finally:
            process.send_signal(signal.SIGKILL)

    return run


class Job:
    """A command as a shell starts it, with a temporary directory that nothing else uses."""

    def __init__(self, folder, arguments):
        self.scratch, self._output = folder / "tmp", folder / "output"
        self.scratch.mkdir()
        with self._output.open("w") as output:
            self.popen = subprocess.Popen(
                [*COMMAND, *map(str, arguments)],
                stdout=output,
                stderr=output,
                env=environment(TMPDIR=str(self.scratch)),
                process_group=0,
            )

    def output(self):
        return self._output.read_text()

    def helpers(self):
        """The command lines, by process, of all that was started on the temporary model."""
        lines = {p: " ".join(p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"])}
        return {process: line for process, line in lines.items() if str(self.scratch) in line}

    def interrupt(self, number):
        """A terminal sends Ctrl-C to the whole group; `kill` names one process."""
        (os.killpg if number == signal.SIGINT else os.kill)(self.popen.pid, number)
        return self.popen.wait(60)


@pytest.fixture
def start_job(tmp_path):
    # If the tests run in the background, children would inherit an ignored Ctrl-C.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    jobs = []

    def start(*arguments):
        jobs.append(Job(tmp_path, arguments))
        return jobs[-1]

    yield start
    signal.signal(signal.SIGINT, previous)
    for job in jobs:
        job.popen.kill()
        job.popen.wait()
        for process in job.helpers():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        print(job.output())
