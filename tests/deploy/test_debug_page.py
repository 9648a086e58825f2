"""The debug page, in headless Chromium, in front of a real cluster."""

import re
import shutil
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pytest
from playwright.sync_api import expect

import shardbag
from shardbag.model.id_map import IdMap
from shardbag.model.schema import Table
from shardbag.store.write import write_model
from tests.deploy.support.debug_page import explain, refreshes
from tests.support.cluster import Cluster, free_port, router
from tests.support.documented import DOCUMENTED
from tests.support.models import Reference, counting_rows

pytest_plugins = ["tests.deploy.support.browser"]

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
POLICIES = ["exact", "skip", "modulo", "modulo_unsigned", "zch"]
ZCH_IDS = np.append(np.arange(999), 2**63 - 1)
REVERSED = "it\u202eme\n"
LONG_NAME = "sparse_arch.embedding_bag_collection.embedding_bags." + "W" * 50
ODD_NAME = f"a&b  #$& 'é' + 1%{MARKUP}"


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
    numbers, strings = ([2**64 - 1, 2**63 - 1], np.eye(2)), (["a", "<b>"], np.eye(2))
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
def wide(tmp_path_factory):
    """A router with 26 tables of every policy on four shards, and an address that is down."""
    tables = [Table(name, 1000, 8, (name,), "sum", ids=name) for name in POLICIES]
    tables += [Table(LONG_NAME, 10, 2, (LONG_NAME, f"{LONG_NAME}2"), "sum")]
    tables += [Table(REVERSED, 10, 2, (REVERSED,), "sum", True)]
    tables += [Table(f"t{n}", 10**6, 1, (f"f{n}",), "sum", sharding="row_wise") for n in range(19)]
    model, path = Reference(tables, counting_rows), tmp_path_factory.mktemp("wide") / LONG_NAME
    write_model(path, model.schema, model.source, {"zch": IdMap(ZCH_IDS, np.arange(1000))})
    nobody = [f"--shard=127.0.0.1:{free_port()}"]
    with Cluster(path, 4) as up, router(up.shards, *nobody).wait_ready() as front:
        yield front


@pytest.fixture
def page(visit, cluster):
    opened = visit(cluster.router)
    expect(opened.locator("#health")).to_have_text("ready")
    return opened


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


def test_ids_are_shown_as_typed_under_every_policy(visit, wide):
    page, top = visit(wide), 2**64 - 1
    expect(page.locator("#tables td:nth-child(4)")).to_contain_text(POLICIES)
    features = {"modulo_unsigned": [[top, -1]], "modulo": [[top, -1]], "skip": [[top]]}
    explain(page, {"features": features | {"zch": [[top]]}})
    rows = [row.locator("td").all_inner_texts()[1:3] for row in page.locator("tr.id").all()]
    assert [[" ".join(text.split()) for text in row] for row in rows] == [
        [str(top), "\u2013"],
        [f"{top} read as -1", "999"],
        ["-1", "999"],
        [str(top), "615"],
        [f"-1 read as {top}", "615"],
        [str(top), "mapped"],
    ]
    steps = wide.json("/v1/explain", {"features": {"modulo_unsigned": [[top, 5]]}})
    first, second = steps["outputs"][0]["samples"][0]["ids"]
    assert (first["id"], first["unsigned_id"], "unsigned_id" in second) == (-1, top, False)
    spread = {"features": {"zch": [[-1], [top]]}, "inverse_indices": {"zch": [1, 0, 1]}}
    assert [row[1] for row in explain(page, spread)[::2]] == [str(top), "-1", str(top)]
    explain(page, {"features": {"exact": [[top]]}})
    expect(page.locator("#error")).to_contain_text(f"-1 has the same 64 bits as {top}")


@pytest.mark.parametrize("width", [320, 768, 1001, 1101, 1440])
def test_nothing_is_cut_or_overflows(visit, wide, width):
    page = visit(wide)
    page.set_viewport_size({"width": width, "height": 800})
    expect(page.locator("#tables tr")).to_have_count(26)
    expect(page.locator("#health")).to_have_text("degraded")
    assert explain(page, {"features": {LONG_NAME: [[1]], "modulo_unsigned": [[-(2**63)]]}})
    too_wide = """nodes => nodes
        .filter((node) => node.clientWidth && node.scrollWidth > node.clientWidth)
        .map((node) => `${node.className}: ${node.textContent.slice(0, 60)}`)"""
    assert page.locator("html, .card, .card div, td, .piece").evaluate_all(too_wide) == []


def test_control_characters_are_spelled_out_and_the_example_still_runs(visit, wide):
    page, spelled = visit(wide), r"it\u202eme\u000a"
    expect(page.locator("#tables")).to_contain_text(spelled)
    assert explain(page)[-1] == ["=", "sum", "20.5", "20.5"]
    expect(page.locator("#outputs")).to_contain_text(spelled)
    assert "\u202e" not in page.inner_text("body") + page.input_value("#request")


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


def test_a_refresh_keeps_the_selection_and_the_focus(visit, root):
    page = visit(root, "/?model=ctr")
    link = page.locator("#models a").nth(2)
    link.focus()
    expect(page.locator("#tables tr")).to_have_count(3)
    page.evaluate("getSelection().selectAllChildren(document.querySelector('#replicas td + td'))")
    selected = page.evaluate("getSelection().toString()")
    refreshes(page)
    assert page.evaluate("getSelection().toString()") == selected
    assert selected.startswith("127.0.0.1:")
    expect(link).to_be_focused()


def test_the_keyboard_alone_will_do(visit, root):
    page = visit(root)
    expect(page.locator("#models a")).to_have_count(5)
    for key in ["Tab", "Enter"]:
        page.keyboard.press(key)
    expect(page.locator("h1")).to_have_text(ODD_NAME)
    expect(page.locator("#models [aria-current]")).to_be_focused()
    for key in [*["Tab"] * 5, "Control+Enter"]:
        page.keyboard.press(key)
    expect(page.locator("#answered")).to_contain_text("version 1")
    for key in ["Tab", "Enter"]:
        page.keyboard.press(key)
    expect(page.locator("#run")).to_be_enabled()
    expect(page.locator("#run")).to_be_focused()
    page.keyboard.press("Tab")
    first = page.locator(".vector").first
    for count in (8, 6):
        page.keyboard.press("Enter")
        expect(first.locator("span")).to_have_count(count)
        expect(first.locator("button")).to_be_focused()


def test_a_proxy_that_has_lost_the_router_is_no_router(page):
    page.route("**/v1/shards", lambda route: route.fulfill(status=502, body="<h1>Bad</h1>"))
    expect(page.locator("#health")).to_have_text("unknown")
    expect(page.locator("#problem")).to_contain_text("the router did not answer: HTTP 502")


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
    expect(page.locator("#health")).to_have_text("degraded")
    expect(page.locator("#problem")).to_contain_text('model "damaged" has a problem')
    expect(page.locator("#models-hint")).to_contain_text("5 in all, 1 with a problem · choose one")
    rows = [row.locator("td").all_inner_texts() for row in page.locator("#models tr").all()]
    assert rows[:2] == [[ODD_NAME, "1", ""], ["ctr", "2", ""]]
    assert rows[2][:2] == ["damaged", "\u2013"] and "manifest.json" in rows[2][2]
    expect(page.locator("#replicas .badge")).to_have_text(["serving"] * 2)
    for hidden in ("#tables-card", "#explain-card"):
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
    expect(page.locator("#health")).to_have_text("degraded")
    expect(page.locator("#problem li")).to_have_text([re.compile('^model "damaged" has a problem')])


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

    assert explain(page, {"features": {"item": [[2**64 - 1]]}})[0][1:3] == [str(2**64 - 1), "found"]

    pick(page, "lenient")
    keys = [row[:2] for row in explain(page) if "unknown" in row]
    assert keys == [["0", "0"], ["1", "unknown"], ['"b"', "unknown"]]
