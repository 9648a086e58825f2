"""Runs the Python in docs/torchrec.md, in order, as one program. It has its own assertions."""

import re
from contextlib import ExitStack

import torch

from tests.support.cluster import ROOT, Cluster, wait_until

BLOCKS = re.findall(r"```(python|sh)\n(.*?)```", (ROOT / "docs/torchrec.md").read_text(), re.S)


def test_the_guide_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    names, address = {}, "no server yet"
    with ExitStack() as cleanup:
        for language, code in BLOCKS:
            if language == "python":
                exec(code.replace("127.0.0.1:50051", address), names)
            elif serve := re.match(r"shardbag serve (\S+) --shards (\d+)", code):
                cluster = cleanup.enter_context(Cluster(tmp_path / serve[1], int(serve[2])))
                address = cluster.address

        # The guide leaves `served` following the newest version, which its publisher wrote.
        wait_until(lambda: cluster.router.json("/v1/model")["version"] in (2, "2"), "it is served")
        inputs = names["dense"], names["features"]
        names["served"].load_state_dict(names["model"].state_dict())
        torch.testing.assert_close(names["served"](*inputs), names["model"](*inputs))
