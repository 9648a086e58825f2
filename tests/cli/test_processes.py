"""`shardbag shard --processes`. tests/deploy/test_processes_in_a_pod.py runs it from the chart."""

import asyncio
import re

import pytest

from shardbag.cli.commands import shard as shard_command
from shardbag.cli.options.server import ServerOptions
from shardbag.cli.options.shard import ShardOptions
from shardbag.process import supervisor


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--index=2"], "would run shards 2 to 4, but 4 shards are numbered 0 to 3"),
        (["--port=65534"], "--port needs 3 ports from 65534 on"),
        (["--http-port=65533"], "--http-port needs 4 ports from 65533 on"),
        (["--advertise=example.test:65534"], "--advertise needs 3 ports from 65534 on"),
        (["--port=9003", "--http-port=9000"], "meet at 9003"),
    ],
)
def test_slots_and_ports_that_do_not_exist_are_refused(command, items_dir, flags, message):
    status, output = command("shard", items_dir, "--index=0", "--shards=4", "--processes=3", *flags)
    assert status == 1
    assert message in output


@pytest.fixture
def flags_of_children(monkeypatch):
    """What a parent with 16 cores would give each of the shards 4 to 7."""
    commands = {}

    async def record(self):
        commands.update(self._commands)

    monkeypatch.setattr(supervisor.Supervisor, "run", record)
    monkeypatch.setattr(shard_command, "usable_cores", lambda: 16)
    monkeypatch.setattr(shard_command, "run_server", lambda _, __, main: asyncio.run(main()))

    def flags(options, **given):
        shard_command.shard_command(ServerOptions(), options, 4, 8, processes=4, **given)
        each = [dict(word.split("=") for word in command[1:]) for command in commands.values()]
        return {flag: [own[flag] for own in each] for flag in each[0]}

    return flags


def test_children_share_a_gpu_and_its_cores_and_nothing_else(flags_of_children):
    assert flags_of_children(ShardOptions(root="/shop", memory=99), advertise="[::1]:7000") == {
        "--shards": ["8"] * 4,
        "--root": ["/shop"] * 4,
        "--memory": ["99"] * 4,
        "--gpu": ["1"] * 4,
        "--threads": ["4"] * 4,
        "--index": ["4", "5", "6", "7"],
        "--port": ["50051", "50052", "50053", "50054"],
        "--http-port": ["8081", "8082", "8083", "8084"],
        "--advertise": ["[::1]:7000", "[::1]:7001", "[::1]:7002", "[::1]:7003"],
    }


def test_a_stated_gpu_and_thread_count_are_those_of_each(flags_of_children):
    flags = flags_of_children(ShardOptions(root="/shop", threads=3), gpu=0, port=0)
    assert [flags[flag] for flag in ("--gpu", "--threads", "--port")] == [[n] * 4 for n in "030"]


def test_a_childs_error_is_the_parents(command, tmp_path):
    flags = "--index=0", "--shards=2", "--processes=2", "--port=0", "--http-port=0"
    status, output = command("shard", tmp_path / "absent", *flags)
    assert status == 1
    assert len(re.findall(r"error: shard [01]: .*absent", output)) == output.count("error:") == 1
