"""`serve`, `shard` and `router`, as a user starts them."""

import json
import socket
from contextlib import ExitStack, suppress

import psutil
import pytest

from shardbag import Client, Unavailable
from shardbag.model.schema import Table
from tests.cli.conftest import ITEMS
from tests.support.cluster import START_SECONDS, Process, free_port, router, shard, wait_until
from tests.support.models import Reference


def ends_of_the_table(address):
    with Client(address, timeout=30) as client:
        return client.lookup({"item": [[0, 9], [4]]}).values.tolist()


def test_a_checkpoint_is_served_with_the_options_of_import(checkpoint):
    with Process("serve", checkpoint, "--pooling=MEAN", "--dtype=fp16") as server:
        model = server.wait_ready().json("/v1/model")
        assert (model["name"], model["tables"][0]["dtype"]) == ("shop", "fp16")
        assert ends_of_the_table(server.address) == [[5.5, 5.5], [5, 5]]
        assert server.stop() == 0


def test_a_saved_plan_is_served_and_a_shard_that_dies_is_replaced(command, items_dir, tmp_path):
    plan = json.loads(command("plan", items_dir, "--shards=2", "--sharding=row_wise", "--json")[1])
    plan["shards"][0]["pieces"][0]["stop"] = plan["shards"][1]["pieces"][0]["start"] = 3
    (path := tmp_path / "plan.json").write_text(json.dumps(plan))
    with Process("serve", items_dir, env={"SHARDBAG_PLAN": str(path)}) as server:
        pieces = server.wait_ready().json("/v1/model")["pieces"]
        assert [(piece["start"], piece["stop"]) for piece in pieces] == [(0, 3), (3, 10)]

        children = psutil.Process(server.popen.pid).children()
        next(child for child in children if "--index=1" in child.cmdline()).kill()
        wait_until(lambda: "shard 1 was killed by signal 9" in server.log(), "it is missed")
        wait_until(lambda: server.log().count("shard 1: ready") == 2, "it is back", START_SECONDS)
        wait_until(lambda: not server.json("/v1/shards")["problem"], "the router has it")
        assert ends_of_the_table(server.address) == [[11, 11], [5, 5]]
        assert server.stop() == 0


def test_serve_plans_for_the_pinned_version_and_not_for_the_newest(command, tmp_path):
    model_dir = ITEMS.write(tmp_path / "shop")
    Reference([Table("item", 1000, 2, ("item",), "sum")]).write(model_dir)
    assert command("activate", model_dir, 1)[0] == 0
    with Process("serve", model_dir, "--memory=1KiB") as server:
        assert ends_of_the_table(server.wait_ready().address) == [[11, 11], [5, 5]]
        assert server.stop() == 0


def test_a_router_may_start_before_or_after_its_shards(items_dir):
    late_port, options = free_port(), ["--sharding=row_wise"]
    with (
        shard(items_dir, 0, 2, *options).wait_ready() as early,
        router([early, f"127.0.0.1:{late_port}"]).wait_ready("/healthz") as front,
    ):
        wait_until(lambda: "shard 1" in front.request("/readyz")[1], "it names the missing shard")
        assert front.request("/readyz")[0] == 503
        with pytest.raises(Unavailable, match="shard 1"):
            ends_of_the_table(front.address)
        with shard(items_dir, 1, 2, *options, port=late_port):
            assert ends_of_the_table(front.wait_ready().address) == [[11, 11], [5, 5]]


def test_variables_stand_for_options_and_flags_win(items_dir):
    of_shard = {"SHARDBAG_MODEL_DIR": str(items_dir), "SHARDBAG_INDEX": "0", "SHARDBAG_SHARDS": "1"}
    with Process("shard", env=of_shard) as only:
        of_router = {
            "SHARDBAG_SHARD": f"{only.address},127.0.0.1:{free_port()}",
            "SHARDBAG_MAX_REQUEST_BYTES": "1MiB",
            "SHARDBAG_MAX_KEYS": "7",
        }
        with Process("router", "--max-keys=9", env=of_router) as front:
            status = front.wait_ready().json("/v1/shards")
            assert [replica["state"] for replica in status["replicas"]] == ["serving", "down"]
            limits = status["limits"]
            assert (limits["max_request_bytes"], limits["max_keys"]) == (2**20, 9)


def test_the_port_that_kubernetes_injects_is_not_an_option(command, items_dir):
    """The error for a busy port shows which one was tried."""
    other = free_port()
    with ExitStack() as busy:
        for port in (50051, other):
            with suppress(OSError):  # Then it is busy already.
                busy.enter_context(socket.create_server(("127.0.0.1", port)))
        for value, port in [(f"tcp://127.0.0.1:{other}", 50051), (str(other), other)]:
            _, output = command("serve", items_dir, SHARDBAG_PORT=value)
            assert f"cannot listen on 127.0.0.1:{port}:" in output
