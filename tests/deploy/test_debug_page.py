"""The debug page, in headless Chromium, in front of a real cluster."""

import json
import shutil
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import shardbag
from shardbag.model.schema import Table
from tests.support.cluster import Cluster, free_port, router
from tests.support.documented import DOCUMENTED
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
ODD_NAME = f"a&b  #$& 'é' + 1%{MARKUP}"

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def model_dir(tmp_path_factory):
    return MODEL.write(tmp_path_factory.mktemp("models") / "<b>ctr")


@pytest.fixture(scope="module")
def cluster(model_dir):
    with Cluster(model_dir, 2) as running:
        yield running


@pytest.fixture(scope="module")
def root_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("root")
    MODEL.write(folder / ODD_NAME)
    for name in ("ctr", "ctr", "damaged"):
        DOCUMENTED.write(folder / name)
    (folder / "damaged" / "1" / "manifest.json").write_text("{")
    numbers, strings = ([7, 2**63 - 1], np.eye(2)), (["a", "<b>"], np.eye(2))
    tables = {"item": numbers, "sku": strings}
    shardbag.publish(folder / "strict", tables, pooling="sum")
    shardbag.publish(folder / "lenient", tables, pooling="sum", unknown="zeros")
    return folder


@pytest.fixture(scope="module")
def root(root_dir):
    """The router of a root with no default model."""
    with Cluster(f"--root={root_dir}", 2) as running:
        yield running.router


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

    def open_page(process, query=""):
        origins.append(process.http + "/")
        page.goto(process.http + query)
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


def pick(page, name):
    page.locator("#models").get_by_role("link", name=name, exact=True).click()
    expect(page.locator("h1")).to_have_text(name)


def test_it_shows_the_version_the_pieces_and_the_replicas(page, cluster):
    expect(page.locator("#summary")).to_contain_text("version 1 · 2 shard(s)")
    expect(page.locator("#models-card")).to_be_hidden()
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


def test_a_root_with_no_default_lists_its_models(visit, root):
    page = visit(root)
    expect(page.locator("#health")).to_have_text("ready")
    expect(page.locator("#models-hint")).to_contain_text("5 in all, 1 with a problem · choose one")
    rows = [row.locator("td").all_inner_texts() for row in page.locator("#models tr").all()]
    assert rows[:2] == [[ODD_NAME, "1", ""], ["ctr", "2", ""]]
    assert rows[2][:2] == ["damaged", "\u2013"] and "manifest.json" in rows[2][2]
    expect(page.locator("#replicas .badge")).to_have_text(["serving"] * 2)
    for hidden in ("#problem", "#tables-card", "#explain-card"):
        expect(page.locator(hidden)).to_be_hidden()


def test_every_panel_follows_the_picked_model_and_so_does_the_url(visit, root):
    page = visit(root)
    pick(page, "ctr")
    expect(page.locator("#tables td:first-child")).to_have_text(["user", "item", "tag"])
    expect(page.locator("#replicas td:nth-child(4)")).to_have_text(["2", "2"])
    explain(page)
    expect(page.locator("#answered")).to_have_text("answered by version 2 of ctr")

    pick(page, ODD_NAME)
    assert parse_qs(urlsplit(page.url).query) == {"model": [ODD_NAME]}
    expect(page.locator("#outputs")).to_be_empty()
    expect(page.locator("#replicas td:nth-child(4)")).to_have_text(["1", "1"])
    assert explain(page)[-1] == ["=", "sum", "8.5", "8.5"]
    page.reload()
    expect(page.locator("#models [aria-current]")).to_have_text(ODD_NAME)
    assert explain(page, {"features": {"__proto__": [[2**63 - 1]]}})[0][1] == str(2**63 - 1)
    assert page.locator("img, b").count() == 0

    explain(page, {"model": "ctr", "features": {"user": [[1]]}})
    expect(page.locator("#answered")).to_have_text("answered by version 2 of ctr")
    page.go_back()
    expect(page.locator("h1")).to_have_text("ctr")


def test_a_model_that_is_damaged_or_absent_says_so(visit, root):
    page = visit(root, "/?model=typo")
    expect(page.locator("#problem")).to_have_text('model "typo" is not served')
    pick(page, "damaged")
    expect(page.locator("#problem")).to_contain_text("manifest.json")
    expect(page.locator("#explain-card")).to_be_hidden()
    pick(page, "ctr")
    expect(page.locator("#health")).to_have_text("ready")


def test_it_opens_on_the_default_and_sees_models_come_and_go(visit, tmp_path):
    DOCUMENTED.write(tmp_path / "ctr")
    with Cluster(f"--root={tmp_path}", 1, "--default-model=ctr") as running:
        page = visit(running.router)
        expect(page.locator("h1")).to_have_text("ctr")
        expect(page.locator("#models .badge")).to_have_text("default")
        MODEL.write(tmp_path / "new")
        pick(page, "new")
        expect(page.locator("#tables")).to_contain_text("hashed")
        shutil.rmtree(tmp_path / "new")
        expect(page.locator("#health")).to_have_text("not served")
        expect(page.locator("#models a")).to_have_text(["ctr"])
        expect(page.locator("#tables-card")).to_be_hidden()


def test_keyed_tables_show_their_keys_and_their_examples_run(visit, root):
    page = visit(root, "/?model=strict")
    expect(page.locator("#tables td.number")).to_contain_text(["int64 keys", "string keys"])
    expect(page.locator("#keys-hint")).to_contain_text('"item": [[7, 42]], "sku": [["a", "b"]]')
    assert explain(page) == [["0", "empty", "bag", "0", "0"]] * 2
    number, _, string, _ = explain(page, {"features": {"item": [[2**63 - 1]], "sku": [["<b>"]]}})
    assert (number[1], number[-2:]) == (str(2**63 - 1), ["0", "1"])
    assert (string[1:3], string[-2:]) == (['"<b>"', "found"], ["0", "1"])

    pick(page, "lenient")
    keys = [row[:2] for row in explain(page) if "unknown" in row]
    assert keys == [["0", "0"], ["1", "unknown"], ['"b"', "unknown"]]
