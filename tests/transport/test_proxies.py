"""HTTP proxies, which grpcio uses and the builtin transport does not."""

import pytest
import uvloop

from shardbag.transport.connection import ConnectionLost
from shardbag.transport.security import Security
from tests.support.cluster import free_port
from tests.transport.calls import PLAIN, Call, Relay, connected, serving
from tests.transport.test_credentials import issue


@pytest.fixture
def call(monkeypatch):
    """Makes one call with a proxy in `variable`. Returns the hosts that the proxy was asked for."""

    async def main(transport, host, variable="grpc_proxy", security=PLAIN, refuses=False):
        async with serving(security=security) as server, Relay(server.port, True) as proxy:
            proxy.refuses = refuses
            monkeypatch.setenv(variable, f"http://127.0.0.1:{proxy.port}")
            async with connected(transport, server.port, security, host) as connection:
                assert (await Call(connection, b"x").reply).data == b"x"
            return [each.removesuffix(f":{server.port}") for each in proxy.asked_for]

    return lambda *arguments, **options: uvloop.run(main(*arguments, **options))


@pytest.mark.parametrize("variable", ["grpc_proxy", "https_proxy", "http_proxy"])
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_only_grpcio_uses_the_proxy_and_it_leaves_names_to_it(call, transport, host, variable):
    assert call(transport, host, variable) == ([host] if transport == "grpcio" else [])


def test_tls_and_the_token_pass_through_the_proxy(call, tmp_path):
    security = Security(issue(tmp_path), "token", mutual_tls=True)
    assert call("grpcio", "localhost", security=security) == ["localhost"]


@pytest.mark.parametrize(
    ("host", "exempt"),
    [
        ("localhost", "other, localhost"),
        ("127.0.0.1", "127.0.0.1"),
        ("127.0.0.1", "127.0.0.0/8"),
        ("127.0.0.1", "*"),
    ],
)
@pytest.mark.parametrize("variable", ["no_proxy", "no_grpc_proxy"])
def test_a_host_may_be_exempt(call, monkeypatch, variable, host, exempt):
    monkeypatch.setenv(variable, exempt)
    assert call("grpcio", host) == []


def test_a_proxy_that_refuses_is_named(call):
    with pytest.raises(ConnectionLost, match=r"403.*an HTTP proxy is set"):
        call("grpcio", "localhost", refuses=True)


def test_a_proxy_that_is_down_is_named_without_its_password(monkeypatch):
    monkeypatch.setenv("grpc_proxy", f"http://user:secret@127.0.0.1:{(port := free_port())}")

    async def main():
        async with serving() as server, connected("grpcio", server.port):
            pass

    with pytest.raises(ConnectionLost, match=rf":{port}.*an HTTP proxy is set") as raised:
        uvloop.run(main())
    assert "secret" not in str(raised.value)
