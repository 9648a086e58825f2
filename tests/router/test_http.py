"""The router's HTTP endpoints."""

import gzip
import json
import socket

import httpx
import pytest

from shardbag.planner.planner import make_plan
from shardbag.planner.report import describe_plan
from tests.support.cluster import Cluster, free_port, router, wait_until
from tests.support.documented import DOCUMENTED, code_blocks

LIMIT = 2**20
USER_7 = b'{"features": {"user": [[7]]}}'


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    model = DOCUMENTED.write(tmp_path_factory.mktemp("models") / "ctr")
    with Cluster(model, 2, router_arguments=[f"--max-request-bytes={LIMIT}"]) as running:
        yield running


@pytest.fixture
def http(cluster):
    with httpx.Client(base_url=cluster.router.http, timeout=60, trust_env=False) as client:
        yield client
        assert client.post("/v1/lookup", content=USER_7).json()["values"] == [[8, 8]]
    queued = cluster.router.metric
    wait_until(lambda: queued("shardbag_queued_requests") == 0, "every place is given back")
    assert queued("shardbag_queued_bytes") == 0
    assert "Traceback" not in cluster.router.log()


@pytest.fixture(params=["/v1/lookup", "/v1/explain"])
def path(request):
    return request.param


@pytest.mark.parametrize(("path", "block"), [("/v1/lookup", 0), ("/v1/explain", 2)])
def test_the_manuals_examples(http, path, block):
    request, answer = code_blocks("http.md", "json")[block : block + 2]
    response = http.post(path, content=request)
    assert response.json() == json.loads(answer)
    assert response.headers["content-type"] == "application/json"


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"batch_size": 2}, {"keys": [], "dims": [], "values": [[], []]}),
        ({"features": {"user": []}}, {"keys": ["user"], "dims": [2], "values": []}),
        (
            {"features": {"user": [[1]], "history": [[2]]}, "tables": ["item"], "model": "ctr"},
            {"keys": ["history"], "dims": [2], "values": [[3, 3]]},
        ),
        (
            {"features": {"tags": [[0]]}, "weights": {"tags": [[0.1]]}, "dtype": "fp16"},
            {"keys": ["tags"], "dims": [1], "values": [[0.0999755859375]]},
        ),
        (
            {"features": {"user": [[1]]}, "weights": None, "version": 1, "allow_partial": True},
            {"keys": ["user"], "dims": [2], "values": [[2, 2]], "missing": []},
        ),
    ],
)
def test_options(http, fields, expected):
    assert http.post("/v1/lookup", json=fields).json() == expected | {"version": 1}


def test_an_answer_of_many_chunks_is_whole(http):
    bags = [[sample % 10] for sample in range(20_001)]
    values = http.post("/v1/lookup", json={"features": {"user": bags}}).json()["values"]
    assert values == [[row + 1, row + 1] for (row,) in bags]


def weighted(weight):
    return f'{{"features": {{"tags": [[3]]}}, "weights": {{"tags": [[{weight}]]}}}}'


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (weighted("NaN"), 400, "finite"),
        (weighted("-Infinity"), 400, "finite"),
        (weighted("1e39"), 400, "finite"),
        (weighted("3e38"), 400, "overflows"),
        (weighted('"1"'), 400, "not a number"),
        ('{"features": {"user": [[1]], "user": [[2]]}}', 400, "'user' is given twice"),
        ('{"features": {}, "features": {}}', 400, "'features' is given twice"),
        ('{"features": {"user": [[1.0]]}}', 400, "1.0 is not a 64-bit integer"),
        ('{"features": {"user": [[true]]}}', 400, "True is not"),
        ('{"features": {"user": [[18446744073709551617]]}}', 400, "18446744073709551617 is not"),
        ('{"features": {"user": [[4294967297]]}}', 400, "id 4294967297"),
        ('{"features": {"user": [7]}}', 400, "one list for each sample"),
        ('{"features": {"\\ud800": [[1]]}}', 400, "ud800"),
        ('{"feature": {}}', 400, "unknown field 'feature'"),
        ('{"batch_size": 65537}', 400, "--max-batch-size"),
        ('{"timeout": NaN}', 400, "timeout"),
        ("[]", 400, "JSON object"),
        ("", 400, "not valid JSON"),
        (b"\x80\xff", 400, "not valid JSON"),
        pytest.param("[" * 200_000, 400, "not valid JSON", id="deep"),
        ('{"features": {"user": [[1]]}, "model": "other"}', 404, "'other'"),
        ('{"features": {"user": [[1]]}, "version": 2}', 404, "version 2"),
        ('{"features": {"user": [[1]]}, "timeout": 1e-9}', 504, "no answer came"),
    ],
)
def test_errors_name_their_cause_in_json(http, path, body, status, cause):
    response = http.post(path, content=body, headers={"X-Request-Id": "mine"})
    assert response.status_code == status, response.text
    assert list(response.json()) == ["error"]
    assert cause in response.json()["error"]
    assert response.headers["x-request-id"] == "mine"


@pytest.mark.parametrize(
    ("method", "path", "status", "allowed"),
    [
        ("GET", "/v1/lookup", 405, "POST"),
        ("PUT", "/v1/explain", 405, "POST"),
        ("POST", "/v1/model", 405, "GET"),
        ("GET", "/v2/model", 404, None),
    ],
)
def test_wrong_methods_and_paths(http, method, path, status, allowed):
    if allowed == "GET" and http.head(path).status_code == 200:  # Newer FastAPIs serve it too.
        allowed = "GET, HEAD"
    response = http.request(method, path)
    assert (response.status_code, response.headers.get("allow")) == (status, allowed)
    assert response.json()["error"]


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_body_at_the_limit_is_served_and_one_past_it_refused(http, path, is_chunked):
    for size, status in [(LIMIT, 200), (LIMIT + 1, 413)]:
        body = USER_7.rjust(size)
        response = http.post(path, content=iter([body[:-9], body[-9:]]) if is_chunked else body)
        assert response.status_code == status
    assert "--max-request-bytes" in response.json()["error"]


def test_a_caller_that_sends_everything_before_it_reads_sees_the_refusal(http, cluster):
    status, text = cluster.router.request("/v1/lookup", bytes(30 * LIMIT))
    assert (status, f"has {30 * LIMIT} bytes" in text) == (413, True)


def start_post(cluster, headers):
    link = socket.create_connection(("127.0.0.1", cluster.router.http_port), timeout=30)
    link.sendall(f"POST /v1/lookup HTTP/1.1\r\nHost: test\r\n{headers}\r\n\r\n".encode())
    return link


def test_a_caller_that_asks_first_is_not_told_to_send_a_huge_body(http, cluster):
    with start_post(cluster, f"Content-Length: {2**50}\r\nExpect: 100-continue") as link:
        assert link.recv(100).startswith(b"HTTP/1.1 413")


def test_a_body_that_stops_half_way_gives_its_place_back(http, cluster):
    with start_post(cluster, "Content-Length: 100") as link:
        link.sendall(b" " * 50)
        wait_until(lambda: cluster.router.metric("shardbag_queued_bytes") == 50, "it has a place")


def test_an_id_that_cannot_go_in_a_header_is_replaced(http, path):
    def answered(given):
        response = http.post(path, content=USER_7, headers={"X-Request-Id": given})
        return response.headers["x-request-id"]

    assert answered("<b>") == "<b>"
    unfit = ["", "two words", "x" * 129]
    assert len(set(map(answered, unfit)) - set(unfit)) == 3


def test_model_plan_and_shards(http, cluster):
    model, plan = http.get("/v1/model").json(), make_plan(DOCUMENTED.schema, 2)
    assert (model["name"], model["version"], model["plan_id"]) == ("ctr", 1, plan.id)
    assert (model["keys"], model["dims"]) == (["user", "history", "tags"], [2, 2, 1])
    assert model["id_list_features"] == ["user", "history"]
    assert model["id_score_list_features"] == ["tags"]
    assert [table["num_embeddings"] for table in model["tables"]] == [10, 8, 4]
    assert http.get("/v1/plan").json() == describe_plan(DOCUMENTED.schema, plan)
    replicas = http.get("/v1/shards").json()["replicas"]
    assert [(each["address"], each["state"], each["status"]["slot"]) for each in replicas] == [
        (process.address, "serving", slot) for slot, process in enumerate(cluster.shards)
    ]


def test_a_router_without_shards_is_healthy_but_not_ready():
    with router([address := f"127.0.0.1:{free_port()}"]).wait_ready("/healthz") as alone:
        wait_until(lambda: address in alone.request("/readyz")[1], "it names the shard")
        for path in ("/readyz", "/v1/model", "/v1/plan"):
            assert alone.request(path)[0] == 503
        for path in ("/v1/lookup", "/v1/explain"):
            assert alone.request(path, USER_7)[0] == 503
        assert alone.json("/v1/shards")["replicas"][0]["state"] == "down"


def test_explain_never_shows_a_lost_shards_zeros_as_rows(tmp_path):
    request = {"features": {"history": [[3, 4]]}, "allow_partial": True}
    with Cluster(DOCUMENTED.write(tmp_path / "ctr"), 2) as broken:
        broken.shards[1].kill()
        assert broken.router.json("/v1/lookup", request)["missing"] == ["history"]
        assert broken.router.metric("shardbag_partial_answers_total", model="ctr") == 1
        status, text = broken.router.request("/v1/explain", request)
    assert (status, "shard 1" in text) == (503, True), text


def test_the_page_may_load_nothing_from_elsewhere(http):
    response = http.get("/")
    assert response.headers["content-type"] == "text/html; charset=utf-8"
    policy = response.headers["content-security-policy"]
    assert policy.startswith("default-src 'none'; ")
    assert "unsafe" not in policy
    assert "v1/explain" in response.text


@pytest.mark.parametrize("path", ["/v1/lookup", "/v1/explain"])
def test_a_compressed_body_is_refused_by_its_encoding(cluster, path):
    body = b'{"features": {"user": [[3]]}}'
    status, text = cluster.router.request(path, gzip.compress(body), {"Content-Encoding": "gzip"})
    assert (status, "Content-Encoding 'gzip' is not supported" in text) == (415, True)
    assert cluster.router.request(path, body, {"Content-Encoding": "Identity"})[0] == 200
