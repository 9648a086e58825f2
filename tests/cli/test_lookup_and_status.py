"""The commands that call a router."""

import json

import pytest

from shardbag.native import IMPLEMENTATION
from tests.support.cluster import Cluster, run, wait_until

REQUEST = '{"features": {"item": [[0, 9], []]}}'
ANSWER = {"keys": ["item"], "dims": [2], "version": 1, "values": [[11, 11], [0, 0]]}


@pytest.fixture(scope="module")
def cluster(items_dir):
    with Cluster(items_dir, 2, "--sharding=row_wise", "--device=cpu") as running:
        yield running


@pytest.fixture
def lookup(command, cluster, tmp_path):
    def send(text, *arguments, encoding="utf-8"):
        (path := tmp_path / "request.json").write_text(text, encoding)
        return command("lookup", cluster.address, path, *arguments)

    return send


def test_lookup_reads_standard_input_and_prints_only_json(cluster):
    done = run("lookup", cluster.address, "-", stdin=REQUEST)
    assert (done.returncode, json.loads(done.stdout), done.stderr) == (0, ANSWER, "")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_lookup_reads_files_as_windows_saves_them(lookup, encoding):
    assert json.loads(lookup(REQUEST + "\r\n", encoding=encoding)[1]) == ANSWER


def test_a_direct_lookup_goes_round_the_router(lookup, cluster):
    before = cluster.router.metric("shardbag_requests_total")
    assert json.loads(lookup(REQUEST, "--direct")[1]) == ANSWER
    assert cluster.router.metric("shardbag_requests_total") == before


@pytest.mark.parametrize(
    "fields",
    [
        {"batch_size": 2},
        {"features": {"item": [[3]]}, "model": "shop", "version": 1, "timeout": 20},
        {"features": {"item": [[3]]}, "tables": [], "allow_partial": True},
        {"features": {"item": [[3]]}, "dtype": "fp16", "weights": None},
        {"features": {"item": [[3], [4]]}, "inverse_indices": {"item": [1, 0, 1]}},
        {"features": {"item": [[10]]}},
        {"features": {"item": [[3]]}, "model": "other"},
        {"features": {"item": [[3]]}, "version": 2},
        {"features": {"item": [[3]]}, "timeout": "soon"},
    ],
)
def test_lookup_answers_as_http_does(lookup, cluster, fields):
    code, text = cluster.router.request("/v1/lookup", fields)
    expected = (0, text) if code == 200 else (1, f"error: {json.loads(text)['error']}\n")
    assert lookup(json.dumps(fields)) == expected


def test_lookup_names_its_request_in_the_logs(lookup, cluster):
    assert lookup('{"features": {"item": [[10]]}}', "--request-id=ticket-7")[0] == 1
    assert '["ticket-7"]' in cluster.router.log()


def test_status_lists_each_replica(command, cluster):
    status, output = command("status", cluster.address)
    title, _, *rows = output.splitlines()
    assert status == 0
    assert title.startswith("Model 'shop', version 1, on 2 shard(s)")
    assert title.endswith(f"row kernels: {IMPLEMENTATION} on the router, {IMPLEMENTATION} here")
    assert [row.split() for row in rows] == [
        [f"{slot}/2", process.address, "serving", "1", "80", "B", "cpu", "fbgemm"]
        for slot, process in enumerate(cluster.shards)
    ]
    as_json = json.loads(command("status", cluster.address, "--json")[1])
    assert as_json == cluster.router.json("/v1/shards")


def test_status_fails_while_a_shard_is_missing(command, items_dir):
    with Cluster(items_dir, 2, "--sharding=row_wise") as broken:
        broken.shards[1].kill()
        wait_until(lambda: broken.router.json("/v1/shards")["problem"], "it is missed")
        status, output = command("status", broken.address)
    assert status == 1
    assert "shard 1" in output.partition("error: ")[2]
