"""Runs the commands and the Python of docs/torch/shipping.md."""

import json
import os
import re
import shlex
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
import torch

import shardbag.torch
from examples.ship.train import make_batch, make_model
from tests.support.cluster import ROOT, Cluster, environment, free_port, wait_until

PAGE = (ROOT / "docs/torch/shipping.md").read_text("utf-8")


def blocks(language):
    return list(map(textwrap.dedent, re.findall(rf"```{language}\n(.*?)```", PAGE, re.S)))


@pytest.mark.timeout(600)
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.heavy
def test_from_training_to_a_web_server_with_two_workers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.symlink(ROOT / "examples", "examples")
    train, serve, package, web_server, curl = (text.replace("\\\n", "") for text in blocks("sh"))
    env, web = (
        environment(HOME=str(tmp_path), XDG_RUNTIME_DIR=str(tmp_path)),
        f"127.0.0.1:{free_port()}",
    )

    printed = subprocess.check_output([sys.executable, *shlex.split(train)[1:]], env=env, text=True)
    assert "Exported 2 tables" in printed
    trained = make_model("cpu").eval()
    trained.load_state_dict(torch.load("ctr/checkpoint.pt")["state"])
    _, _, tables, _, shards = shlex.split(serve)
    with Cluster(tmp_path / tables, int(shards)) as cluster:

        def words(command):
            command = command.replace("127.0.0.1:50051", cluster.address)
            return shlex.split(command.replace("127.0.0.1:8000", web))

        subprocess.run([sys.executable, *words(package)[1:]], env=env, check=True)
        with open("log", "w") as log:
            server = subprocess.Popen(
                [sys.executable, "-m", *words(web_server)], env=env, stderr=log
            )
        try:
            wait_until(lambda: len(psutil.Process(server.pid).children()) == 2, "two workers run")
            check_server(f"http://{web}", words(curl)[-1], trained)
        finally:
            server.terminate()
            assert server.wait(60) == 0

        dense, features = make_batch(3)
        names = {"dense": dense, "features": features, "shardbag": shardbag, "torch": torch}
        names["model"] = shardbag.torch.attach(trained, cluster.address)
        exec(*blocks("python"), names)
        assert os.path.getsize("dense.onnx")


def check_server(url, documented_body, trained):
    batches = [make_batch(size) for size in range(1, 21)]
    bodies = [
        {
            "dense_features": dense.tolist(),
            "ids": {
                key: [bag.tolist() for bag in bags.to_dense()]
                for key, bags in features.to_dict().items()
            },
        }
        for dense, features in batches
    ]
    with httpx.Client(trust_env=False, timeout=60) as http, ThreadPoolExecutor(4) as threads:
        clicks, does_not = http.post(url, content=documented_body).json()["scores"]
        assert clicks > 0.9 and does_not < 0.1
        replies = threads.map(lambda body: http.post(url, json=body).json()["scores"], bodies)
        for batch, scores in zip(batches, replies, strict=True):
            torch.testing.assert_close(torch.tensor(scores), trained(*batch).sigmoid().flatten())
        for change, cause in [
            ({"dense_features": [[0.5, 0.5]]}, "needs shape"),
            ({"ids": {"user": [[100], [0]], "history": [[], []]}}, "100"),
        ]:
            refusal = http.post(url, json=json.loads(documented_body) | change)
            assert refusal.status_code == 400 and cause in refusal.json()["error"]
