"""`shardbag.testing`, and that none of this needs TorchRec."""

import subprocess
import sys

import pytest

import shardbag.testing
from shardbag import Error
from tests.support.cluster import environment

WITHOUT_TORCHREC = """
import os, sys
sys.modules["torchrec"] = sys.modules["tensordict"] = None  # Importing them now fails.

import torch
import shardbag, shardbag.testing, shardbag.torch

model = torch.nn.Sequential(torch.nn.EmbeddingBag.from_pretrained(torch.arange(8.0).view(4, 2)))
with shardbag.testing.serve(model, shards=1, ids="modulo") as address:
    shardbag.torch.attach(model, address)
    print("pooled", model(torch.tensor([[0, 7]])).tolist())
try:
    model(torch.tensor([[0]]))
except (shardbag.Unavailable, shardbag.DeadlineExceeded):
    print("stopped", [name for name in os.listdir(os.environ["TMPDIR"]) if "shardbag" in name])
"""


@pytest.mark.heavy
def test_serves_a_plain_module_without_torchrec_and_cleans_up(tmp_path):
    command, env = [sys.executable, "-c", WITHOUT_TORCHREC], environment(TMPDIR=str(tmp_path))
    ended = subprocess.run(command, env=env, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert "pooled [[3.0, 4.0]]" in ended.stdout
    assert "stopped []" in ended.stdout


def test_a_cluster_that_cannot_start_says_why(tmp_path):
    with pytest.raises(Error, match="not a model directory"), shardbag.testing.serve(tmp_path):
        pass
