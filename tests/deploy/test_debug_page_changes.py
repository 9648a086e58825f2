"""The debug page, while shards fail and the model changes."""

import re

from playwright.sync_api import expect

from shardbag.model.schema import Table
from tests.deploy.support.debug_page import explain, refreshes
from tests.support.cluster import Cluster, free_port, router, run, shard, wait_until
from tests.support.faults import frozen
from tests.support.models import Reference, counting_rows
from tests.support.versions import QUICK, held_by

pytest_plugins = ["tests.deploy.support.browser"]


def rows_of(page, table):
    return [row.locator("td").all_inner_texts() for row in page.locator(f"{table} tr").all()]


def test_shards_that_stop_stall_or_were_never_reached(visit, history):
    nobody = f"127.0.0.1:{free_port()}"
    with Cluster(history.path, 2) as up, shard(history.path, 0, 2) as spare:
        page = visit(up.router)
        health, problem = page.locator("#health"), page.locator("#problem")
        expect(health).to_have_text("ready")
        expect(problem).to_be_hidden()
        pieces = up.router.json("/v1/model")["pieces"]
        (slot,) = [piece["shard"] for piece in pieces if piece["table"] == "whole"]
        holder, other = up.shards[slot], up.shards[1 - slot]

        def is_marked():
            expect(health).to_have_text("incomplete")
            names = page.locator("#tables td:first-child")
            expect(names).to_have_text(["cut partly down", "whole down", "copied"])
            expect(page.locator(".piece.lost")).to_contain_text([f"shard {slot} is down"] * 3)
            expect(page.locator("#tables-hint")).to_contain_text("2 of 3 tables")

        with frozen(holder):
            is_marked()
            expect(problem).to_contain_text(f"{holder.address} (shard {slot}) is stalled")
        expect(health).to_have_text("ready")
        expect(page.locator(".piece.lost, #tables .badge")).to_have_count(0)

        with router([*up.shards, spare.wait_ready(), nobody]).wait_ready() as second:
            visit(second)
            states = page.locator("#replicas .badge")
            expect(states).to_have_text([*["serving"] * 3, "down"])
            assert rows_of(page, "#replicas")[-1][:2] == ["unknown", nobody]
            spare.kill()
            expect(problem).to_contain_text(f"{spare.address} (shard 0) is down")
            expect(health).to_have_text("degraded")
            expect(page.locator(".piece.lost, #tables .badge")).to_have_count(0)

        visit(up.router)
        holder.kill()
        is_marked()
        assert rows_of(page, "#replicas")[slot][:3] == [f"shard {slot}", holder.address, "down"]

        up.router.kill()
        expect(health).to_have_text("unknown")
        expect(problem).to_contain_text(re.compile("did not answer.*What follows is from"))
        # The new router has never had the model, or reached that shard.
        up.router.start()
        expect(problem).to_contain_text("no complete model yet")
        expect(page.locator("#tables-card")).to_be_hidden()
        expect(page.locator("#summary")).to_be_empty()
        expect(page.locator("#replicas td:nth-child(2)")).to_have_text(
            [other.address, holder.address]
        )


def test_a_slot_that_no_address_is_known_to_hold_has_a_row(visit, history):
    """As when a pod's address has left DNS."""
    with Cluster(history.path, 2) as up:
        up.shards[1].kill()
        wait_until(lambda: up.router.json("/v1/shards")["problem"], "it is missed")
        report = up.router.json("/v1/shards")
        report["replicas"] = report["replicas"][:1]
        page = visit(up.router)
        page.route("**/v1/shards", lambda route: route.fulfill(json=report))
        expect(page.locator("#replicas .badge")).to_have_text(["serving", "missing"])
        assert rows_of(page, "#replicas")[1][0] == "shard 1"


def test_versions_pins_lines_and_a_failed_load(visit, history):
    with Cluster(history.path, 1, *QUICK, "--keep-previous-seconds=300") as up:
        page = visit(up.router)
        held, summary = page.locator("#replicas td:nth-child(4)"), page.locator("#summary")

        def publish(write):
            version = write()
            wait_until(lambda: version in held_by(up.router)[up.shards[0].address], "it is held")

        expect(held).to_have_text("1")
        page.evaluate("getSelection().selectAllChildren(document.querySelector('.piece'))")
        for _ in range(20):
            publish(history.update)
        expect(held).to_have_text("1\u201321")
        expect(summary).to_contain_text("version 21 ·")
        assert "shard 0" in page.evaluate("getSelection().toString()")
        expect(page.locator("#lines")).to_be_hidden()

        with history.damaged(history.update):
            expect(page.locator("#health")).to_have_text("degraded")
            expect(page.locator("#problem")).to_contain_text(re.compile("version 22: .*checksum"))
            expect(held).to_have_text("1\u201321; 22 (failed)")
        expect(page.locator("#health")).to_have_text("ready")

        assert run("keep", history.path, 1).returncode == 0
        publish(history.swap)
        expect(page.locator("#lines")).to_have_text("Lines of versions: 1\u201322 (kept); 23")
        assert run("activate", history.path, 7).returncode == 0
        expect(summary).to_contain_text("version 7 (pinned) ·")


def test_old_answers_and_requests_are_marked_and_examples_follow_the_model(visit, tmp_path):
    def publish(feature):
        Reference([Table("t", 4, 2, (feature,), "sum")], counting_rows).write(tmp_path / "model")

    publish("first")
    with Cluster(tmp_path / "model", 1, *QUICK) as up:
        page = visit(up.router)
        request, old_answer = page.locator("#request"), page.locator("#old-answer")
        expect(request).to_have_value(re.compile("first"))
        assert explain(page)
        refreshes(page)
        expect(old_answer).to_be_hidden()

        publish("second")
        expect(old_answer).to_contain_text("the router now serves version 2")
        expect(request).to_have_value(re.compile("second"))
        assert explain(page, {"features": {"second": [[2]]}})
        expect(old_answer).to_be_hidden()
        request.fill(typed := '{"features": {"second": [[3]]}}')
        expect(old_answer).to_have_text("This answer is old: the request has changed.")

        publish("third")
        expect(page.locator("#old-request")).to_be_visible()
        expect(request).to_have_value(typed)
        page.click("#use-example")
        expect(request).to_have_value(re.compile("third"))
        expect(page.locator("#old-request")).to_be_hidden()
