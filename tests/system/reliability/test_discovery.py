"""Names that resolve to many addresses, and addresses that change hands."""

import socket

import pytest

from shardbag import Client, Unavailable
from shardbag.transport import dialler
from tests.support.cluster import Cluster, free_port, router, shard, wait_until
from tests.support.faults import rigged, states, wait_state
from tests.support.load import Load
from tests.support.models import mixed_model


def test_a_router_follows_a_name_as_its_addresses_change(model_dir, reference, tmp_path, keep):
    def publish(*hosts):
        (tmp_path / "next").write_text(" ".join(hosts))
        (tmp_path / "next").replace(tmp_path / "shards.test")

    port = free_port()
    old, other, new = (
        keep(shard(model_dir, slot, 2, host=f"127.0.0.{host}", port=port))
        for slot, host in ((0, 2), (1, 3), (0, 4))
    )
    publish()
    front = keep(router([f"shards.test:{port}"], **rigged(tmp_path))).wait_ready("/healthz")
    wait_until(lambda: "cannot resolve 'shards.test'" in front.request("/readyz")[1], "it says so")
    publish("127.0.0.2", "127.0.0.3")
    with Load(reference, front.wait_ready().address) as load:
        load.advance()
        publish("127.0.0.3", "127.0.0.4")
        wait_state(front, new, "serving")
        assert old.stop() == 0
        expected = {other.address: "serving", new.address: "serving"}
        wait_until(lambda: states(front) == expected, "the old address is forgotten")
        load.advance()
        publish()  # A DNS outage cuts nothing off.
        wait_until(lambda: f"shards.test:{port}" in states(front), "the name has failed")
        load.advance()
    assert load.errors == []


@pytest.fixture(scope="module")
def cluster(model_dir):
    with Cluster(model_dir, 2) as running:
        yield running


def test_a_client_fails_over_between_the_routers_of_one_name(cluster, reference, monkeypatch, keep):
    port, hosts = free_port(), ["127.0.0.2"]
    first, second = (
        keep(router(cluster.shards, host=f"127.0.0.{host}", port=port)) for host in (2, 3)
    )
    monkeypatch.setattr(socket, "getaddrinfo", with_name("routers.test", hosts, socket.getaddrinfo))
    monkeypatch.setattr(dialler, "ROUTERS", dialler.ROUTERS._replace(resolve_seconds=0.5))
    first.wait_ready(), second.wait_ready()
    with Load(reference, f"routers.test:{port}", modes=[False]) as load:
        load.advance()
        hosts.append("127.0.0.3")
        wait_until(lambda: second.metric("shardbag_requests_total"), "the new router gets work")
        first.kill()
        load.advance()
    assert load.errors == []


def with_name(name, hosts, getaddrinfo):
    def resolve(host, port, *rest):
        found = hosts if host == name else [host]
        return [entry for each in found for entry in getaddrinfo(each, port, *rest)]

    return resolve


def test_a_client_without_any_router_names_each(keep):
    addresses = [f"127.0.0.1:{free_port()}" for _ in range(2)]
    with pytest.raises(Unavailable) as caught:
        keep(Client(addresses, 20)).lookup({"left": [[1]]})
    for address in addresses:
        assert f"cannot reach {address}: nothing is listening there" in str(caught.value)


def test_another_model_or_plan_that_takes_over_an_address_is_never_mixed_in(
    cluster, model_dir, reference, tmp_path
):
    twin = mixed_model(seed=1).write(tmp_path / "ctr")  # Only its rows differ.
    victim = cluster.shards[0]
    with Load(reference, cluster.address) as load:
        load.advance()
        victim.kill()
        for directory, count, state in ((twin, 2, "foreign"), (model_dir, 3, "standby")):
            wait_state(cluster.router, victim, "down")
            with shard(directory, 0, count, port=victim.port) as intruder:
                wait_state(cluster.router, intruder.wait_ready(), state)
                goal = len(load.errors) + 400  # Long enough for the direct client to meet it.
                wait_until(lambda goal=goal: len(load.errors) > goal, "more lookups are refused")
                assert intruder.metric("shardbag_shard_ids_total") == 0
        victim.start().wait_ready()
        load.advance()
    assert {type(error) for error in load.errors} == {Unavailable}
    assert any("holds another model" in str(error) for error in load.errors)
