"""examples/node, installed as its manual says, against a real cluster."""

import json
import shutil
import signal
import subprocess

import numpy as np
import pytest

from shardbag import Client
from shardbag.model.schema import Table
from tests.support.cluster import ROOT, environment, router, shard
from tests.support.documented import code_blocks
from tests.support.models import Reference

TOKEN = "a-token-for-the-tests"
MODEL = Reference(
    [
        Table("user", 1009, 3, ("user",), "sum", ids="modulo_unsigned"),
        Table("item", 8, 5, ("history",), "mean", sharding="row_wise"),
        Table("signed", 1009, 2, ("signed",), "sum", ids="modulo"),
        Table("wide", 4, 2048, ("wide",), "sum"),
        Table("clicks", 4, 2, ("clicks",), "none"),
    ]
)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    (folder / "token").write_text(TOKEN)
    flag = f"--token-file={folder / 'token'}"
    model = MODEL.write(folder / "ctr")
    with (
        shard(model, 0, 2, flag) as first,
        shard(model, 1, 2, flag) as second,
        router([first, second], flag) as running,
    ):
        yield running.wait_ready()


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    checkout = tmp_path_factory.mktemp("checkout")
    for name in ("protos", "examples/node"):
        shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("node_modules"))
    command = ["npm", "install", "--silent", "--no-audit", "--no-fund"]
    subprocess.run(command, cwd=checkout / "examples/node", check=True)
    return checkout / "examples/node"


@pytest.fixture
def node(example):
    def run(*arguments, token=TOKEN):
        options = {"cwd": example, "env": environment(SHARDBAG_TOKEN=token), "timeout": 60}
        return subprocess.run(["node", *arguments], capture_output=True, text=True, **options)

    return run


@pytest.fixture
def check(node, cluster):
    """Node's answer must have the bits of the Python client's."""

    def compare(features):
        done = node("lookup.js", "--timeout-ms=30000", cluster.address, json.dumps(features))
        assert done.returncode == 0, done.stderr
        answer = json.loads(done.stdout)
        exact = {key: [list(map(int, bag)) for bag in bags] for key, bags in features.items()}
        with Client(cluster.address, 30, token=TOKEN, local_bytes=0) as client:
            expected = client.lookup(exact)
        assert (answer["version"], list(answer["outputs"])) == ("1", expected.keys)
        for key, rows in answer["outputs"].items():
            np.testing.assert_array_equal(np.float32(rows), expected[key])
        return answer["outputs"]

    return compare


def test_a_lookup_matches_the_python_clients(check):
    # A small reply's values reach Node at an odd offset, so this covers unaligned buffers too.
    check({"history": [[1, 5, 7], [], [6]], "signed": [[], [2], [3, 3]], "user": [[7], [9], [1]]})


def test_ids_keep_all_64_bits(check):
    ids = [2**53 + 1, 2**63 - 1, 2**63, 2**64 - 1, -1, -(2**63)]
    bags = [[str(each)] for each in ids]
    outputs = check({"user": bags, "signed": bags})
    rows = MODEL.rows["user"][[each % 2**64 % 1009 for each in ids]]
    np.testing.assert_array_equal(np.float32(outputs["user"]), rows)


def test_a_reply_may_pass_4_mib(check):
    check({"wide": [[sample % 4] for sample in range(520)]})


def test_an_empty_batch_gets_an_empty_answer(node, cluster):
    done = node("lookup.js", cluster.address, '{"user": []}')
    assert done.stdout == '{"version":"1","outputs":{"user":[]}}\n', done.stderr


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"user": [[2**53 + 1]]}, "give a large id as a BigInt or a string"),
        ({"user": [[""]]}, "is not an exact integer"),
        ({"user": [[str(2**64)]]}, "id 18446744073709551616 does not fit in 64 bits"),
        ({"user": [[1], [2]], "history": [[1]]}, "'history' must have one array of ids for each"),
        ({"history": [[8]]}, "INVALID_ARGUMENT: feature 'history': id 8"),
        ({"clicks": [[1]]}, "'clicks' is a sequence"),
    ],
)
def test_bad_input_gets_one_line(node, cluster, features, message):
    done = node("lookup.js", cluster.address, json.dumps(features))
    assert (done.returncode, done.stdout) == (1, "")
    [line] = done.stderr.splitlines()
    assert message in line


def test_the_token_is_needed(node, cluster):
    assert "UNAUTHENTICATED" in node("lookup.js", cluster.address, "{}", token="").stderr


def test_the_deadline_ends_a_call_to_a_frozen_router(node, cluster):
    cluster.send_signal(signal.SIGSTOP)
    try:
        done = node("lookup.js", "--timeout-ms=200", cluster.address, '{"user": [[1]]}')
    finally:
        cluster.send_signal(signal.SIGCONT)
    assert "DEADLINE_EXCEEDED" in done.stderr


def test_the_manuals_code_runs(node, cluster):
    (code,) = code_blocks("clients/other-languages.md", "js")
    done = node("--input-type=module", "-e", code.replace("127.0.0.1:50051", cluster.address))
    assert done.returncode == 0, done.stderr
    printed = np.float32(done.stdout.split(","))
    np.testing.assert_array_equal(printed, MODEL.rows["user"][(2**64 - 1) % 1009])
