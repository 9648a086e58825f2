"""What `shardbag status` says when something is wrong, or many versions are held."""

import pytest

from shardbag.cli.render.status import describe_status
from tests.support.cluster import Cluster, free_port, router, wait_until
from tests.support.faults import wait_state
from tests.support.versions import QUICK, held_by


def test_it_names_pins_failed_loads_down_slots_and_their_tables(command, history):
    nobody = f"127.0.0.1:{free_port()}"
    with Cluster(history.path, 2, *QUICK) as up, router([*up.shards, nobody]) as front:
        front.wait_ready()

        def served():
            return front.json("/v1/shards")["version"]

        for _ in range(3):
            version = history.update()
            wait_until(lambda version=version: served() == version, "it is served")
        with history.damaged(history.update):
            wait_until(lambda: "checksum" in front.request("/v1/shards")[1], "the load fails")
            code, output = command("status", front.address)
        assert code == 0
        assert "1-4; 5 (failed)" in output
        assert output.splitlines()[-1].startswith("Degraded: ")
        assert " has a problem; " in output and f"{nobody} is down" in output

        history.directory.activate(2)
        wait_until(lambda: served() == 2 and len(held_by(front)) == 2, "the pin is served")
        pieces = front.json("/v1/model")["pieces"]
        (slot,) = [piece["shard"] for piece in pieces if piece["table"] == "whole"]
        up.shards[slot].kill()
        wait_state(front, up.shards[slot], "down")
        code, output = command("status", front.address)
        # Direct clients dial every replica that has a status.
        assert list(held_by(front)) == [up.shards[1 - slot].address]
    title, _, *rows = output.splitlines()
    assert code == 1
    assert "version 2 (pinned)," in title
    assert rows[slot].split() == [f"{slot}/2", up.shards[slot].address, "down"]
    assert rows[2].split() == ["?", nobody, "down"]
    assert "Tables with rows that no shard serves: 'cut', 'whole'" in rows


@pytest.mark.parametrize(
    ("numbers", "pinned", "expected"),
    [
        ([1, 3, 4], 0, "  1, 3-4  "),
        (range(1, 130, 2), 0, "  65 versions from 1 to 129  "),
        ([1], 9, "version 1 (9 is pinned, but not served yet)"),
    ],
)
def test_versions_with_gaps_and_a_pin_that_waits(cluster, numbers, pinned, expected):
    report = cluster.router.json("/v1/shards")
    shard = report["replicas"][1]["status"]
    shard["versions"] = [shard["versions"][0] | {"version": number} for number in numbers]
    if pinned:
        shard["activation"] = {"epoch": 1, "version": pinned, "is_pinned": True}
    assert expected in "\n".join(describe_status(report, []))
