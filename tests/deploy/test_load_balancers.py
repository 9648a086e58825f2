"""Clients of two routers behind real HAProxy, in TCP mode, and real nginx, as a gRPC proxy."""

import time
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

from shardbag import Client, Error, Unavailable
from shardbag.base.errors import Unauthenticated
from shardbag.transport import dialler
from shardbag.transport.security import Tls
from tests.deploy.support.proxies import haproxy, nginx
from tests.support.callers import Callers
from tests.support.cluster import Cluster, router, wait_until
from tests.support.faults import frozen
from tests.support.models import mixed_model
from tests.system.reliability.test_security import issue

MODEL, FEATURES = mixed_model(), {"left": [[1, 2], [3]]}
TRANSPORTS = ["builtin", "grpcio"]
behind_both = pytest.mark.parametrize("proxy", [haproxy, nginx])


@pytest.fixture(scope="module")
def routers(tmp_path_factory):
    model_dir = MODEL.write(tmp_path_factory.mktemp("models") / "ctr")
    with Cluster(model_dir, 2) as cluster, router(cluster.shards) as second:
        yield [cluster.router, second.wait_ready()]


@contextmanager
def checked_lookups(address, **options):
    """On both transports, each with a deadline of 2 s. Yields a function that waits for more."""
    clients = [Client(address, 2, transport=each, local_bytes=0, **options) for each in TRANSPORTS]
    answered = np.zeros(len(clients), int)

    def caller(number):
        def call():
            MODEL.check(clients[number].lookup(FEATURES), FEATURES)
            answered[number] += 1

        return call

    def advance():
        goals = answered + 20
        wait_until(lambda: callers.errors or (answered >= goals).all(), "lookups are answered")

    with Callers(clients, [caller(0), caller(1)] * 2) as callers:
        advance()
        yield advance
        advance()
    assert callers.errors == []


def lookups_of(front):
    return front.metric("shardbag_requests_total", outcome="ok")


@behind_both
def test_no_lookup_fails_when_the_router_in_use_freezes(proxy, routers, tmp_path):
    with proxy(tmp_path, routers) as address, checked_lookups(address) as advance:
        for each in routers * 2:  # After the first, every client is on the one that freezes next.
            with frozen(each):
                advance()


@behind_both
@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_no_lookup_fails_while_routers_restart(proxy, ending, routers, tmp_path):
    with proxy(tmp_path, routers) as address, checked_lookups(address) as advance:
        for each in routers:
            getattr(each, ending)()
            advance()
            each.start().wait_ready()


@behind_both
def test_clients_spread_to_a_router_that_comes_later(proxy, routers, tmp_path, monkeypatch):
    monkeypatch.setattr(dialler, "ROUTERS", dialler.ROUTERS._replace(renew_seconds=1))
    late = routers[1]
    with proxy(tmp_path, routers) as address, ExitStack() as stack:
        with frozen(late):
            stack.enter_context(checked_lookups(address))
        before = lookups_of(late)
        wait_until(lambda: lookups_of(late) > before + 50, "the other router gets work")


def test_nginx_may_send_a_goaway_on_every_connection(routers, tmp_path):
    before = [lookups_of(each) for each in routers]
    with nginx(tmp_path, routers, "keepalive_requests 1;") as address, checked_lookups(address):
        time.sleep(2)
    assert all(lookups_of(each) > count for each, count in zip(routers, before, strict=True))


def test_nginx_may_end_idle_streams(routers, tmp_path):
    with nginx(tmp_path, routers, "grpc_read_timeout 300ms;") as address, ExitStack() as stack:
        clients = [stack.enter_context(Client(address, 2, transport=each)) for each in TRANSPORTS]
        for client in clients * 3:
            MODEL.check(client.lookup(FEATURES), FEATURES)
            time.sleep(0.25)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_large_messages_pass_nginx_over_tls(routers, tmp_path, transport):
    tls = issue(tmp_path, "127.0.0.1")
    settings = f"ssl_certificate {tls.cert}; ssl_certificate_key {tls.key};"
    features = {"left": [[1, 2, 3] * 10] * 30_000}
    with (
        nginx(tmp_path, routers, settings, listen="ssl") as address,
        Client(address, 30, tls=Tls(tls.ca), transport=transport, local_bytes=0) as client,
    ):
        MODEL.check(client.lookup(features), features)


@pytest.mark.parametrize(
    ("status", "kind"), [(400, Error), (403, Unauthenticated), (404, Error), (503, Unavailable)]
)
def test_nginxs_own_answers_follow_grpcs_mapping(tmp_path, routers, status, kind):
    with (
        nginx(tmp_path, routers, location=f"return {status};") as address,
        Client(address, 10) as client,
        pytest.raises(kind, match=f"HTTP status {status}") as caught,
    ):
        client.lookup(FEATURES)
    assert isinstance(caught.value, Unavailable) == (kind is Unavailable)


def test_grpcio_may_lose_the_status_of_an_error_page(tmp_path, routers):
    with (
        nginx(tmp_path, routers, location="return 403;") as address,
        Client(address, 10, transport="grpcio") as client,
        pytest.raises(Error, match=r"HTTP (status 403|error page)"),
    ):
        client.lookup(FEATURES)
