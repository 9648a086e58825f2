"""However `serve` and `demo` end, they leave no process and no temporary directory."""

from signal import SIGINT, SIGKILL, SIGTERM

import pytest

from tests.support.cluster import START_SECONDS, wait_until


def wait_for(job, stage):
    def is_reached():
        assert job.popen.poll() is None
        if stage == "serving":
            return "Serving version 1" in job.output()
        if stage == "starting shards":
            return any(" shard " in line for line in job.helpers().values())
        return job.helpers()

    wait_until(is_reached, f"it is {stage}", START_SECONDS)
    assert list(job.scratch.glob("shardbag-*"))


def check_nothing_is_left(job, number):
    if number == SIGKILL or "demo" in job.popen.args:
        wait_until(lambda: not job.helpers(), "its processes have noticed", START_SECONDS)
    assert not job.helpers()
    assert not list(job.scratch.glob("shardbag-*"))
    assert "Traceback" not in job.output()
    assert "Exception" not in job.output()


@pytest.mark.parametrize("stage", ["starting shards", "serving"])
@pytest.mark.parametrize("number", [SIGINT, SIGTERM, SIGKILL], ids=lambda number: number.name)
def test_serve_leaves_nothing(start_job, checkpoint, stage, number):
    shards = 2 if number == SIGTERM else 1  # Each takes seconds to import torch.
    options = ["--pooling=sum", f"--shards={shards}", "--port=0", "--http-port=0"]
    job = start_job("serve", checkpoint, *options)
    wait_for(job, stage)
    status = job.interrupt(number)
    if stage == "serving":
        assert status == (-SIGKILL if number == SIGKILL else 0)
    if status == -SIGTERM:  # It came before the router's handler.
        number = SIGKILL
    check_nothing_is_left(job, number)


@pytest.mark.parametrize(
    ("number", "stage"),
    [
        (SIGINT, "starting shards"),
        (SIGTERM, "starting shards"),
        (SIGKILL, "writing its model"),
        (SIGKILL, "serving"),
    ],
)
def test_demo_leaves_nothing(start_job, stage, number):
    job = start_job("demo")
    wait_for(job, stage)
    assert job.interrupt(number) in (-number, 128 + number)
    check_nothing_is_left(job, number)
