"""Runs docs/torchrec.md, in order, as one program. It has its own assertions."""

import re
import shlex
from contextlib import ExitStack
from functools import partial

import pytest
import torch

import shardbag.torch
from tests.compatibility.user import run
from tests.support.callers import Callers
from tests.support.cluster import ROOT, Cluster, wait_until

BLOCKS = re.findall(r"```(python|sh)\n(.*?)```", (ROOT / "docs/torchrec.md").read_text(), re.S)


def test_the_guide_runs_and_no_caller_of_its_rollout_gets_other_tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    names, address, callers, passes = {}, "no server yet", {}, {"served": 0, "new_served": 0}

    def compare(served, trained):
        inputs = names["dense"], names["features"]
        torch.testing.assert_close(names[served](*inputs), names[trained](*inputs))
        passes[served] += 1

    def keep_calling(served, trained):
        callers[served] = cleanup.enter_context(Callers([], [partial(compare, served, trained)]))

    def reach(version):
        """Until it is the newest, and every caller has run on since."""
        wait_until(lambda: cluster.router.json("/v1/model")["version"] == version, "it is served")
        goals = {name: passes[name] + 5 for name in callers}
        wait_until(
            lambda: all(passes[name] >= goals[name] or callers[name].errors for name in goals),
            "every caller has run",
        )

    with ExitStack() as cleanup:
        for language, code in BLOCKS:
            if language == "python":
                exec(code.replace("127.0.0.1:50051", address), names)
            elif serve := re.match(r"shardbag serve (\S+) --shards (\d+)", code):
                brief = "--keep-previous-seconds=0"
                cluster = cleanup.enter_context(Cluster(tmp_path / serve[1], int(serve[2]), brief))
                address = cluster.address
            elif code.startswith("shardbag "):
                for line in code.splitlines():
                    run(*shlex.split(line)[1:])
            if "publisher.publish()" in code:
                reach(2)
                names["served"].load_state_dict(names["model"].state_dict())
                keep_calling("served", "model")
            elif "new_served =" in code:
                keep_calling("new_served", "retrained")
                reach(3)
                with pytest.raises(shardbag.InvalidModel, match="version 1 is not"):
                    shardbag.torch.Publisher(names["model"], "models/ctr", base=1)
        reach(4)
        assert [each.errors for each in callers.values()] == [[], []]
        with shardbag.torch.Publisher(names["model"], "models/ctr", base=1) as publisher:
            names["model"](names["dense"], names["features"])
            assert publisher.publish() == 5
        reach(5)
    assert [each.errors for each in callers.values()] == [[], []]
