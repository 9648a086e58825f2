"""How often callers dial and resolve, on a fake clock, with streams that the test answers."""

import asyncio
from itertools import pairwise

import pytest
from grpc import StatusCode

from shardbag.base.errors import Unauthenticated, Unavailable
from shardbag.transport import addresses, dialler
from shardbag.transport import peers as peers_module
from shardbag.transport.addresses import Address
from shardbag.transport.channels import ROUTER_STREAM, SHARD_STREAM
from shardbag.transport.peers import Peers, targets_of
from shardbag.v1.stream_pb2 import ReplyFrame
from tests.support.clock import run_on_fake_clock
from tests.transport.calls import PLAIN

HELLO = memoryview(ReplyFrame(hello={"max_request_bytes": 100}).SerializeToString())
DOWN, REFUSING, FROZEN, UP = StatusCode.UNAVAILABLE, StatusCode.UNAUTHENTICATED, "frozen", "up"


class Network:
    """One name, and the state of the server at each of its hosts."""

    def __init__(self, clock, state):
        self.clock, self.hosts = clock, {"10.0.0.1": state}
        self.dials, self.queries, self.streams, self.dns_seconds = [], [], [], 0.01

    async def resolve(self, name):
        self.queries.append(self.clock.now)
        await asyncio.sleep(self.dns_seconds)
        return [Address(host, name.port) for host in self.hosts]

    def stream(self, address, _name, _path, _security, reader, _metadata):
        self.dials.append(self.clock.now)
        return Stream(self, self.hosts.get(address.host, DOWN), reader)

    def cut(self):
        for stream in list(self.streams):
            stream.reader.call_ended(DOWN, "cut")


class Stream:
    is_writable, sees_bytes = False, True

    def __init__(self, network, state, reader):
        self._network, self._state, self.reader, self.headers = network, state, reader, {}

    def start(self):
        self._network.streams.append(self)
        if self._state == UP:
            self.reader.message_received(HELLO)
        elif self._state != FROZEN:
            self.reader.call_ended(self._state, "no")

    def has_moved(self):
        return False

    def close(self):
        self._network.streams.remove(self)


@pytest.fixture
def simulate(monkeypatch):
    def run(scenario, path, state):
        async def main(clock):
            network, peers = Network(clock, state), Peers(path, PLAIN)
            monkeypatch.setattr(addresses, "resolve", network.resolve)
            monkeypatch.setattr(peers_module, "BuiltinStream", network.stream)
            peers.set_targets(targets_of(["name:1"], PLAIN))
            try:
                await scenario(network, peers)
            finally:
                await peers.close()

        run_on_fake_clock(main, dialler, peers_module)

    return run


def gaps(times):
    return [round(later - earlier, 6) for earlier, later in pairwise(times)]


@pytest.mark.parametrize(
    ("path", "state", "least", "most"),
    [
        (SHARD_STREAM, DOWN, 0.6, 1),
        (SHARD_STREAM, REFUSING, 1.2, 1.8),
        (ROUTER_STREAM, DOWN, 1.2, 1.8),
        (ROUTER_STREAM, REFUSING, 8, 12),
    ],
)
def test_dials_slow_down_and_have_jitter(simulate, path, state, least, most):
    async def scenario(network, peers):
        await asyncio.sleep(200)
        first, settled = gaps(network.dials)[0], gaps(network.dials)[12:]
        assert first < 0.05 and least <= min(settled) and max(settled) <= most
        assert len(set(settled)) > len(settled) // 2
        network.hosts["10.0.0.1"] = UP
        await asyncio.sleep(most)
        assert len(peers.usable()) == 1 and not peers.problems

    simulate(scenario, path, state)


@pytest.mark.parametrize(
    ("state", "error", "a_second"), [(DOWN, Unavailable, 5), (REFUSING, Unauthenticated, 1)]
)
def test_calls_that_wait_hurry_the_dials_within_a_bound(simulate, state, error, a_second):
    async def scenario(network, peers):
        await asyncio.sleep(60)
        clock, started = network.clock, network.clock.now
        network.dials.clear()
        while (asked := clock.now) < started + 20:
            with pytest.raises(error):
                await peers.wait_for_any()
            assert clock.now - asked <= 0.31
            await asyncio.sleep(0.01)
        assert len(network.dials) <= 20 * a_second + 1
        network.hosts["10.0.0.1"] = UP
        await asyncio.sleep(1)
        async with asyncio.timeout(0.31):
            await peers.wait_for_any()

    simulate(scenario, ROUTER_STREAM, state)


def test_a_router_finds_a_new_shard_within_a_second(simulate):
    async def scenario(network, peers):
        await asyncio.sleep(100)
        assert max(gaps(network.queries)) < 1
        network.hosts["10.0.0.2"] = UP
        await asyncio.sleep(1)
        assert len(peers.usable()) == 2

    simulate(scenario, SHARD_STREAM, UP)


@pytest.mark.parametrize("other", [UP, DOWN])
def test_a_client_with_a_connection_seldom_resolves(simulate, other):
    async def scenario(network, peers):
        network.hosts["10.0.0.2"] = other
        await asyncio.sleep(400)
        settled = gaps(network.queries)[7:]
        assert min(settled) >= 24 and max(settled) <= 36.1 and len(set(settled)) > 5

    simulate(scenario, ROUTER_STREAM, UP)


def test_after_a_loss_a_client_resolves_at_once_and_its_calls_wait_for_that(simulate):
    async def scenario(network, peers):
        await asyncio.sleep(100)
        network.hosts, network.dns_seconds = {"10.0.0.2": UP}, 0.5
        network.cut()
        async with asyncio.timeout(0.6):
            await peers.wait_for_any()
        assert [each.address.host for each in peers.usable()] == ["10.0.0.2"]

    simulate(scenario, ROUTER_STREAM, UP)


def test_a_client_without_a_connection_resolves_every_second(simulate):
    async def scenario(network, peers):
        await asyncio.sleep(100)
        assert max(gaps(network.queries)) < 1

    simulate(scenario, ROUTER_STREAM, DOWN)


def test_dns_that_hangs_does_not_hold_back_the_error(simulate):
    async def scenario(network, peers):
        await asyncio.sleep(1)
        network.hosts["10.0.0.1"], network.dns_seconds = DOWN, 1000
        network.cut()
        with pytest.raises(Unavailable, match="cannot reach"):
            async with asyncio.timeout(1.1):
                await peers.wait_for_any()

    simulate(scenario, ROUTER_STREAM, UP)


def test_only_connections_to_routers_are_renewed(simulate):
    async def of_routers(network, peers):
        await asyncio.sleep(1000)
        ages = gaps(network.dials)
        assert min(ages) >= 96 and max(ages) <= 145 and len(set(ages)) > 3
        assert len(network.streams) == len(peers.usable()) == 1

    async def of_shards(network, peers):
        await asyncio.sleep(1000)
        assert len(network.dials) == 1

    simulate(of_routers, ROUTER_STREAM, UP)
    simulate(of_shards, SHARD_STREAM, UP)


@pytest.mark.parametrize("state", [DOWN, REFUSING, FROZEN])
def test_a_renewal_that_fails_keeps_the_connection(simulate, state):
    async def scenario(network, peers):
        await peers.wait_for_any()
        before, network.hosts["10.0.0.1"] = peers.usable(), state
        await asyncio.sleep(400)
        assert peers.usable() == before and not peers.problems
        assert 3 <= len(network.dials) <= (50 if state == FROZEN else 5)

    simulate(scenario, ROUTER_STREAM, UP)


def test_a_frozen_router_gets_two_dials_at_once_at_most(simulate):
    async def scenario(network, peers):
        most = 0
        for _ in range(1000):
            await asyncio.sleep(0.0101)
            most = max(most, len(network.streams))
        assert most == 2

    simulate(scenario, ROUTER_STREAM, FROZEN)
