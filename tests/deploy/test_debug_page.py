"""The debug page, in headless Chromium, in front of a real cluster."""

import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from shardbag.model.schema import Table
from tests.support.cluster import Cluster, free_port, router
from tests.support.models import Reference, counting_rows

MARKUP = '<img src=x onerror="document.title=1">'
TOKEN = "open-sesame"
# Every column of row i holds i + 1.
MODEL = Reference(
    [
        Table("item", 10, 8, ("history",), "mean", sharding="row_wise"),
        Table(f"t{MARKUP}", 4, 2, (MARKUP,), "sum", sharding="data_parallel"),
        Table("hashed", 1000, 2, ("__proto__",), "sum", sharding="row_wise", ids="modulo"),
        Table("known", 4, 2, ("known",), "mean", sharding="row_wise", ids="skip"),
        Table("steps", 4, 2, ("steps",), "none", sharding="row_wise"),
        Table("tag", 4, 2, ("tags",), "sum", True, sharding="row_wise"),
    ],
    counting_rows,
)

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def model_dir(tmp_path_factory):
    return MODEL.write(tmp_path_factory.mktemp("models") / "<b>ctr")


@pytest.fixture(scope="module")
def cluster(model_dir):
    with Cluster(model_dir, 2) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "chromium is not on PATH; `make test-deploy` installs it"
    with sync_playwright() as playwright:
        flags = ["--no-proxy-server", "--disable-background-networking"]
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def visit(browser):
    """Opens a router's page, which must raise nothing, break no policy and call no one else."""
    page, faults, requested, origins = browser.new_page(), [], [], []
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("console", lambda line: "Failed to load" in line.text or faults.append(line.text))
    page.on("request", lambda request: requested.append(request.url))

    def open_page(process):
        origins.append(process.http + "/")
        page.goto(process.http)
        return page

    yield open_page
    page.close()
    assert faults == []
    assert [url for url in requested if not url.startswith(tuple(origins))] == []


@pytest.fixture
def page(visit, cluster):
    opened = visit(cluster.router)
    expect(opened.locator("#health")).to_have_text("ready")
    return opened


def explain(page, request=None):
    """The words of each row of the explanation, below its headings."""
    if request is not None:
        page.fill("#request", json.dumps(request))
    page.click("#run")
    expect(page.locator("#run")).to_be_enabled()
    return [row.split() for row in page.locator("#outputs tbody tr:has(td)").all_inner_texts()]


def test_it_shows_the_version_the_pieces_and_the_replicas(page, cluster):
    expect(page.locator("#summary")).to_contain_text("version 1 · 2 shard(s)")
    item, copied = (page.locator("#tables tr").nth(row).locator(".piece") for row in (0, 1))
    expect(item).to_have_text(["shard 0 · 0\u20134", "shard 1 · 5\u20139"])
    expect(copied).to_have_text([f"shard {slot} · a copy of all rows" for slot in (0, 1)])
    assert item.first.bounding_box()["width"] > 100  # So the policy lets the style apply.
    for slot, process in enumerate(cluster.shards):
        cells = page.locator("#replicas tr").nth(slot).locator("td").all_inner_texts()
        assert cells[:4] == [f"shard {slot}", process.address, "serving", "1"]


def test_its_own_example_runs(page):
    rows = explain(page)
    assert rows[-1] == ["=", "sum", "8.5", "8.5"]
    expect(page.locator("#answered")).to_have_text("answered by version 1")


def test_it_follows_each_id_to_the_result(page):
    assert explain(page, {"features": {"history": [[1, 8], []]}}) == [
        ["0", "1", "1", "shard", "0", *["2"] * 6, "+2"],
        ["8", "8", "shard", "1", *["9"] * 6, "+2"],
        ["=", "mean", *["5.5"] * 6, "+2"],
        ["1", "empty", "bag", *["0"] * 6, "+2"],
    ]
    page.locator(".result button").first.click()
    expect(page.locator(".result").first.locator(".vector span")).to_have_text(["5.5"] * 8)


def test_skipped_ids_and_sequences(page):
    skipped, _, mean, step = explain(page, {"features": {"known": [[99, 3]], "steps": [[2]]}})
    assert (skipped[1], skipped[-1]) == ("99", "skipped")
    assert mean == ["=", "mean", "4", "4"]
    assert step == ["0", "2", "2", "shard", "1", "3", "3"]


@pytest.mark.parametrize("number", [2**63 - 1, -(2**63), 2**53 + 1])
def test_64_bit_ids_keep_their_digits(page, number):
    row = explain(page, {"features": {"__proto__": [[number]]}})[0]
    assert row[1:3] == [str(number), str(number % 1000)]


def test_names_stay_text(page):
    expect(page.locator("h1")).to_have_text("<b>ctr")
    expect(page.locator("#tables")).to_contain_text(f"t{MARKUP}")
    explain(page, {"features": {MARKUP: [[1]]}})
    expect(page.locator("#outputs")).to_contain_text(MARKUP)
    assert page.locator("img, b").count() == 0
    # An error also removes the answer to the request before it.
    assert explain(page, {"features": {"<b>12345678901234567890": [[1]]}}) == []
    expect(page.locator("#error")).to_contain_text("'<b>12345678901234567890'")
    assert page.locator("img, b").count() == 0


def test_it_notices_a_lost_shard_and_a_lost_router(visit, model_dir):
    with Cluster(model_dir, 2) as doomed:
        page = visit(doomed.router)
        expect(page.locator("#health")).to_have_text("ready")
        doomed.shards[1].kill()
        expect(page.locator("#problem")).to_contain_text("shard 1")
        expect(page.locator("#replicas .badge")).to_have_text(["serving", "down"])
        doomed.router.kill()
        expect(page.locator("#problem")).to_contain_text("the router did not answer")


def test_it_asks_for_the_token(visit, tmp_path):
    (token := tmp_path / "token").write_text(TOKEN)
    address = f"127.0.0.1:{free_port()}"
    with router([address], f"--token-file={token}").wait_ready("/healthz") as guarded:
        page = visit(guarded)
        expect(page.locator("#problem")).to_contain_text("needs a bearer token")
        for given, shown in [("wrong", "token is wrong"), (TOKEN, address)]:
            page.fill("#token", given)
            page.press("#token", "Enter")
            expect(page.locator("#problem")).to_contain_text(shown)
        expect(page.locator("#sign-in")).to_be_hidden()
        assert TOKEN not in page.url
        explain(page, {"batch_size": 1})
        expect(page.locator("#outputs")).to_have_text("No outputs.")
